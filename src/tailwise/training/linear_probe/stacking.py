"""Whether to try a patch head, and adding it to the head on pooled features where validation favours that."""

import math
from dataclasses import replace

import numpy as np
import torch

from tailwise.models.backbones.base import Backbone
from tailwise.models.backbones.vision_transformer import CLASS_TOKEN_VIEW
from tailwise.models.probe import ProbeHead
from tailwise.training.examples import Examples
from tailwise.training.inputs import RuntimeOptions, TrainingPlan
from tailwise.training.linear_probe.folds import Folds, fit_stacking_weights
from tailwise.training.linear_probe.patch_head import fit_patch_head
from tailwise.training.linear_probe.transform import FeatureTransform
from tailwise.training.search import evaluate_trial

_MAX_TOKEN_BYTES = 8e9
_MAX_CLASS_COUNT = 100
_MAX_PATCH_COUNT = 7000
"""5 × 5 tiles. At a larger size the pooled head sees small defects as well, for a fraction of the disk space."""
_MIN_EXAMPLE_COUNT = 40
_MAX_SCORE_FOR_SECOND_PASS = 0.85
_MAX_LOSS_RATIO_FOR_SECOND_PASS = 0.8


def can_fit_patch_head(backbone: Backbone, train: Examples, plan: TrainingPlan, runtime: RuntimeOptions) -> bool:
    """Return whether the backbone has tokens, the head is the solver's, and the data is within the limits."""
    patch_count = math.prod(backbone.grid_size)
    byte_count = 2 * len(train) * patch_count * backbone.patch_token_width
    is_within_limits = len(train) >= _MIN_EXAMPLE_COUNT and train.class_count <= _MAX_CLASS_COUNT
    is_allowed = plan.allows_patch_head and plan.recipe.optimizer == "lbfgs" and not runtime.epoch_callback
    return is_allowed and is_within_limits and patch_count <= _MAX_PATCH_COUNT and 0 < byte_count <= _MAX_TOKEN_BYTES


def suggests_local_evidence(transform: FeatureTransform, score: float) -> bool:
    """Return whether the pooled head's `score` is low, and the maxima over patches beat the class token clearly."""
    losses = transform.view_losses
    is_local = bool(losses) and min(losses.values()) < _MAX_LOSS_RATIO_FOR_SECOND_PASS * losses[CLASS_TOKEN_VIEW]
    return is_local and score < _MAX_SCORE_FOR_SECOND_PASS


def stack_patch_head(
    head: ProbeHead, logits: np.ndarray, tokens: Examples, folds: Folds, plan: TrainingPlan, device: torch.device
) -> tuple[ProbeHead, np.ndarray, str]:
    """Return the head to use, its out-of-fold logits for the examples of `tokens`, and a note for the user.

    `logits` are those of the pooled `head`. The weighted sum with a patch head replaces it if the held-out log loss
    falls by more than its standard error.
    """
    assignments, indices = folds.extend_assignments(tokens.groups), folds.validated_indices
    patch_head, patch_logits = fit_patch_head(tokens, assignments, plan, device)
    weights = fit_stacking_weights(tokens, folds, [logits[indices], patch_logits[indices]]).astype(np.float32)
    # `ALWAYS_TRAIN` is −1, which selects the final head's weights.
    stacked_logits = weights[0, assignments, None] * logits + weights[1, assignments, None] * patch_logits
    arguments = tokens.labels[indices], tokens.class_counts, plan.method.residual_prior
    pooled, stacked = (evaluate_trial(tokens.task, 1, x[indices], *arguments) for x in (logits, stacked_logits))
    gains = pooled.losses - stacked.losses
    scores = f"{stacked.score:.1%} with a head on every patch, and {pooled.score:.1%} without"
    if gains.mean() <= gains.std() / len(gains) ** 0.5:
        return head, logits, f"Validation gave {scores}. The log loss is not clearly lower, so that head is not used."
    pooled_weight, patch_weight = weights[:, -1]
    patch_head = replace(patch_head, scale=np.array(patch_weight))
    head = replace(head, weight=pooled_weight * head.weight, bias=pooled_weight * head.bias, patch_head=patch_head)
    return head, stacked_logits, f"Validation gave {scores}. The log loss is lower, so that head is added."
