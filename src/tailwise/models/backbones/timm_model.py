"""The backbone for any timm model: its pooled output, computed by PyTorch."""

from collections.abc import Hashable
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from tailwise.data.decoding import Size
from tailwise.models.backbones.base import BackboneValues, FeatureView, PooledTokens, Weights
from tailwise.models.description import BackboneDescription
from tailwise.models.devices import DistributedContext, disable_tf32, fork_random_state
from tailwise.models.feature_maps import compute_feature_map, find_feature_map_size
from tailwise.models.graph import GraphBuilder
from tailwise.models.network import Normalize, get_weights
from tailwise.models.sizes import fit_size_to_area
from tailwise.models.timm_models import compute_output_width, create_timm_body, select_supported_size
from tailwise.models.torch_export import export_module
from tailwise.models.weights import PretrainedModel


class TimmBackbone:
    """Any timm model, with one view. See `Backbone` for each method's contract."""

    min_input_area: ClassVar[int] = 0
    patch_token_depths: tuple[int, ...] = ()

    def __init__(self, description: BackboneDescription, weights: Weights) -> None:
        self.description, self.weights = description, weights

    @classmethod
    def supports_model(cls, pretrained: PretrainedModel) -> bool:
        """Return True: this backbone is the last in the registry."""
        return True

    @classmethod
    def supports_token_merging(cls, pretrained: PretrainedModel) -> bool:
        """Return False: merging is implemented only in the DINOv2 graph."""
        return False

    @classmethod
    def select_input_size(cls, pretrained: PretrainedModel, typical_size: Size, image_size: int | None) -> Size:
        """Enlarge small images four times, to at least 128² pixels and at most the pretraining size."""
        native_area = pretrained.native_size[0] * pretrained.native_size[1]
        area = image_size**2 if image_size else min(max(16 * typical_size[0] * typical_size[1], 128**2), native_area)
        return select_supported_size(pretrained, fit_size_to_area(typical_size, area, multiple=16, min_side=32))

    @classmethod
    def load_weights(cls, pretrained: PretrainedModel, input_size: Size) -> Weights:
        """Load the weights through timm, which resamples position embeddings."""
        with fork_random_state(0):
            return get_weights(create_timm_body(pretrained, input_size))

    @cached_property
    def feature_count(self) -> int:
        """The width of the pooled output."""
        return compute_output_width(self._body.cpu(), self.description.input_size)

    @property
    def views(self) -> dict[str, FeatureView]:
        """One view of all columns."""
        return {"last layer": FeatureView(slice(0, self.feature_count))}

    @property
    def embedding_columns(self) -> slice:
        """Those of the first view."""
        return next(iter(self.views.values())).columns

    @property
    def last_layer_columns(self) -> slice:
        """All columns."""
        return slice(0, self.feature_count)

    @cached_property
    def grid_size(self) -> Size:
        """The size of the last feature map, or one position if there is none."""
        return find_feature_map_size(self._body.cpu(), self.description.input_size) or (1, 1)

    @property
    def patch_token_width(self) -> int:
        """0."""
        return 0

    @property
    def has_int8_graph(self) -> bool:
        """False: the exported graph is float32."""
        return False

    def get_precision(self, context: DistributedContext, exact: bool) -> Hashable:
        """Return the device type and the autocast type."""
        return context.device.type, None if exact else context.half_dtype

    def compute_features(
        self, pixels: np.ndarray, context: DistributedContext, exact: bool, with_tokens: bool = False
    ) -> np.ndarray:
        """Run the PyTorch module on the context's device, under autocast unless `exact`."""
        module, rows = self._module.to(context.device), []
        with torch.no_grad(), context.autocast(not exact), disable_tf32():
            for batch in torch.tensor(pixels).split(context.select_batch_size(self.description.input_size)):
                outputs = module(batch.to(context.device))[: 1 + with_tokens]
                rows.append(torch.cat([output.flatten(1).float() for output in outputs], 1))
        return torch.cat(rows).cpu().numpy()

    def add_to_graph(
        self, graph: GraphBuilder, pixels: str, int8: bool = False, with_tokens: bool = False
    ) -> BackboneValues:
        """Export the PyTorch module and inline it."""
        features, *tokens = self._inline_module(graph, pixels, 1 + (self.grid_size != (1, 1)))
        return BackboneValues(features, [PooledTokens(self.last_layer_columns, name, False, str) for name in tokens])

    def _inline_module(self, graph: GraphBuilder, pixels: str, output_count: int) -> list[str]:
        names = [f"output{index}" for index in range(output_count)]
        model = export_module(self._module.cpu(), self.description.stored_size, names)
        return list(graph.inline_model(model, pixels).values())

    def _create_feature_extractor(self) -> nn.Module:
        """Return the module from normalized images to a tuple that starts with the pooled features."""
        return _PooledFeatureExtractor(self._body, has_feature_map=self.grid_size != (1, 1))

    @property
    def _body_input_size(self) -> Size:
        return self.description.input_size

    @cached_property
    def _body(self) -> Any:
        description = self.description
        with fork_random_state(0):
            body = create_timm_body(description.architecture, self._body_input_size, description.model_args)
        body.load_state_dict({name: torch.from_numpy(value) for name, value in self.weights.items()}, assign=True)
        return body.eval()

    @cached_property
    def _module(self) -> nn.Sequential:
        prepare = Normalize(self.description.mean, self.description.std, self.description.input_size)
        return nn.Sequential(prepare, self._create_feature_extractor()).eval()


class _PooledFeatureExtractor(nn.Module):
    def __init__(self, body: nn.Module, has_feature_map: bool) -> None:
        super().__init__()
        self.body, self.has_feature_map = body, has_feature_map

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        if not self.has_feature_map:
            return (self.body(images),)
        features, feature_map = compute_feature_map(self.body, images)
        return features, feature_map.flatten(1, 2)
