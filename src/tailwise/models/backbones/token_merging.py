"""Token merging: similar patch tokens are averaged between blocks, so that later blocks compute less.

After Bolya et al. (2023), with two changes that keep the features closer to those of the full model. The merge cost
is Ward's criterion, weighted by the class token's attention, so that a small anomaly is merged last. And all pairs
of tokens are compared, so that rounding cannot change which pairs are candidates.

It saves 26% of `train` on coffee-leaf, on a CPU without VNNI (benchmarks/optimizations.py).
"""

import numpy as np

from tailwise.models.graph import GraphBuilder

type MergeSchedule = dict[int, tuple[int, int]]
"""For each block index that merges, its number of patch tokens before and after."""
_MERGING_BLOCKS = range(4, 12)
"""Merging in the first four blocks changes the features too much for the time that it saves."""
_KEEP_FRACTION = 0.8
_MIN_TOKEN_COUNT = 64
_MAX_PATCH_COUNT = 1024
"""Memory is quadratic in the token count, and a larger image size is chosen for its detail."""
_INFINITE_COST = 1e9


def create_merge_schedule(patch_count: int) -> MergeSchedule:
    """Return the schedule for an image of `patch_count` patches. It is empty if merging does not apply."""
    schedule, token_count = {}, patch_count
    for index in _MERGING_BLOCKS if patch_count <= _MAX_PATCH_COUNT else ():
        if (remaining := max(round(token_count * _KEEP_FRACTION), _MIN_TOKEN_COUNT)) < token_count:
            schedule[index], token_count = (token_count, remaining), remaining
    return schedule


def add_token_merge(
    graph: GraphBuilder,
    tokens: str,
    token_sizes: str,
    queries: str,
    keys: str,
    head_count: int,
    input_count: int,
    output_count: int,
) -> tuple[str, str, str]:
    """Append nodes that merge `input_count` patch tokens to `output_count`, and return three new values.

    They are the tokens, their sizes, and the 0/1 assignment (batch, output_count, input_count) of old to new tokens.

    `tokens`, `keys` and the scaled `queries` are (batch, 1 + input_count, width), with the class token first.
    `token_sizes` is (batch, 1 + input_count, 1): the number of patches in each token.
    """
    add = graph.add_node

    def slice_patches(x: str) -> str:
        return add("Slice", x, [1], [input_count + 1], [1])

    def slice_class_token(x: str) -> str:
        return add("Slice", x, [0], [1], [1])

    def transpose_matrices(x: str) -> str:
        return add("Transpose", x, perm=[0, 2, 1])

    products = add("Reshape", add("Mul", keys, slice_class_token(queries)), [0, 0, head_count, -1])
    scores = add("Add", add("ReduceSum", products, [3], keepdims=0), add("Log", token_sizes))
    attention = add("ReduceMean", add("Softmax", scores, axis=1), [2])
    inverse_weights = slice_patches(add("Pow", add("Add", add("Mul", attention, token_sizes), 1e-20), -0.5))
    keys = slice_patches(keys)
    squared_norms = add("ReduceSumSquare", keys, [2])
    norm_sums = add("Add", squared_norms, transpose_matrices(squared_norms))
    distances = add("Sub", norm_sums, add("MatMul", add("Add", keys, keys), transpose_matrices(keys)))
    costs = add("Div", distances, add("Add", inverse_weights, transpose_matrices(inverse_weights)))
    # Only merges into a token of larger weight count, so that one of two identical tokens is kept.
    is_candidate = add("Greater", inverse_weights, transpose_matrices(inverse_weights))
    removal_costs = add("ReduceMin", add("Where", is_candidate, costs, _INFINITE_COST), [2], keepdims=0)
    kept_indices = add("Unsqueeze", graph.add_top_k(removal_costs, output_count), [2])
    # Each token is assigned to the kept token of least cost, and a kept token to itself.
    affinities = add("Neg", add("GatherND", costs, kept_indices, batch_dims=1))
    is_self = add("Equal", kept_indices, np.arange(input_count))
    assignment = add("Hardmax", add("Where", is_self, _INFINITE_COST, affinities), axis=1)
    merge_weights = add("Mul", assignment, transpose_matrices(slice_patches(token_sizes)))
    merged_sizes = add("ReduceSum", merge_weights, [2])
    merged = add("Div", add("MatMul", merge_weights, slice_patches(tokens)), merged_sizes)
    return (
        add("Concat", slice_class_token(tokens), merged, axis=1),
        add("Concat", slice_class_token(token_sizes), merged_sizes, axis=1),
        assignment,
    )
