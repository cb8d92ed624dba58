"""The ONNX graph of a linear probe. Its heat maps assign each logit's terms to the patches that they come from."""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from tailwise.export.heatmap_extension import HEATMAP_OUTPUT
from tailwise.models.backbones.base import Backbone, BackboneValues
from tailwise.models.graph import GraphBuilder
from tailwise.models.probe import MAX_PATCH_SCORE, PatchHead, ProbeHead

_PATCH_SHARE_TEMPERATURE = 2.0
"""Above 1, so that a map shows a second, weaker finding too."""


def build_probe_graph(backbone: Backbone, head: ProbeHead, int8: bool) -> onnx.ModelProto:
    """Return the graph from pixels to `logits`, `embedding`, and if the backbone has positions, the heat maps."""
    graph = GraphBuilder("probe")
    add = graph.add_node
    values = backbone.add_to_graph(graph, "pixels", int8, with_tokens=head.patch_head is not None)
    inputs = add("Sub", values.features, head.centre)
    if head.projection is not None:
        inputs = add("LpNormalization", add("MatMul", inputs, head.projection), axis=1)
    logits, maps = add("Gemm", inputs, head.weight, head.bias), _add_pooled_maps(graph, values, backbone, head)
    if head.patch_head and values.patch_tokens:
        patch_logits, patch_map = _add_patch_head(graph, values.patch_tokens, head.patch_head)
        logits, maps = add("Add", logits, patch_logits), [*maps, patch_map]
    add("Identity", logits, name="logits")
    columns = backbone.embedding_columns
    add("Slice", values.features, [columns.start], [columns.stop], [1], name="embedding")
    shapes: dict[str, list[Any]] = {"logits": [len(head.bias)], "embedding": [columns.stop - columns.start]}
    if maps:
        add(
            "Reshape",
            add("Transpose", add("Sum", *maps), perm=[0, 2, 1]),
            [0, 0, *backbone.grid_size],
            name=HEATMAP_OUTPUT,
        )
        shapes[HEATMAP_OUTPUT] = [len(head.bias), *backbone.grid_size]
    outputs = {name: (TensorProto.FLOAT, shape) for name, shape in shapes.items()}
    return graph.build_model(backbone.description.stored_size, outputs)


def _add_patch_head(graph: GraphBuilder, tokens: str, head: PatchHead) -> tuple[str, str]:
    """Append `PatchHead.compute_logits`, and its map (batch, patches, classes).

    The map divides the logit's lead over the mean patch among the patches, by their shares in the pooling.
    """
    add = graph.add_node
    scores = add("Min", add("Add", add("MatMul", tokens, head.weight), head.bias), MAX_PATCH_SCORE)
    other_odds = add("MatMul", add("Exp", scores), 1 - np.eye(len(head.bias)))
    scores = add("Sub", scores, add("Log", add("Add", other_odds, 1.0)))
    logits = add("ReduceLogSumExp", scores, [1])
    lead = add("Mul", add("Sub", logits, add("ReduceMean", scores, [1])), head.scale)
    shares = add("Softmax", add("Div", scores, _PATCH_SHARE_TEMPERATURE), axis=1)
    return add("Mul", add("Flatten", logits), head.scale), add("Mul", shares, lead)


def _add_pooled_maps(graph: GraphBuilder, values: BackboneValues, backbone: Backbone, head: ProbeHead) -> list[str]:
    """Append a map (batch, patches, classes) for each pooled feature that the head uses.

    A maximum's term goes to the patch that attains it. A mean's term is the mean of its patches' own terms. The class
    token has no position, so its weights are applied to the patch tokens, which share its space.
    """
    add, patch_count = graph.add_node, np.prod(backbone.grid_size)
    weight = head.weight if head.projection is None else head.projection @ head.weight
    maps = []
    for source in [source for source in values.sources if weight[source.columns].any()] or values.sources[:1]:
        columns = source.columns
        if source.is_maximum:
            maxima = add("Unsqueeze", add("Slice", values.features, [columns.start], [columns.stop], [1]), [1])
            inputs = add("Where", add("Less", source.tokens, maxima), 0.0, add("Sub", maxima, head.centre[columns]))
            terms = add("MatMul", inputs, weight[columns])
            terms = add("Div", terms, source.token_sizes) if source.token_sizes else terms
        else:
            terms = add("MatMul", add("Sub", source.tokens, head.centre[columns]), weight[columns] / patch_count)
        maps.append(source.spread_to_patches(terms))
    return maps
