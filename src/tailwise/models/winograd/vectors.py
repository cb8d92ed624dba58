"""The two innermost kernels in LLVM IR vector instructions, which LLVM compiles for the host CPU.

Auto-vectorized loops keep too few values in registers. An address is in units of 4-byte floats.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tailwise.models.winograd.basis import TILE_SIZES, create_transform_factors

INPUTS, OUTPUTS, TRANSPOSED = 0, 1, 2
"""The flags of `transform_tile`: the input or the output transform, and whether to apply its transpose."""
LANES = 8
MAX_BLOCK_ROWS = 6
"""Six rows of two vectors, and their factors, fill the sixteen registers of AVX2."""
_FLOAT, _INTEGER = ir.FloatType(), ir.IntType(64)
_FAST_MATH_FLAGS = ("contract", "nsz")


class _VectorEmitter:
    """Emits instructions on vectors of `lanes` floats."""

    def __init__(self, builder: Any, lanes: int) -> None:
        self.builder, self.lanes, self.type = builder, lanes, ir.VectorType(_FLOAT, lanes)

    def compute_pointer(self, address: Any, *terms: tuple[Any, Any]) -> Any:
        """Return a vector pointer to `address` + Σ index · stride."""
        for index, stride in terms:
            index = _INTEGER(index) if isinstance(index, int) else index
            address = self.builder.add(address, self.builder.mul(index, stride))
        return self.builder.inttoptr(self.builder.mul(address, _INTEGER(4)), self.type.as_pointer())

    def create_constant(self, value: float) -> Any:
        return self.type([float(value)] * self.lanes)

    def allocate_variable(self) -> Any:
        return cgutils.alloca_once_value(self.builder, self.create_constant(0))

    def emit_load(self, pointer: Any) -> Any:
        return self.builder.load(pointer, align=4)

    def emit_broadcast(self, pointer: Any) -> Any:
        """Load one float into every lane."""
        value = self.builder.load(self.builder.bitcast(pointer, _FLOAT.as_pointer()))
        first = self.builder.insert_element(self.create_constant(0), value, _INTEGER(0))
        return self.builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), self.lanes)(None))

    def emit_store(self, value: Any, pointer: Any, accumulate: bool = False) -> None:
        self.builder.store(self.emit_add(value, self.emit_load(pointer)) if accumulate else value, pointer, align=4)

    def emit_add(self, left: Any, right: Any) -> Any:
        return self.builder.fadd(left, right, flags=_FAST_MATH_FLAGS)

    def emit_multiply(self, left: Any, right: Any) -> Any:
        return self.builder.fmul(left, right, flags=_FAST_MATH_FLAGS)

    def apply_matrix(self, matrix: np.ndarray, vectors: list[Any]) -> list[Any]:
        """Multiply `vectors` by a compile-time constant matrix, skipping its zeros."""
        terms = (
            [
                self.emit_multiply(self.create_constant(row[position]), vectors[position])
                for position in np.flatnonzero(row)
            ]
            for row in matrix
        )
        return [reduce(self.emit_add, row) for row in terms]


def _emit_switch(builder: Any, value: Any, options: Iterable[int]) -> Iterator[int]:
    """Emit a switch on `value`. The code emitted while an option is yielded is that option's case."""
    end = builder.append_basic_block()
    switch = builder.switch(value, end)
    for option in options:
        block = builder.append_basic_block()
        switch.add_case(_INTEGER(option), block)
        builder.position_at_end(block)
        yield option
        builder.branch(end)
    builder.position_at_end(end)


def _define_intrinsic(emit_body: Callable[..., None], count: int) -> Any:
    """Return a numba intrinsic that takes a tuple of `count` integers. `emit_body` emits its instructions."""

    def declare_signature(_: Any, integers: Any) -> Any:
        def generate_code(_: Any, builder: Any, __: Any, arguments: Any) -> None:
            emit_body(builder, *cgutils.unpack_tuple(builder, arguments[0]))

        return types.void(types.UniTuple(types.int64, count)), generate_code

    return intrinsic(declare_signature)


def _emit_product_block(builder: Any, *arguments: Any) -> None:
    """Emit a block of a matrix product, a few rows by one or two vectors, accumulated in registers."""
    rows, depth, lanes, left, left_row, left_step, right, out, right_step, accumulate = arguments
    for width in _emit_switch(builder, lanes, (LANES, 2 * LANES)):
        emitter = _VectorEmitter(builder, width)
        for height in _emit_switch(builder, rows, range(1, MAX_BLOCK_ROWS + 1)):
            sums = [emitter.allocate_variable() for _ in range(height)]
            with cgutils.for_range(builder, depth) as loop:
                shared = emitter.emit_load(emitter.compute_pointer(right, (loop.index, right_step)))
                for row, total in enumerate(sums):
                    factor = emitter.emit_broadcast(
                        emitter.compute_pointer(left, (row, left_row), (loop.index, left_step))
                    )
                    builder.store(emitter.emit_add(builder.load(total), emitter.emit_multiply(factor, shared)), total)
            for is_accumulated in _emit_switch(builder, accumulate, (0, 1)):
                for row, total in enumerate(sums):
                    emitter.emit_store(
                        builder.load(total), emitter.compute_pointer(out, (row, right_step)), bool(is_accumulated)
                    )


def _emit_tile_transform(builder: Any, *arguments: Any) -> None:
    """Emit the one-dimensional transform of the tile that starts at pixel `first`."""
    kind, tile, first, side, float_count, pixels, points, point_step = arguments
    emitter = _VectorEmitter(builder, LANES)
    padding = emitter.allocate_variable()  # Read and written in place of pixels outside the image.
    for case in _emit_switch(builder, kind, range(4)):
        is_input, is_transposed = not case & OUTPUTS, case & TRANSPOSED
        for length in _emit_switch(builder, tile, TILE_SIZES):
            factors = create_transform_factors(length, is_input)
            with cgutils.for_range_slice(builder, _INTEGER(0), float_count, _INTEGER(LANES)) as (lane, _):
                pixel_pointers = []
                for offset in range(-is_input, length + is_input):
                    index = builder.add(first, _INTEGER(offset))
                    inside = emitter.compute_pointer(builder.add(pixels, lane), (index, float_count))
                    pixel_pointers.append(builder.select(builder.icmp_unsigned("<", index, side), inside, padding))
                point_pointers = [
                    emitter.compute_pointer(builder.add(points, lane), (position, point_step))
                    for position in range(length + 2)
                ]
                sources, targets = (
                    (point_pointers, pixel_pointers) if is_transposed else (pixel_pointers, point_pointers)
                )
                vectors = [emitter.emit_load(source) for source in sources]
                for factor in [factor.T for factor in reversed(factors)] if is_transposed else factors:
                    vectors = emitter.apply_matrix(factor, vectors)
                for position, (vector, target) in enumerate(zip(vectors, targets, strict=True)):
                    # The first two inputs overlap the previous tile, so their gradients accumulate.
                    if is_transposed and is_input and position < 2:
                        has_previous_tile = builder.icmp_signed(">", first, _INTEGER(0))
                        vector = emitter.emit_add(
                            vector,
                            builder.select(has_previous_tile, emitter.emit_load(target), emitter.create_constant(0)),
                        )
                    emitter.emit_store(vector, target)


multiply_block = _define_intrinsic(_emit_product_block, 10)
transform_tile = _define_intrinsic(_emit_tile_transform, 8)
