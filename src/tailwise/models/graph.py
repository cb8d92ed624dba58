"""Building ONNX graphs node by node. This module imports no torch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

OPSET = 20
_IR_VERSION = 10


class GraphBuilder:
    """Collects the nodes and initializers of one graph. Their names start with `prefix`."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.domains = {"": OPSET}

    def add_node(self, op_type: str, *inputs: Any, domain: str = "", name: str = "", **attributes: Any) -> str:
        """Append a node and return its output's name. An input is a value's name, or an array to store."""
        name = name or f"{self.prefix}{len(self.nodes)}"
        self.domains.setdefault(domain, 1)
        input_names = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
        self.nodes.append(helper.make_node(op_type, input_names, [name], domain=domain, **attributes))
        return name

    def add_top_k(self, values: str, count: int) -> str:
        """Append a TopK node over the last axis, and return the name of its indices."""
        indices = f"{self.add_node('TopK', values, [count])}.indices"
        self.nodes[-1].output.append(indices)
        return indices

    def add_constant(self, value: Any) -> str:
        """Store `value` as an initializer, floats as float32, and return its name."""
        array = np.asarray(value)
        array = array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array
        self.constants.append(numpy_helper.from_array(array, f"{self.prefix}c{len(self.constants)}"))
        return self.constants[-1].name

    def inline_model(self, model: onnx.ModelProto, input_name: str) -> dict[str, str]:
        """Append `model` applied to the value `input_name`, and return a map from its outputs to their new names."""
        inner = onnx.compose.add_prefix_graph(model.graph, f"{self.prefix}.")
        self.add_node("Identity", input_name, name=inner.input[0].name)
        self.nodes += inner.node
        self.constants += inner.initializer
        self.domains |= {opset.domain: opset.version for opset in model.opset_import}
        return {old.name: new.name for old, new in zip(model.graph.output, inner.output, strict=True)}

    def build_model(
        self, size: tuple[Any, Any], outputs: Mapping[str, tuple[int, list[Any]]], input_name: str = "pixels"
    ) -> onnx.ModelProto:
        """Return a model with one uint8 input (batch, *size, 3). `outputs` gives each type and per-image shape."""
        opsets = [helper.make_opsetid(domain, version) for domain, version in self.domains.items()]
        model = onnx.ModelProto(ir_version=_IR_VERSION, opset_import=opsets, producer_name="tailwise")
        graph = model.graph  # Filled in place: `make_graph` and `make_model` would each copy the weights.
        graph.name = "tailwise"
        graph.node.extend(self.nodes)
        graph.initializer.extend(self.constants)
        graph.input.append(helper.make_tensor_value_info(input_name, TensorProto.UINT8, ["batch", *size, 3]))
        for name, (element_type, shape) in outputs.items():
            graph.output.append(helper.make_tensor_value_info(name, element_type, ["batch", *shape]))
        return model


def add_normalization(
    graph: GraphBuilder, pixels: str, mean: Any, std: Any, stored_size: tuple[int, int], input_size: tuple[int, int]
) -> str:
    """Append the equivalent of `Normalize`: uint8 NHWC `pixels` to float NCHW. `mean` and `std` are in 0 to 255."""
    add_node = graph.add_node
    images = add_node("Transpose", add_node("Cast", pixels, to=TensorProto.FLOAT), perm=[0, 3, 1, 2])
    if stored_size != input_size:
        shape = add_node("Concat", add_node("Shape", images, end=2), list(input_size), axis=0)
        images = add_node("Resize", images, "", "", shape, mode="cubic")
    return add_node("Div", add_node("Sub", images, np.reshape(mean, (3, 1, 1))), np.reshape(std, (3, 1, 1)))
