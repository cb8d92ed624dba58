"""The backbone for timm's vision transformers: pooled features from many blocks."""

from contextlib import ExitStack
from functools import cached_property
from itertools import accumulate, pairwise, starmap
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from tailwise.data.decoding import Size
from tailwise.models.backbones.base import BackboneValues, FeatureView, PooledTokens
from tailwise.models.backbones.timm_model import TimmBackbone
from tailwise.models.graph import GraphBuilder
from tailwise.models.sizes import fit_size_to_area
from tailwise.models.timm_models import select_supported_size
from tailwise.models.weights import PretrainedModel

_TIMM_MODULES = ["vision_transformer", "deit", "beit", "eva"]
"""Their models have `blocks` of equal width over prefix tokens and patch tokens."""
_MIN_PATCH_COUNT = 64
_MAX_PATCH_COUNT = 256


class LayerFeature(NamedTuple):
    """A pooled output of one transformer block."""

    depth: int
    """The block's position in twelfths of the model's depth."""
    pooling: Literal["class_token", "patch_mean", "mlp_max"]
    """"mlp_max" is each MLP activation's maximum over the patches, which a small defect can determine."""


LAYER_FEATURES = (
    *(LayerFeature(depth, pooling) for depth in (12, 11, 10) for pooling in ("class_token", "patch_mean")),
    *(LayerFeature(depth, "mlp_max") for depth in range(12, 1, -1)),
)
"""In the order of the feature columns."""
CLASS_TOKEN_VIEW = "class token"
EARLY_VIEW = "early MLP activations"


