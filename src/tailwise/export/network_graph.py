"""The ONNX graph of a network with a timm body or a user's module, through `torch.onnx.export`."""

import onnx
import torch
from torch import Tensor, nn

from tailwise.export.heatmap_extension import HEATMAP_OUTPUT
from tailwise.losses.stages import CosineHead
from tailwise.models.description import NetworkDescription
from tailwise.models.feature_maps import compute_feature_map, find_feature_map_size
from tailwise.models.network import Network, list_flips
from tailwise.models.torch_export import export_module


def build_network_graph(network: Network, description: NetworkDescription) -> onnx.ModelProto:
    """Return the graph of `network.compute_logits`, with class activation maps if its body has a feature map."""
    if description.architecture and find_feature_map_size(network.body, description.input_size):
        return export_module(_HeatmapModule(network), description.stored_size, ["logits", "embedding", HEATMAP_OUTPUT])
    return export_module(_InferenceModule(network), description.stored_size, ["logits", "embedding"])


class _InferenceModule(nn.Module):
    """Exposes `Network.compute_logits` as `forward`, which is the method that the exporter traces."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        return self.network.compute_logits(pixels)


class _HeatmapModule(_InferenceModule):
    """Also applies the head at each position of the same passes, and averages the maps over the flips."""

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        network, feature_maps = self.network, []

        def compute_features(images: Tensor) -> Tensor:
            features, feature_map = compute_feature_map(network.body, images)
            if isinstance(network.head, CosineHead):
                feature_map = feature_map / features.norm(dim=1).clamp_min(1e-12)[:, None, None, None]
            feature_maps.append(feature_map / feature_map[0, ..., 0].numel())
            return features

        logits, embedding = network.compute_logits(pixels, body=compute_features)
        maps = [
            (feature_map @ network.compute_logit_weight(flip_mask).T).flip(axes)
            for feature_map, (flip_mask, axes) in zip(feature_maps, list_flips(network.mirror_count), strict=True)
        ]
        return logits, embedding, torch.stack(maps).sum(0).permute(0, 3, 1, 2)
