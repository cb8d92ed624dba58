"""DINOv2 on a large image, in time and memory that are linear in its area.

The late blocks, which represent objects, see an overview of the image. The early blocks, which represent textures,
see it in tiles of the overview's size. The features have the columns of the plain backbone.
"""

import math
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn

from tailwise.data.decoding import Size
from tailwise.models.backbones.base import BackboneValues, PooledTokens, Weights
from tailwise.models.backbones.dinov2 import Dinov2Backbone
from tailwise.models.backbones.vision_transformer import EARLY_VIEW
from tailwise.models.graph import GraphBuilder
from tailwise.models.weights import PretrainedModel

TILE_SIDE = 224
"""A tile has about this many pixels squared, in the image's aspect ratio."""
_TILE_DEPTH = 6
"""That of `EARLY_VIEW`."""


class TiledDinov2Backbone(Dinov2Backbone):
    """DINOv2 on at least 3 × 3 tiles. See `Backbone` for each method's contract."""

    min_input_area = int(2.5 * TILE_SIDE) ** 2 + 1
    patch_token_depths: tuple[int, ...] = (3, _TILE_DEPTH)

    @classmethod
    def supports_token_merging(cls, pretrained: PretrainedModel) -> bool:
        """Return False: merging starts too late to shorten a tile's pass."""
        return False

    @classmethod
    def select_input_size(cls, pretrained: PretrainedModel, typical_size: Size, image_size: int | None) -> Size:
        """Return the nearest whole number of tiles."""
        height, width = super().select_input_size(pretrained, typical_size, TILE_SIDE)
        count = max(3, round((image_size or 0) / TILE_SIDE))
        return count * height, count * width

    @classmethod
    def load_weights(cls, pretrained: PretrainedModel, input_size: Size) -> Weights:
        """Return the weights for one tile."""
        count = round(math.sqrt(math.prod(input_size)) / TILE_SIDE)
        return super().load_weights(pretrained, (input_size[0] // count, input_size[1] // count))

    def add_to_graph(
        self, graph: GraphBuilder, pixels: str, int8: bool = False, with_tokens: bool = False
    ) -> BackboneValues:
        """Append one pass over the overview, and a shorter one over the batch of tiles."""
        add, count, (height, width) = graph.add_node, self._tiles_per_side, self._body_input_size
        images = self._add_normalization(graph, pixels)
        reduced = add("AveragePool", images, kernel_shape=[count] * 2, strides=[count] * 2)
        overview = self._add_blocks(graph, reduced, int8, with_tokens=False)
        split = add("Transpose", add("Reshape", images, [0, 3, count, height, count, width]), perm=[0, 2, 4, 1, 3, 5])
        tiles = self._add_blocks(graph, add("Reshape", split, [-1, 3, height, width]), int8, with_tokens, _TILE_DEPTH)

        def join_tiles(values: str) -> str:
            """Map (batch · tiles, rows, n) to (batch, tiles · rows, n)."""
            shape = add("Concat", add("Shape", pixels, end=1), [-1], add("Shape", values, start=2), axis=0)
            return add("Reshape", values, shape)

        def gather_rows(indices: np.ndarray, values: str) -> str:
            return add("Gather", values, indices, axis=1)

        early_start, (tile_indices, patch_indices, overview_indices) = self._early_start, self._locate_patches()
        maxima = add("ReduceMax", join_tiles(add("Unsqueeze", tiles.features, [1])), [1], keepdims=0)
        features = add("Concat", add("Slice", overview.features, [0], [early_start], [1]), maxima, axis=1)
        patch_count, token_size = len(tile_indices) // count**2, graph.add_constant(float(count**2))
        # In a source, each tile and the overview start with a class token.
        spread_overview = partial(gather_rows, 1 + overview_indices)
        spread_tiles = partial(gather_rows, tile_indices * (1 + patch_count) + 1 + patch_indices)
        sources = [
            source._replace(spread_to_patches=spread_overview, token_sizes=token_size)
            for source in overview.sources
            if source.columns.start < early_start
        ] + [PooledTokens(source.columns, join_tiles(source.tokens), True, spread_tiles) for source in tiles.sources]
        if not tiles.patch_tokens:
            return BackboneValues(features, sources)
        patch_tokens = gather_rows(tile_indices * patch_count + patch_indices, join_tiles(tiles.patch_tokens))
        return BackboneValues(features, sources, patch_tokens)

    @cached_property
    def _tiles_per_side(self) -> int:
        return math.isqrt(math.prod(self.grid_size) // (self.weights["pos_embed"].shape[1] - 1))

    @property
    def _body_input_size(self) -> Size:
        height, width = self.description.input_size
        return height // self._tiles_per_side, width // self._tiles_per_side

    @property
    def _early_start(self) -> int:
        """The first column that comes from the tiles. All later ones do too."""
        return self.views[EARLY_VIEW].columns.start

    def _locate_patches(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return for each patch of the grid its tile, its index in that tile, and the overview's patch over it."""
        count = self._tiles_per_side
        rows, columns = np.indices(self.grid_size).reshape(2, -1)
        row_count, column_count = (length // count for length in self.grid_size)
        return (
            rows // row_count * count + columns // column_count,
            rows % row_count * column_count + columns % column_count,
            rows // count * column_count + columns // count,
        )

    def _create_feature_extractor(self) -> nn.Module:
        tile_indices, patch_indices, _ = self._locate_patches()
        extractor = super()._create_feature_extractor()
        return _TiledFeatureExtractor(extractor, self._tiles_per_side, self._early_start, tile_indices, patch_indices)


class _TiledFeatureExtractor(nn.Module):
    """The features and patch tokens of `TiledDinov2Backbone.add_to_graph`, for a GPU."""

    def __init__(self, extractor: nn.Module, tiles_per_side: int, early_start: int, *patch_indices: np.ndarray) -> None:
        super().__init__()
        self.extractor, self.count, self.early_start = extractor, tiles_per_side, early_start
        self.patch_indices = patch_indices

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        overview = self.extractor(nn.functional.avg_pool2d(images, self.count))[0]
        split = images.unflatten(3, (self.count, -1)).unflatten(2, (self.count, -1)).permute(0, 2, 4, 1, 3, 5)
        features, tokens = (x.unflatten(0, (len(images), -1)) for x in self.extractor(split.flatten(0, 2))[:2])
        maxima = features[..., self.early_start :].amax(1)
        return torch.cat([overview[:, : self.early_start], maxima], 1), tokens[:, *self.patch_indices]