def get_block_index(depth: int, block_count: int) -> int:
    """Return the index of the block at `depth` twelfths of a model with `block_count` blocks."""
    return max(depth * block_count // 12, 1) - 1


def list_feature_columns(width: int, mlp_width: int) -> dict[LayerFeature, slice]:
    """Return the columns of each of `LAYER_FEATURES`."""
    widths = [mlp_width if feature.pooling == "mlp_max" else width for feature in LAYER_FEATURES]
    return dict(zip(LAYER_FEATURES, starmap(slice, pairwise(accumulate(widths, initial=0))), strict=True))


class VisionTransformerBackbone(TimmBackbone):
    """ViT, DeiT, BEiT and EVA models, with or without registers. See `Backbone` for each method's contract."""

    patch_token_depths: tuple[int, ...] = (6, 9)

    @classmethod
    def supports_model(cls, pretrained: PretrainedModel) -> bool:
        """Return whether the model is a plain transformer with a linear patch embedding and an MLP in each block."""
        import timm

        has_layers = {"patch_embed.proj.weight", "blocks.0.mlp.fc2.weight"} <= pretrained.weight_shapes.keys()
        return has_layers and timm.models.is_model_in_modules(pretrained.architecture, _TIMM_MODULES)

    @classmethod
    def select_input_size(cls, pretrained: PretrainedModel, typical_size: Size, image_size: int | None) -> Size:
        """Return `select_patch_grid_size`, if the model accepts it."""
        return select_supported_size(pretrained, select_patch_grid_size(pretrained, typical_size, image_size))

    @property
    def feature_count(self) -> int:
        """The total width of `LAYER_FEATURES`."""
        return self._columns[LAYER_FEATURES[-1]].stop

    @property
    def views(self) -> dict[str, FeatureView]:
        """Five overlapping ranges of `LAYER_FEATURES`."""

        def get_columns(first: tuple[int, Any], last: tuple[int, Any]) -> slice:
            return slice(self._columns[LayerFeature(*first)].start, self._columns[LayerFeature(*last)].stop)

        return {
            CLASS_TOKEN_VIEW: FeatureView(get_columns((12, "class_token"), (12, "class_token"))),
            "late blocks": FeatureView(get_columns((12, "class_token"), (10, "patch_mean"))),
            "middle MLP activations": FeatureView(get_columns((9, "mlp_max"), (7, "mlp_max"))),
            EARLY_VIEW: FeatureView(get_columns((6, "mlp_max"), (2, "mlp_max"))),
            "selected MLP activations": FeatureView(get_columns((12, "mlp_max"), (2, "mlp_max")), is_supervised=True),
        }

    @property
    def last_layer_columns(self) -> slice:
        """The class token and the mean patch token of the last block."""
        return slice(0, self._columns[LAYER_FEATURES[1]].stop)

    @cached_property
    def grid_size(self) -> Size:
        """The input size in patches."""
        (height, width), patch_shape = self.description.input_size, self.weights["patch_embed.proj.weight"].shape
        return height // patch_shape[2], width // patch_shape[3]

    @property
    def patch_token_width(self) -> int:
        """The total width of the tokens at `patch_token_depths`."""
        return len(self.patch_token_depths) * len(self.weights["blocks.0.mlp.fc2.weight"])

    def add_to_graph(
        self, graph: GraphBuilder, pixels: str, int8: bool = False, with_tokens: bool = False
    ) -> BackboneValues:
        """Export the PyTorch module and inline it."""
        features, patch_tokens, *tokens = self._inline_module(graph, pixels, 2 + len(LAYER_FEATURES))
        sources = [
            PooledTokens(self._columns[feature], name, feature.pooling == "mlp_max", str)
            for feature, name in zip(LAYER_FEATURES, tokens, strict=True)
        ]
        return BackboneValues(features, sources, patch_tokens if with_tokens else None)

    @cached_property
    def _columns(self) -> dict[LayerFeature, slice]:
        return list_feature_columns(*self.weights["blocks.0.mlp.fc2.weight"].shape)

    def _create_feature_extractor(self) -> nn.Module:
        return _LayerFeatureExtractor(self._body, self.patch_token_depths)


def select_patch_grid_size(pretrained: PretrainedModel, typical_size: Size, image_size: int | None) -> Size:
    """Return an input size of whole patches. Tiny images are enlarged, because pretraining used a larger scale."""
    patch_size = pretrained.weight_shapes["patch_embed.proj.weight"][-1]
    native_area = pretrained.native_size[0] * pretrained.native_size[1]
    max_area = min(native_area, max(_MAX_PATCH_COUNT * patch_size**2, 224**2))
    patch_count = max(2 * (typical_size[0] * typical_size[1]) ** 0.5, _MIN_PATCH_COUNT)
    area = image_size**2 if image_size else min(round(patch_count * patch_size**2), max_area)
    return fit_size_to_area(typical_size, area, multiple=patch_size, min_side=2 * patch_size)


class _LayerFeatureExtractor(nn.Module):
    """Returns the concatenated `LAYER_FEATURES`, the patch tokens, and the patches' values of each feature.

    Forward hooks read them, so that each architecture runs its own blocks.
    """

    def __init__(self, transformer: Any, token_depths: tuple[int, ...]) -> None:
        super().__init__()
        self.transformer, self.token_depths = transformer, token_depths

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        model, blocks = self.transformer, self.transformer.blocks
        tokens: dict[nn.Module, Tensor] = {}

        def record_tokens(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
            tokens[layer] = inputs[0] if isinstance(layer, nn.Linear) else output

        with ExitStack() as hooks:
            for layer in (*blocks, *(block.mlp.fc2 for block in blocks)):
                hooks.enter_context(layer.register_forward_hook(record_tokens))
            model.forward_features(images)
        norm, start = model.fc_norm if isinstance(model.norm, nn.Identity) else model.norm, model.num_prefix_tokens
        pooled, sources = [], []
        for feature in LAYER_FEATURES:
            block, is_maximum = blocks[get_block_index(feature.depth, len(blocks))], feature.pooling == "mlp_max"
            values = tokens[block.mlp.fc2] if is_maximum else norm(tokens[block])
            sources.append(patches := values[:, start:])
            is_class_token = feature.pooling == "class_token" and model.cls_token is not None
            pooled.append(patches.amax(1) if is_maximum else values[:, 0] if is_class_token else patches.mean(1))
        outputs = [tokens[blocks[get_block_index(depth, len(blocks))]][:, start:] for depth in self.token_depths]
        patch_tokens = torch.cat([nn.functional.layer_norm(x, x.shape[-1:], eps=1e-6) for x in outputs], 2)
        return torch.cat([values.float() for values in pooled], 1), patch_tokens, *sources
