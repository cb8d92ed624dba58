"""DINOv2 as an ONNX graph, built directly from its weights.

This avoids importing timm and running the exporter, and allows fused int8 operators and token merging. A test
compares its features with those of the PyTorch module.

Without merging, it saves 41% of `train` on coffee-leaf, against timm and the exporter (benchmarks/optimizations.py).
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from tailwise.models.backbones.base import BackboneValues, PooledTokens, Weights
from tailwise.models.backbones.token_merging import MergeSchedule, add_token_merge
from tailwise.models.backbones.vision_transformer import (
    LAYER_FEATURES,
    LayerFeature,
    get_block_index,
    list_feature_columns,
)
from tailwise.models.graph import GraphBuilder

PATCH_SIZE = 14
SMALL_WIDTH = 384
_HEAD_WIDTH = 64
_MAX_QUANTIZED_VALUE = 63
"""Seven bits: with eight, sums of int8 products saturate on CPUs without VNNI."""


class QuantizedMatrix(NamedTuple):
    """A weight matrix (outputs, inputs) as int8 `values` times one of `scales` per row."""

    values: np.ndarray
    scales: np.ndarray


def quantize_matrix(matrix: np.ndarray) -> QuantizedMatrix:
    """Quantize each row of `matrix` symmetrically to seven bits."""
    scales = np.maximum(np.abs(matrix).max(1), 1e-12) / _MAX_QUANTIZED_VALUE
    return QuantizedMatrix(np.rint(matrix / scales[:, None]).astype(np.int8), scales)


def add_dinov2(
    graph: GraphBuilder,
    images: str,
    weights: Weights,
    matrices: dict[str, QuantizedMatrix],
    merge_schedule: MergeSchedule,
    int8: bool,
    token_depths: tuple[int, ...],
    max_depth: int = 12,
) -> BackboneValues:
    """Append the nodes from normalized `images` to the concatenated `LAYER_FEATURES` of up to `max_depth`.

    The patch tokens are those at `token_depths`. An int8 graph takes its scales from the whole batch.
    """
    add = graph.add_node
    width, patch_count = weights["cls_token"].shape[-1], weights["pos_embed"].shape[1] - 1
    block_count, head_count = sum(name.endswith("qkv") for name in matrices), width // _HEAD_WIDTH

    def add_linear(x: str, layer: str, layer_scale: np.ndarray | float = 1.0, scale_per_token: bool = False) -> str:
        values = matrices[layer].values.T
        scales, bias = matrices[layer].scales * layer_scale, weights[f"{layer}.bias"] * layer_scale
        if int8 and scale_per_token:
            # A few tokens have outlier activations. One scale for all tokens would round the others to zero.
            maxima = add("Max", add("ReduceMax", x, [-1]), 1.0)
            product = add("DynamicQuantizeMatMul", add("Div", x, maxima), values, scales, domain="com.microsoft")
            return add("Add", add("Mul", product, maxima), bias)
        if int8:
            return add("DynamicQuantizeMatMul", x, values, scales, "", bias, domain="com.microsoft")
        return add("Add", add("MatMul", x, add("Mul", add("Cast", values, to=TensorProto.FLOAT), scales)), bias)

    def add_layer_norm(x: str, layer: str) -> str:
        return add("LayerNormalization", x, weights[f"{layer}.weight"], weights[f"{layer}.bias"], epsilon=1e-6)

    def add_attention(qkv: list[str], token_sizes: str | None) -> str:
        """Append self-attention, in which a merged token is weighted by its number of patches."""
        bias = add("Reshape", add("Log", token_sizes), [0, 1, 1, -1]) if token_sizes else ""
        if int8:
            bias = add("Expand", bias, add("Shape", token_sizes, start=1)) if token_sizes else ""
            return add("MultiHeadAttention", *qkv, "", "", bias, num_heads=head_count, domain="com.microsoft")
        query, key, value = (
            add("Transpose", add("Reshape", name, [0, 0, head_count, _HEAD_WIDTH]), perm=permutation)
            for name, permutation in zip(qkv, ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=True)
        )
        scores = add("MatMul", add("Mul", query, _HEAD_WIDTH**-0.5), key)
        attention = add("Softmax", add("Add", scores, bias) if bias else scores, axis=-1)
        return add("Reshape", add("Transpose", add("MatMul", attention, value), perm=[0, 2, 1, 3]), [0, 0, width])

    def add_pooling(pooling: str, tokens: str, token_sizes: str) -> str:
        if pooling == "class_token":
            return add("Gather", tokens, 0, axis=1)
        if pooling == "patch_mean":
            weighted = add("Mul", tokens, add("Div", token_sizes, float(patch_count)))
            return add("ReduceSum", add("Slice", weighted, [1], [2**31], [1]), [1], keepdims=0)
        activations = add("Unsqueeze", add("Slice", tokens, [1], [2**31], [1]), [1])
        # Six times as fast as ReduceMax alone: MaxPool is vectorized, for windows of up to 32.
        activations = add("MaxPool", activations, kernel_shape=[32, 1], strides=[32, 1], pads=[0, 0, 31, 0])
        return add("ReduceMax", activations, [1, 2], keepdims=0)

    def spread_to_patches(assignments: tuple[str, ...], values: str) -> str:
        values = add("Slice", values, [1], [2**31], [1])
        for assignment in reversed(assignments):
            values = add("MatMul", add("Transpose", assignment, perm=[0, 2, 1]), values)
        return values

    x = _add_patch_embedding(graph, images, weights)
    token_sizes = add("Expand", 1.0, add("Concat", add("Shape", x, end=2), [1], axis=0))
    pooled: dict[LayerFeature, str] = {}
    sources, patch_tokens, assignments = [], [], tuple[str, ...]()
    feature_columns = list_feature_columns(width, weights["blocks.0.mlp.fc1.bias"].size)
    for index in range(get_block_index(max_depth, block_count) + 1):
        block = f"blocks.{index}"
        projected = add_linear(add_layer_norm(x, f"{block}.norm1"), f"{block}.attn.qkv")
        qkv = [add("Slice", projected, [start], [start + width], [2]) for start in range(0, 3 * width, width)]
        attended = add_attention(qkv, token_sizes if index > min(merge_schedule, default=block_count) else None)
        x = add("Add", x, add_linear(attended, f"{block}.attn.proj", weights[f"{block}.ls1.gamma"]))
        if index in merge_schedule:
            queries = add("Mul", qkv[0], _HEAD_WIDTH**-0.5)
            counts = merge_schedule[index]
            x, token_sizes, assignment = add_token_merge(graph, x, token_sizes, queries, qkv[1], head_count, *counts)
            assignments += (assignment,)
        hidden = add("Gelu", add_linear(add_layer_norm(x, f"{block}.norm2"), f"{block}.mlp.fc1"))
        x = add("Add", x, add_linear(hidden, f"{block}.mlp.fc2", weights[f"{block}.ls2.gamma"], width > SMALL_WIDTH))
        spread = partial(spread_to_patches, assignments)
        features = [feature for feature in LAYER_FEATURES if get_block_index(feature.depth, block_count) == index]
        normalized = add_layer_norm(x, "norm") if any(feature.pooling != "mlp_max" for feature in features) else ""
        for feature in features:
            tokens = hidden if (is_maximum := feature.pooling == "mlp_max") else normalized
            pooled[feature] = add_pooling(feature.pooling, tokens, token_sizes)
            sources.append(PooledTokens(feature_columns[feature], tokens, is_maximum, spread, token_sizes))
        if index in [get_block_index(depth, block_count) for depth in token_depths]:
            patch_tokens.append(spread(add("LayerNormalization", x, np.ones(width), epsilon=1e-6)))
    joined = add("Concat", *(pooled[feature] for feature in LAYER_FEATURES if feature in pooled), axis=1)
    return BackboneValues(joined, sources, add("Concat", *patch_tokens, axis=2) if patch_tokens else None)


def _add_patch_embedding(graph: GraphBuilder, images: str, weights: Weights) -> str:
    add, parameters = graph.add_node, (weights["patch_embed.proj.weight"], weights["patch_embed.proj.bias"])
    x = add("Conv", images, *parameters, strides=[PATCH_SIZE] * 2)
    x = add("Transpose", add("Reshape", x, [0, 0, -1]), perm=[0, 2, 1])
    positions = weights["pos_embed"].copy()
    positions[:, :1] += weights["cls_token"]
    return add("Add", add("Pad", x, [0, 1, 0, 0, 0, 0]), positions)
