"""The features of a timm model at each position of its last layer, in the space of its pooled output."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from tailwise.data.decoding import Size
from tailwise.models.timm_models import PatchPoolingTransformer


def compute_feature_map(body: Any, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the pooled features (N, width) and each position's own (N, rows, columns, width), from one pass.

    A position is passed through the layers after the pooling as if it were a whole image.
    """
    if isinstance(body, PatchPoolingTransformer):
        return body.compute_feature_map(images)
    hidden = body.forward_features(images)
    if hidden.ndim == 3:
        prefix_count = getattr(body, "num_prefix_tokens", 0)
        grid_size = (body.patch_embed if hasattr(body, "patch_embed") else body.stem).grid_size
        positions = hidden[:, prefix_count:].reshape(-1, 1, hidden.shape[2]).expand(-1, prefix_count + 1, -1)
    elif getattr(body, "output_fmt", None) == "NHWC":
        grid_size, positions = hidden.shape[1:3], hidden.reshape(-1, 1, 1, hidden.shape[3])
    else:
        grid_size, positions = hidden.shape[2:], hidden.permute(0, 2, 3, 1).reshape(-1, hidden.shape[1], 1, 1)
    features = body.forward_head(hidden)
    return features, body.forward_head(positions).reshape(-1, *grid_size, features.shape[1])


@torch.no_grad()
def find_feature_map_size(body: Any, size: Size) -> Size | None:
    """Return the (rows, columns) of `compute_feature_map` on the CPU, or None if `body` has no such map."""
    images = torch.linspace(-1, 1, 3 * size[0] * size[1]).reshape(1, 3, *size)
    # A head that flattens or attends over the positions fails in one of these ways.
    with suppress(AttributeError, RuntimeError, AssertionError, ValueError, IndexError):
        features, feature_map = compute_feature_map(body, images)
        if len(feature_map) == 1 and feature_map[0, ..., 0].numel() > 1 and torch.allclose(features, body(images)):
            return feature_map.shape[1], feature_map.shape[2]
    return None
