"""A trained linear probe: a frozen backbone, an affine or cosine head, and possibly a head on every patch."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from tailwise.evaluation.novelty import l2_normalize
from tailwise.models.backbones.base import Backbone
from tailwise.models.backbones.registry import restore_backbone
from tailwise.models.description import ProbeDescription

MAX_PATCH_SCORE = 60.0
"""It keeps the exponential of a score finite in float32."""
_BATCH_VALUES = 10_000_000


def compute_patch_log_odds(tokens: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return the log odds (N, patches, ..., classes) of a softmax over the classes and a background with the score 0.

    `tokens` is (N, patches, width), `weight` (width, ..., classes) and `bias` (..., classes). The classes compete for
    each patch, so that one defect does not raise the labels of similar ones.
    """
    scores = ((tokens.float() @ weight.flatten(1)).unflatten(2, bias.shape) + bias).clamp_max(MAX_PATCH_SCORE)
    return scores - (scores.exp() @ (1 - torch.eye(bias.shape[-1], device=bias.device))).log1p()


@dataclass(frozen=True)
class PatchHead:
    """logits = scale · log Σ exp(`compute_patch_log_odds`), summed over the patches."""

    weight: np.ndarray
    bias: np.ndarray
    scale: np.ndarray = field(default_factory=lambda: np.ones((), np.float32))

    def compute_logits(self, tokens: Tensor) -> np.ndarray:
        """Return the logits (N, classes) of flattened tokens (N, patches · width)."""
        weight, bias = torch.tensor(self.weight), torch.tensor(self.bias)
        log_odds = compute_patch_log_odds(tokens.unflatten(1, (-1, len(weight))), weight, bias)
        return self.scale * log_odds.logsumexp(1).numpy()


@dataclass(frozen=True)
class ProbeHead:
    """logits = x @ weight + bias, α included, where x = features − centre.

    A cosine head has a `projection`, and x = l2_normalize((features − centre) @ projection).
    """

    centre: np.ndarray
    weight: np.ndarray
    bias: np.ndarray
    projection: np.ndarray | None = None
    patch_head: PatchHead | None = None
    """Its logits are added."""

    def compute_logits(self, features: np.ndarray) -> np.ndarray:
        """Return the logits (N, classes) of rows of `Backbone.compute_features`. A patch head needs their tokens."""
        logits, batch_size = (
            np.empty((len(features), len(self.bias)), np.float32),
            _BATCH_VALUES // features.shape[1] + 1,
        )
        for start in range(0, len(features), batch_size):
            # PyTorch converts float16 several times as fast as NumPy.
            rows = torch.tensor(features[start : start + batch_size]).float()
            inputs = rows[:, : len(self.centre)].numpy() - self.centre
            if self.projection is not None:
                inputs = l2_normalize(inputs @ self.projection)
            patch_logits = self.patch_head.compute_logits(rows[:, len(self.centre) :]) if self.patch_head else 0
            logits[start : start + batch_size] = inputs @ self.weight + self.bias + patch_logits
        return logits


def get_probe_weights(backbone: Backbone, head: ProbeHead) -> dict[str, np.ndarray]:
    """Return the weights as contiguous arrays, under the prefixes "body.", "head." and "patch_head."."""
    parts = {
        "body": backbone.weights,
        "head": vars(head),
        "patch_head": vars(head.patch_head) if head.patch_head else {},
    }
    weights = {f"{part}.{name}": value for part, values in parts.items() for name, value in values.items()}
    return {
        name: np.require(value, requirements="C") for name, value in weights.items() if isinstance(value, np.ndarray)
    }


def load_probe(description: ProbeDescription, weights: Mapping[str, np.ndarray]) -> tuple[Backbone, ProbeHead]:
    """Rebuild the backbone and the head from the result of `get_probe_weights`."""
    body, head, patch_head = (
        {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
        for prefix in ("body.", "head.", "patch_head.")
    )
    return restore_backbone(description.backbone, body), ProbeHead(
        **head, patch_head=PatchHead(**patch_head) if patch_head else None
    )
