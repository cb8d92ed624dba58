"""Creating timm models without their classifier, and finding an input size that they accept."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from tailwise.data.decoding import Size
from tailwise.models.devices import fork_random_state
from tailwise.models.weights import PretrainedModel, check_timm_name
from tailwise.utils.errors import InputError
from tailwise.utils.terminal import log_message

_SIZE_ERRORS = (RuntimeError, AssertionError, ValueError, ZeroDivisionError, IndexError)
"""What timm's models raise for an input size that they do not support."""


class PatchPoolingTransformer(nn.Module):
    """A timm vision transformer whose output is its first token and its mean patch token, concatenated."""

    def __init__(self, transformer: Any) -> None:
        super().__init__()
        self.transformer = transformer
        transformer.attn_pool = None  # Unused parameters would stall the gradient averaging between processes.

    def forward(self, images: Tensor) -> Tensor:
        return self.compute_feature_map(images)[0]

    def compute_feature_map(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features (N, width), and each patch's token in both halves (N, rows, columns, width)."""
        model = self.transformer
        tokens = getattr(model, "fc_norm", nn.Identity())(model.forward_features(images))
        patches = tokens[:, model.num_prefix_tokens :]
        feature_map = torch.cat([patches, patches], 2).unflatten(1, model.patch_embed.grid_size)
        return torch.cat([tokens[:, 0], patches.mean(1)], 1), feature_map


def create_timm_body(source: str | PretrainedModel, size: Size, model_args: dict[str, Any] | None = None) -> nn.Module:
    """Return a model from images (N, 3, *size) to pooled features. An architecture's name gives random weights."""
    import timm

    is_pretrained = isinstance(source, PretrainedModel)
    name = source if isinstance(source, str) else f"local-dir:{source.directory}"
    options: dict[str, Any] = (model_args or {}) | {"pretrained": is_pretrained, "num_classes": 0}
    try:
        try:
            return timm.create_model(name, **{**options, "img_size": size})
        except TypeError:  # Most convolutional networks have no `img_size` parameter.
            return timm.create_model(name, **options)
    except (*_SIZE_ERRORS, TypeError, SafetensorError) as error:
        action = f"create model={name!r}" if isinstance(source, str) else f"load the weights in {source.directory}"
        raise InputError(f"Cannot {action} for images of {size[1]}×{size[0]} pixels: {error}") from error


@torch.no_grad()
def compute_output_width(body: Callable[[Tensor], Tensor], size: Size) -> int:
    """Run `body` on images (2, 3, *size), and return the width of its output (2, width)."""
    try:
        output = body(torch.zeros(2, 3, *size))
    except _SIZE_ERRORS as error:
        raise InputError(
            f"The model cannot take images of {size[1]}×{size[0]} pixels ({error}). Try another --image-size."
        ) from error
    if not isinstance(output, Tensor) or output.ndim != 2:
        actual = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise InputError(f"The model must return a tensor of shape (images, outputs), got {actual}.")
    return output.shape[1]


@cache
def select_supported_size(source: str | PretrainedModel, preferred_size: Size) -> Size:
    """Return `preferred_size` if the model runs at it, else a square of that area, else the model's native size.

    timm's `fixed_input_size` flag cannot decide this: some models that have it resample their weights on loading.
    """
    if isinstance(source, str):
        import timm

        check_timm_name(source)
        config: Any = timm.models.get_pretrained_cfg(timm.models.split_model_name_tag(source)[0])
        name, native_size = source, tuple(config.input_size[1:]) if config else (224, 224)
    else:
        name, native_size = source.architecture, source.native_size
    side = max(32, round((preferred_size[0] * preferred_size[1]) ** 0.5 / 32) * 32)
    for size in dict.fromkeys((preferred_size, (side, side), native_size)):
        try:
            with fork_random_state(0):
                compute_output_width(create_timm_body(source, size).eval(), size)
        except InputError as error:
            last_error = error
            continue
        if size != preferred_size:
            log_message(
                f"{name} does not accept images of {preferred_size[1]}×{preferred_size[0]} pixels, so they are "
                f"resized to {size[1]}×{size[0]}."
            )
        return size
    raise last_error
