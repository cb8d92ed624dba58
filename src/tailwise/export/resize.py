"""Resizing as matrix products, which every runtime computes alike.

OpenVINO ignores the antialiasing of ONNX's `Resize`, and TensorRT has neither that nor its cubic mode.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper

from tailwise.export.filter_weights import FIXED_POINT_BITS, add_filter_weights, add_rounding
from tailwise.models.graph import GraphBuilder
from tailwise.models.runtime import onnxruntime

_MAX_LENGTH = 2**24
_HALF_FIXED_POINT = 2.0 ** (FIXED_POINT_BITS // 2)
"""Pillow's weights have 22 fractional bits. With each half of them, float32 gives the sums of products exactly."""


def add_bicubic_resize(graph: GraphBuilder, images: str, size: tuple[int, int]) -> str:
    """Add Pillow's bicubic resize, exact to the bit, from uint8 (batch, any, any, 3) to float32 (batch, *size, 3).

    The result holds whole numbers. It is not cast back, because TensorRT allows uint8 only in inputs and outputs.
    """
    node = graph.add_node
    images = node("Cast", images, to=TensorProto.FLOAT)
    lengths = [node("Gather", node("Shape", images), axis) for axis in (1, 2)]
    weights = [_add_weight_matrices(graph, *pair) for pair in zip(lengths, size, strict=True)]
    height_loss, width_loss = (
        node("Cast", node("Sub", *pair), to=TensorProto.FLOAT) for pair in zip(lengths, size, strict=True)
    )
    # Pillow rounds after each pass, and starts with the vertical one where that removes far more pixels.
    is_vertical_first = node("Greater", height_loss, node("Relu", node("Mul", width_loss, 2.0)))
    # Both orders are computed, the unused one on a single pixel. An `If` gives wrong values in OpenVINO.
    vertical_first, horizontal_first = (
        _add_passes(graph, images, weights, axes, node("Where", is_vertical_first, *max_lengths))
        for axes, max_lengths in (((1, 2), ([_MAX_LENGTH], [1])), ((2, 1), ([1], [_MAX_LENGTH])))
    )
    return node("Where", is_vertical_first, vertical_first, horizontal_first)


def replace_cubic_resizes(model: onnx.ModelProto, size: tuple[int, int]) -> None:
    """Replace each cubic or antialiased `Resize` of an NCHW tensor in `model` by two constant matrix products.

    `model` takes uint8 `pixels` of (batch, *size, 3), so that each `Resize` has fixed input and output sizes.
    """
    resizes = [node for node in model.graph.node if _is_unportable_resize(node)]
    if not resizes:
        return
    names = list(dict.fromkeys(name for node in resizes for name in (node.input[0], node.output[0])))
    output_count = len(model.graph.output)
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    values = _run_model(model, names, np.zeros((1, *size, 3), np.uint8))
    del model.graph.output[output_count:]
    shapes, graph = {name: value.shape for name, value in zip(names, values, strict=True)}, GraphBuilder("cubic")
    for node in model.graph.node:
        if not _is_unportable_resize(node) or len(shapes[node.input[0]]) != 4:
            graph.nodes.append(node)
            continue
        lengths = zip(shapes[node.input[0]][2:], shapes[node.output[0]][2:], strict=True)
        planes = node.input[0]
        # With a product as the last node, OpenVINO fuses a per-channel scale into it along the wrong axis, and fails.
        for pair in reversed(list(lengths)):
            product = graph.add_node("MatMul", planes, _compute_resize_matrix(node, *pair).T)
            planes = graph.add_node("Transpose", product, perm=[0, 1, 3, 2])
        graph.add_node("Identity", planes, name=node.output[0])
    model.graph.CopyFrom(
        helper.make_graph(
            graph.nodes,
            model.graph.name,
            model.graph.input,
            model.graph.output,
            [*model.graph.initializer, *graph.constants],
        )
    )


def _is_unportable_resize(node: onnx.NodeProto) -> bool:
    return node.op_type == "Resize" and any(
        attribute.s == b"cubic" or (attribute.name == "antialias" and attribute.i) for attribute in node.attribute
    )


def _compute_resize_matrix(resize: onnx.NodeProto, input_length: int, output_length: int) -> np.ndarray:
    """Return the (output_length, input_length) matrix of a `Resize` node, by applying it to the identity matrix."""
    graph = GraphBuilder("matrix")
    attributes = {item.name: helper.get_attribute_value(item) for item in resize.attribute if item.name != "axes"}
    identity, shape = np.eye(input_length)[None, None], [1, 1, output_length, input_length]
    graph.add_node("Resize", identity, "", "", shape, name="matrix", **attributes)
    model = graph.build_model((1, 1), {})
    model.graph.output.append(helper.make_empty_tensor_value_info("matrix"))
    return _run_model(model, ["matrix"], np.zeros((1, 1, 1, 3), np.uint8))[0][0, 0]


def _run_model(model: onnx.ModelProto, output_names: list[str], pixels: np.ndarray) -> list[np.ndarray]:
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return list(session.run(output_names, {"pixels": pixels}))


def _add_passes(
    graph: GraphBuilder, images: str, weights: list[tuple[str, str]], axes: tuple[int, int], max_length: str
) -> str:
    """Resize `images`, cropped to `max_length`, along `axes` in turn: 1 is the height, and 2 the width."""
    node = graph.add_node
    images = node("Slice", images, [0, 0], node("Concat", max_length, max_length, axis=0), [1, 2])
    planes = node("Transpose", images, perm=[0, 3, axes[1], axes[0]])
    for axis in axes:  # Each pass resizes the last axis, and then swaps the last two.
        matrices = (node("Slice", matrix, [0], max_length, [0]) for matrix in weights[axis - 1])
        high_sums, low_sums = (node("MatMul", planes, matrix) for matrix in matrices)
        sums = node("Add", high_sums, node("Floor", node("Mul", low_sums, 1 / _HALF_FIXED_POINT)))
        rounded = add_rounding(graph, node("Mul", sums, 1 / _HALF_FIXED_POINT))
        planes = node("Transpose", node("Clip", rounded, 0.0, 255.0), perm=[0, 1, 3, 2])
    return node("Transpose", planes, perm=[0, axes[1] + 1, axes[0] + 1, 1])


def _add_weight_matrices(graph: GraphBuilder, input_length: str, output_length: int) -> tuple[str, str]:
    """Add the high and the low half of the fixed-point filter weights, each (input_length, output_length)."""
    weights = add_filter_weights(graph, input_length, output_length)
    high = add_rounding(graph, graph.add_node("Mul", weights, 1 / _HALF_FIXED_POINT))
    return high, graph.add_node("Sub", weights, graph.add_node("Mul", high, _HALF_FIXED_POINT))
