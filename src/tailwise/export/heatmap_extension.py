"""Separating a graph's heat maps from it, so that they cost nothing unless they are requested.

The extension is a partial ONNX model. Protocol Buffers merge when their bytes are concatenated, so the graph's bytes
followed by the extension's are the whole graph again, and `predict` joins them without importing onnx.
"""

import onnx

HEATMAP_OUTPUT = "heatmaps"
"""The name of a graph's optional third output, (batch, classes, rows, columns)."""


def split_heatmap_extension(model: onnx.ModelProto) -> bytes | None:
    """Remove from `model` all that only its heat maps need, and return that part, or None if it has no heat maps."""
    graph, extension = model.graph, onnx.ModelProto()
    if graph.output[-1].name != HEATMAP_OUTPUT:
        return None
    extension.graph.output.append(graph.output.pop())
    required_names = {output.name for output in graph.output}
    moved_nodes = []
    for index in reversed(range(len(graph.node))):
        if required_names.isdisjoint(graph.node[index].output):
            moved_nodes.append(graph.node.pop(index))
        else:
            required_names |= _list_input_names(graph.node[index])
    extension.graph.node.extend(reversed(moved_nodes))
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in required_names:
            extension.graph.initializer.append(graph.initializer.pop(index))
    del graph.value_info[:]
    return extension.SerializeToString()


def _list_input_names(node: onnx.NodeProto) -> set[str]:
    """Return the values that `node` reads, those that its subgraphs read included."""
    inner_nodes = [inner for attribute in node.attribute for inner in attribute.g.node]
    return set(node.input).union(*map(_list_input_names, inner_nodes))
