"""The ONNX graph of a network with one of the built-in CNNs, built layer by layer.

`torch.onnx.export` would add several seconds to runs that take only a few.
"""

from functools import cache
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto
from torch import nn

from tailwise.export.heatmap_extension import HEATMAP_OUTPUT
from tailwise.losses.stages import CosineHead
from tailwise.models.cnn import AVERAGE_GAIN, FastCNN, LeNet, ResidualBlock
from tailwise.models.graph import GraphBuilder, add_normalization
from tailwise.models.network import Network, Normalize, list_flips

_OPERATORS = {nn.ReLU: "Relu", nn.GELU: "Gelu", nn.Flatten: "Flatten", nn.Identity: "Identity"}
"""The layers that map to one operator without attributes."""


@torch.no_grad()
def build_cnn_graph(network: Network, stored_size: tuple[int, int]) -> onnx.ModelProto:
    """Return the graph of `network.compute_logits`, from pixels (batch, *stored_size, 3)."""
    prepare, head = network.prepare, network.head
    assert isinstance(prepare, Normalize) and isinstance(head, nn.Linear)
    graph = GraphBuilder("network")
    add, converter = graph.add_node, _LayerConverter(graph)
    images = add_normalization(graph, "pixels", prepare.mean.numpy(), prepare.std.numpy(), stored_size, prepare.size)
    terms, maps = [], []

    def add_flip(x: str, axes: list[int]) -> str:
        count = len(axes)  # `x` is channels-first, so each axis is one later.
        return (
            add("Slice", x, [-1] * count, [-(2**31)] * count, [axis + 1 for axis in axes], [-1] * count) if axes else x
        )

    for flip_mask, axes in list_flips(network.mirror_count):
        features = converter.add_layer(network.body, add_flip(images, axes))
        if not axes:
            add("Identity", features, name="embedding")
        weight = network.compute_logit_weight(flip_mask).numpy()
        heatmaps = converter.add_heatmaps(network.body, weight)
        if isinstance(head, CosineHead):
            norms = add("Max", add("ReduceL2", features, [1]), 1e-12)
            features, heatmaps = add("Div", features, norms), add("Div", heatmaps, add("Unsqueeze", norms, [2, 3]))
        terms.append(add("MatMul", features, weight.T))
        maps.append(add_flip(heatmaps, axes))
    bias = network.offset if head.bias is None else network.alpha * head.bias + network.offset
    add("Add", add("Sum", *terms), bias.numpy(), name="logits")
    add("Sum", *maps, name=HEATMAP_OUTPUT)
    shapes: dict[str, list[Any]] = {"logits": [head.out_features], "embedding": [head.in_features]}
    shapes[HEATMAP_OUTPUT] = [head.out_features, "rows", "columns"]
    return graph.build_model(stored_size, {name: (TensorProto.FLOAT, shape) for name, shape in shapes.items()})


class _LayerConverter:
    """Appends layers to a graph. A layer that is appended once per flip stores its weights only once."""

    def __init__(self, graph: GraphBuilder) -> None:
        self.graph = graph
        self._add_tensor = cache(lambda tensor: graph.add_constant(tensor.detach().numpy()))
        self._inputs: dict[nn.Module, str] = {}
        """Of each layer, when it was last appended. For a `FastCNN`, that of its pooling."""

    def add_heatmaps(self, body: nn.Module, weight: np.ndarray) -> str:
        """Append the maps (batch, classes, rows, columns) of the last pass of `body`, under the head's `weight`."""
        add = self.graph.add_node
        if not isinstance(body, LeNet):
            pooling = body if isinstance(body, FastCNN) else [*body.children()][-2]
            feature_map = self._inputs[pooling]
            if isinstance(body, FastCNN) and body.pooling == "both":
                max_weight, average_weight = np.hsplit(weight, 2)
                weight = max_weight + AVERAGE_GAIN * average_weight
            position_count = add("Cast", add("ReduceProd", add("Shape", feature_map, start=2)), to=TensorProto.FLOAT)
            return add("Div", add("Conv", feature_map, weight[..., None, None]), position_count)
        # LeNet has no global pooling, so its map is the logits' gradient times the last convolution's activations.
        *_, flatten, first, first_relu, second, second_relu = body
        gradient, feature_map = self.graph.add_constant(weight), self._inputs[flatten]
        for layer, relu in ((second, second_relu), (first, first_relu)):
            is_active = add("Unsqueeze", add("Greater", self._inputs[relu], 0.0), [1])
            gradient = add("MatMul", add("Where", is_active, gradient, 0.0), self._add_tensor(layer.weight))
        gradient = add("Reshape", gradient, add("Concat", [0, 0], add("Shape", feature_map, start=1), axis=0))
        heatmaps = add("ReduceSum", add("Mul", gradient, add("Unsqueeze", feature_map, [1])), [2], keepdims=0)
        return add("Pad", heatmaps, [0, 0, 1, 1] * 2)  # Its second convolution drops one cell on each side.

    def add_layer(self, layer: nn.Module, x: str) -> str:
        add, self._inputs[layer] = self.graph.add_node, x
        match layer:
            case nn.Sequential():
                for child in layer:
                    x = self.add_layer(child, x)
                return x
            case FastCNN():
                x = self._inputs[layer] = self.add_layer(layer.stages, self.add_layer(layer.whiten, x))
                if layer.pooling != "both":
                    return add("Flatten", add("GlobalMaxPool" if layer.pooling == "max" else "GlobalAveragePool", x))
                average = add("Mul", add("GlobalAveragePool", x), AVERAGE_GAIN)
                return add("Flatten", add("Concat", add("GlobalMaxPool", x), average, axis=1))
            case ResidualBlock():
                residual = self.add_layer(layer.branch, x)
                if padding := layer.channel_padding:
                    x = add("Pad", add("Slice", x, [0, 0], [2**31] * 2, [2, 3], [2, 2]), [0, padding, 0, 0] * 2)
                return add("Relu", add("Add", residual, x))
            case nn.Conv2d():
                return add("Conv", x, *self._add_tensors(layer), strides=layer.stride, pads=[*layer.padding] * 2)
            case nn.Linear():
                return add("Gemm", x, *self._add_tensors(layer), transB=1)
            case nn.BatchNorm2d():
                statistics = map(self._add_tensor, (layer.running_mean, layer.running_var))
                return add("BatchNormalization", x, *self._add_tensors(layer), *statistics, epsilon=layer.eps)
            case nn.MaxPool2d():
                return add("MaxPool", x, kernel_shape=[layer.kernel_size] * 2, strides=[layer.stride] * 2)
            case nn.AdaptiveAvgPool2d(output_size=1):
                return add("GlobalAveragePool", x)
        return add(_OPERATORS[type(layer)], x)

    def _add_tensors(self, layer: nn.Module) -> list[str]:
        """Return the initializer names of the layer's weight and bias."""
        return [self._add_tensor(parameter) for parameter in layer.parameters()]
