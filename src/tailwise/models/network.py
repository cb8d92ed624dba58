"""An image classifier as a PyTorch module, from uint8 pixels to α·o."""

from collections.abc import Callable, Mapping, Sequence
from itertools import compress, product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tailwise.losses.olm import compute_olm_logits
from tailwise.losses.stages import CosineHead
from tailwise.models.cnn import create_small_cnn
from tailwise.models.description import NetworkDescription
from tailwise.models.devices import fork_random_state
from tailwise.models.names import SMALL_MODELS
from tailwise.models.timm_models import PatchPoolingTransformer, compute_output_width, create_timm_body
from tailwise.models.weights import PretrainedModel
from tailwise.utils.errors import InputError

type ModelFactory = Callable[[int], nn.Module]
"""A user's function from the class count to a module."""
type BodyFunction = Callable[[Tensor], Tensor]


class Normalize(nn.Module):
    """Converts pixels (N, height, width, 3) from 0 to 255 to standardized, channels-last images (N, 3, *size)."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], size: tuple[int, int]) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("mean", 255 * torch.tensor(mean).view(1, -1, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(std).view(1, -1, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        images = pixels.permute(0, 3, 1, 2).float()
        if tuple(images.shape[2:]) != self.size:
            images = F.interpolate(images, self.size, mode="bicubic")
        return (images - self.mean) / self.std


class Network(nn.Module):
    """The modules `prepare`, `body` and `head` in sequence, with a head that can be conditioned on flips.

    For each of `mirror_count` directions (horizontal, then vertical), the head's weights are W + M/2 for a flipped
    image and W − M/2 otherwise. M stays near zero if flipping preserves the class, and learns the change if not.
    """

    offset: Tensor
    alpha: Tensor

    def __init__(
        self, prepare: nn.Module, body: nn.Module, head: nn.Module, class_count: int, mirror_count: int = 0
    ) -> None:
        super().__init__()
        self.prepare, self.body, self.head = prepare, body, head
        self.mirror_count, self.mirror = 0, None
        if mirror_count and isinstance(head, nn.Linear):
            self.mirror_count = mirror_count
            self.mirror = nn.Parameter(torch.zeros(mirror_count * class_count, head.in_features))
        self.register_buffer("offset", torch.zeros(class_count))
        self.register_buffer("alpha", torch.ones(()))

    def forward(
        self, inputs: Tensor, flip_mask: Tensor | None = None, body: BodyFunction | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the outputs o (N, classes), without α, and the features. `flip_mask` is 0 or 1, (N, mirror_count).

        `body` replaces the call of the module of that name.
        """
        features = (body or self.body)(self.prepare(inputs)).float()
        return self.apply_head(features, flip_mask), features

    def apply_head(self, features: Tensor, flip_mask: Tensor | None) -> Tensor:
        """Return the outputs o (N, classes) for the `features` of images with the flips of `flip_mask`."""
        # Half precision is too coarse for a cosine that is then multiplied by α.
        with torch.autocast(features.device.type, enabled=False):
            outputs: Tensor = self.head(features)
            if self.mirror is not None:
                cosine_head = self.head if isinstance(self.head, CosineHead) else None
                deltas = F.linear(F.normalize(features) if cosine_head else features, self.mirror)
                signs = -0.5 if flip_mask is None else flip_mask[..., None] - 0.5
                delta = (signs * deltas.view(-1, self.mirror_count, len(self.offset))).sum(1)
                outputs = outputs + (delta / cosine_head.weight.norm(dim=1) if cosine_head else delta)
        return outputs

    def compute_logits(
        self, inputs: Tensor, average_flips: bool = True, body: BodyFunction | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the logits α·o + offset (N, classes) and the embeddings of the unflipped images (N, width)."""
        outputs, features = self(inputs, None, body)
        flips = list_flips(self.mirror_count if average_flips else 0)
        for flip_mask, axes in flips[1:]:
            outputs = outputs + self(inputs.flip(axes), torch.tensor([flip_mask], device=inputs.device), body)[0]
        return compute_olm_logits(outputs / len(flips) * self.alpha, 1.0, self.offset), features

    def compute_logit_weight(self, flip_mask: tuple[float, ...]) -> Tensor:
        """Return the weight (classes, width) in `compute_logits` of one flip's features, at unit length if cosine."""
        assert isinstance(self.head, nn.Linear)
        weight: Tensor = self.head.weight
        if self.mirror is not None:
            signs = torch.tensor(flip_mask)[:, None, None] - 0.5
            weight = weight + (signs * self.mirror.view(len(flip_mask), *weight.shape)).sum(0)
        if isinstance(self.head, CosineHead):
            weight = weight / self.head.weight.norm(dim=1, keepdim=True)
        return weight * self.alpha / 2**self.mirror_count


def list_flips(mirror_count: int) -> list[tuple[tuple[float, ...], list[int]]]:
    """Return each combination of flips as its mask and its axes of (N, height, width, 3), the identity first."""
    return [(mask, list(compress((2, 1), mask))) for mask in product((0.0, 1.0), repeat=mirror_count)]


def create_head(kind: str, feature_count: int, class_count: int) -> nn.Linear:
    """Return a "linear" or "cosine" last layer with random weights."""
    return CosineHead(feature_count, class_count) if kind == "cosine" else nn.Linear(feature_count, class_count)


def create_network(
    description: NetworkDescription,
    prepare: Normalize,
    source: ModelFactory | PretrainedModel | None = None,
    whitening_filters: Tensor | None = None,
) -> Network:
    """Return an untrained network. `source` is the user's function, or the pretrained weights of the body."""
    name, size, class_count = description.architecture, description.input_size, description.class_count
    with fork_random_state(description.seed):
        if name is None:
            if not callable(source):
                raise InputError(f"This model was built by a function: pass that function as model, got {source!r}.")
            body = source(class_count)
            if not isinstance(body, nn.Module):
                raise InputError(f"The model function must return a torch.nn.Module, got a {type(body).__name__}.")
        elif isinstance(source, PretrainedModel):
            body = create_timm_body(source, size)
        elif name in SMALL_MODELS:
            body = create_small_cnn(name, size, whitening_filters)
        else:
            body = create_timm_body(name, size, description.model_args)
        if description.pools_patches:
            body = PatchPoolingTransformer(body)
        width = compute_output_width(body.cpu().eval(), size)
        if name is None and width != class_count:
            raise InputError(f"The model gives {width} outputs for {class_count} classes.")
        head = nn.Identity() if name is None else create_head(description.head, width, class_count)
    return Network(prepare, body, head, class_count, description.mirror_count)


def load_network(
    description: NetworkDescription, weights: Mapping[str, np.ndarray], model_factory: ModelFactory | None = None
) -> Network:
    """Rebuild a trained network on the CPU, in evaluation mode. A user's model needs its `model_factory` again."""
    state = {name: torch.from_numpy(value) for name, value in weights.items()}
    prepare = Normalize([0.0] * 3, [1.0] * 3, description.input_size)
    network = create_network(description, prepare, model_factory, state.get("body.whiten.weight"))
    network.load_state_dict(state)
    return network.eval()


def get_weights(module: nn.Module) -> dict[str, np.ndarray]:
    """Return the `state_dict` of `module` as contiguous arrays."""
    return {name: value.cpu().contiguous().numpy() for name, value in module.state_dict().items()}
