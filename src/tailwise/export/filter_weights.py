"""Pillow's bicubic filter weights as ONNX nodes, for an input length that is known only at run time.

Pillow computes them in float64, which OpenVINO and TensorRT replace by float32. That changes the last bit of some
weights, then a few pixels, and then the tokens that a backbone merges. So each number here is a sum of two float32
tensors, which gives about 40 bits in any runtime.
"""

from functools import partial, reduce
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from tailwise.models.graph import GraphBuilder

FIXED_POINT_BITS = 22
_HIGH_BITS = 20
_KERNEL_COEFFICIENTS = ((1.5, -0.5), (-2.5, 2.5), (0.0, -4.0), (1.0, 2.0))
"""The cubic kernel with a = −0.5, highest power first: for distances under 1, and from 1 to 2."""


class _Pair(NamedTuple):
    """The number `high` + `low`, of magnitude up to 4. `high` is a multiple of 2^−20, and `low` is about that size."""

    high: str
    low: str


def add_filter_weights(graph: GraphBuilder, input_length: str, output_length: int) -> str:
    """Add the float32 (input_length, output_length) matrix of weights, as whole multiples of 2^−22."""
    node = graph.add_node

    def add_float(values: str) -> str:
        return node("Cast", values, to=TensorProto.FLOAT)

    def add_floor(values: str) -> str:
        return node("Cast", node("Floor", values), to=TensorProto.INT64)

    def add_column_range(length: str) -> str:
        return node("Unsqueeze", node("Range", 0, length, 1), [1])

    # In units of 1 / (2 · output_length) input pixels, positions and centres are integers.
    pixel_length, centers = 2 * output_length, node("Mul", 2 * np.arange(output_length) + 1, input_length)
    width = node("Mul", node("Clip", add_float(input_length), float(output_length)), 2.0)
    radius = node("Mul", width, 2.0)
    # Only a band of taps around each centre is computed. Its first and last taps have the weight 0.
    first_indices = node("Sub", add_floor(node("Div", node("Sub", add_float(centers), radius), float(pixel_length))), 1)
    tap_count = node("Add", add_floor(node("Div", radius, float(output_length))), 4)
    indices = node("Add", add_column_range(tap_count), first_indices)
    positions = node("Add", node("Mul", indices, pixel_length), output_length)
    offsets = node("Clip", node("Abs", add_float(node("Sub", positions, centers))), 0.0, radius)
    for is_outside in (node("Less", indices, 0), node("GreaterOrEqual", indices, input_length)):
        offsets = node("Where", is_outside, radius, offsets)
    taps = add_float(node("Sub", add_column_range(input_length), first_indices))
    taps = add_floor(node("Clip", taps, 0.0, node("Sub", add_float(tap_count), 1.0)))
    return node("GatherElements", _add_normalized_kernel(graph, offsets, width), taps, axis=0)


def _add_normalized_kernel(graph: GraphBuilder, offsets: str, width: str) -> str:
    """Add the kernel's values at `offsets` ÷ `width`, scaled so that each column sums to 2^22, and rounded."""
    node, arithmetic = graph.add_node, _PairArithmetic(graph)
    unit = arithmetic.add_inverse_power_of_two(width)
    distances = arithmetic.add_quotient(*(arithmetic.add_pair(node("Mul", value, unit)) for value in (offsets, width)))

    is_near = node("Less", offsets, width)
    kernel = arithmetic.add_pair(node("Where", is_near, *_KERNEL_COEFFICIENTS[0]))
    for coefficients in _KERNEL_COEFFICIENTS[1:]:
        product = arithmetic.add_product(kernel, distances)
        kernel = _Pair(node("Add", product.high, node("Where", is_near, *coefficients)), product.low)

    # The terms are summed in three parts, of which the first two have few enough bits to be exact.
    sums = [node("ReduceSum", part, [0]) for part in (*arithmetic.add_split(kernel.high, _HIGH_BITS // 2), kernel.low)]
    unit = arithmetic.add_inverse_power_of_two(node("ReduceMax", sums[0], keepdims=0))
    total = arithmetic.add_sum([arithmetic.add_pair(node("Mul", part, unit)) for part in sums])
    scale = node("Mul", unit, 2.0**FIXED_POINT_BITS)
    high, low = (node("Mul", part, scale) for part in arithmetic.add_quotient(kernel, total))
    whole = node("Floor", high)
    return node("Add", whole, add_rounding(graph, node("Add", node("Sub", high, whole), low)))


def add_rounding(graph: GraphBuilder, values: str) -> str:
    """Add nodes that round halves up, as Pillow does. ONNX's `Round` rounds them to even."""
    return graph.add_node("Floor", graph.add_node("Add", values, 0.5))


class _PairArithmetic:
    """Adds nodes that compute with pairs. Every product that reaches a `high` is exact, so fusing cannot change it."""

    def __init__(self, graph: GraphBuilder) -> None:
        self._graph, self._node = graph, graph.add_node

    def add_split(self, values: str, bit_count: int) -> tuple[str, str]:
        """Return the nearest multiple of 2^−bit_count, and the exact remainder."""
        node = self._node
        rounded = node("Mul", add_rounding(self._graph, node("Mul", values, 2.0**bit_count)), 2.0**-bit_count)
        return rounded, node("Sub", values, rounded)

    def add_pair(self, values: str) -> _Pair:
        return _Pair(*self.add_split(values, _HIGH_BITS))

    def add_inverse_power_of_two(self, value: str) -> str:
        """Return the largest of 1, 1/2, 1/4, ... whose product with the scalar `value` is at most 1."""
        powers = 0.5 ** np.arange(32)
        is_small = self._node("LessOrEqual", self._node("Mul", value, powers), 1.0)
        return self._node("ReduceMax", self._node("Where", is_small, powers, 0.0), keepdims=0)

    def add_sum(self, pairs: list[_Pair]) -> _Pair:
        return _Pair(*(self._add_terms(*parts) for parts in zip(*pairs, strict=True)))

    def add_product(self, left: _Pair, right: _Pair) -> _Pair:
        node = self._node
        (left_top, left_rest), (right_top, right_rest) = (
            self.add_split(pair.high, _HIGH_BITS // 2) for pair in (left, right)
        )
        cross = self.add_pair(node("Add", node("Mul", left_top, right_rest), node("Mul", left_rest, right_top)))
        factors = ((left_rest, right_rest), (left.high, right.low), (left.low, right.high), (left.low, right.low))
        low = self._add_terms(cross.low, *(node("Mul", *pair) for pair in factors))
        return _Pair(node("Add", node("Mul", left_top, right_top), cross.high), low)

    def add_quotient(self, dividend: _Pair, divisor: _Pair) -> _Pair:
        node = self._node
        estimate = self.add_pair(node("Div", dividend.high, divisor.high)).high
        product = self.add_product(_Pair(estimate, self._graph.add_constant(0.0)), divisor)
        remainder = self._add_terms(*(node("Sub", *parts) for parts in zip(dividend, product, strict=True)))
        return _Pair(estimate, node("Div", remainder, self._add_terms(*divisor)))

    def _add_terms(self, *terms: str) -> str:
        return reduce(partial(self._node, "Add"), terms)
