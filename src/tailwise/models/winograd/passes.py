"""The forward and backward passes. Each thread runs all stages on a few images at a time, to stay in its cache.

Tensors are channels-last, and are passed as addresses in units of floats. In the Winograd domain, each interpolation
point has a matrix (tiles, channels).
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from numba.np.unsafe.ndarray import to_fixed_tuple
from torch import Tensor

from tailwise.models.winograd.basis import create_evaluation_matrix, select_tile_size
from tailwise.models.winograd.vectors import (
    INPUTS,
    LANES,
    MAX_BLOCK_ROWS,
    OUTPUTS,
    TRANSPOSED,
    multiply_block,
    transform_tile,
)

_CHUNK_TILE_COUNT = 128
_KERNEL_AREA = 9
_STRIDE_PADDING = 2 * LANES
"""Added to strides, since rows at a power-of-two stride map to the same cache set."""


def _compile_c_function(function: Callable[..., None]) -> Any:
    """Compile `function` as a C function of integers. Numba's disk cache is not used, because it loads pickles."""
    signature = numba.void(*[numba.int64] * function.__code__.co_argcount)
    return numba.cfunc(signature, error_model="numpy")(function).ctypes


@_compile_c_function
def _transform_axis(
    kind: int,
    tile: int,
    first: int,
    last: int,
    side: int,
    lines: int,
    float_count: int,
    pixels: int,
    line_step: int,
    points: int,
    point_step: int,
) -> None:
    """Transform the tiles from pixel `first` to `last` along one axis. A pixel is `float_count` floats."""
    for start in range(first, last, tile):
        for line in range(lines):
            address = points + line * (tile + 2) * point_step
            transform_tile((kind, tile, start, side, float_count, pixels + line * line_step, address, point_step))
        points += float_count


@_compile_c_function
def _transform_images(
    kind: int,
    count: int,
    channels: int,
    images: int,
    points: int,
    height: int,
    width: int,
    tile_height: int,
    tile_width: int,
    point_step: int,
    strip: int,
) -> None:
    """Transform vertically and then horizontally, or in reverse if transposed. `strip` buffers one row of tiles."""
    line = width * channels
    for image in range(images, images + count * height * line, height * line):
        for top in range(0, height, tile_height):
            vertical = (kind, tile_height, top, top + 1, height, 1, line, image, 0, strip, line + _STRIDE_PADDING)
            if not kind & TRANSPOSED:
                _transform_axis(*vertical)
            _transform_axis(
                kind,
                tile_width,
                0,
                width,
                width,
                tile_height + 2,
                channels,
                strip,
                line + _STRIDE_PADDING,
                points,
                point_step,
            )
            if kind & TRANSPOSED:
                _transform_axis(*vertical)
            points += -(-width // tile_width) * channels


@_compile_c_function
def _multiply_matrices(
    rows: int,
    depth: int,
    columns: int,
    left: int,
    row_step: int,
    depth_step: int,
    right: int,
    out: int,
    accumulate: int,
) -> None:
    """Write or add `left` @ `right` to `out`. Only `left` may be strided."""
    blocks = -(-rows // MAX_BLOCK_ROWS)
    min_height, remainder = divmod(rows, blocks)
    for column in range(0, columns, 2 * LANES):
        lanes, row = min(2 * LANES, columns - column), 0
        for block in range(blocks):
            height, factors, address = (
                min_height + (block < remainder),
                left + row * row_step,
                out + row * columns + column,
            )
            multiply_block(
                (height, depth, lanes, factors, row_step, depth_step, right + column, address, columns, accumulate)
            )
            row += height


@_compile_c_function
def _run_shard(
    count: int,
    in_channels: int,
    out_channels: int,
    chunk: int,
    height: int,
    width: int,
    tile_height: int,
    tile_width: int,
    point_step: int,
    images: int,
    results: int,
    image_gradient: int,
    weight: int,
    filter_transform: int,
    weight_gradient: int,
    input_points: int,
    output_points: int,
    filters: int,
    strip: int,
) -> None:
    """Run one thread's images. With `weight_gradient`, `results` is the output gradient and `weight` is transposed."""
    shape, pair_count, row_points = (
        (height, width, tile_height, tile_width, point_step, strip),
        in_channels * out_channels,
        tile_width + 2,
    )
    for start in range(0, count, chunk):
        image_count = min(chunk, count - start)
        tiles, pixels = image_count * -(-height // tile_height) * -(-width // tile_width), start * height * width
        _transform_images(INPUTS, image_count, in_channels, images + pixels * in_channels, input_points, *shape)
        if weight_gradient:
            _transform_images(
                OUTPUTS, image_count, out_channels, results + pixels * out_channels, output_points, *shape
            )
        for first in range(0, (tile_height + 2) * row_points, row_points):
            # The filters are transformed one row of points at a time, because all rows would exceed the cache.
            _multiply_matrices(
                row_points,
                _KERNEL_AREA,
                pair_count,
                filter_transform + first * _KERNEL_AREA,
                _KERNEL_AREA,
                1,
                weight,
                filters,
                0,
            )
            for point in range(row_points):
                offset, matrix = (first + point) * point_step, filters + point * pair_count
                x, y = input_points + offset, output_points + offset
                if weight_gradient:
                    _multiply_matrices(
                        in_channels, tiles, out_channels, x, 1, in_channels, y, matrix + row_points * pair_count, 0
                    )
                    if image_gradient:
                        _multiply_matrices(tiles, out_channels, in_channels, y, out_channels, 1, matrix, x, 0)
                else:
                    _multiply_matrices(tiles, in_channels, out_channels, x, in_channels, 1, matrix, y, 0)
            if weight_gradient:
                filter_gradients = filters + row_points * pair_count
                _multiply_matrices(
                    _KERNEL_AREA,
                    row_points,
                    pair_count,
                    filter_transform + first * _KERNEL_AREA,
                    1,
                    _KERNEL_AREA,
                    filter_gradients,
                    weight_gradient,
                    1,
                )
        if not weight_gradient:
            _transform_images(
                OUTPUTS | TRANSPOSED, image_count, out_channels, results + pixels * out_channels, output_points, *shape
            )
        elif image_gradient:
            _transform_images(
                INPUTS | TRANSPOSED,
                image_count,
                in_channels,
                image_gradient + pixels * in_channels,
                input_points,
                *shape,
            )


_SHARD_ARGUMENT_COUNT = len(_run_shard.argtypes)


@numba.njit(parallel=True)
def _run_shards(shards: np.ndarray) -> None:
    for index in numba.prange(len(shards)):
        _run_shard(*to_fixed_tuple(shards[index], _SHARD_ARGUMENT_COUNT))  # type: ignore[call-arg]


def _run_pass(
    images: Tensor, results: Tensor, weight: Tensor, image_gradient: Tensor | None, is_backward: bool
) -> Tensor:
    """Run a pass, and return one weight gradient per thread. Images are assigned statically, for determinism."""
    (count, height, width, in_channels), out_channels = images.shape, results.shape[3]
    tile_height, tile_width, channels = (
        select_tile_size(height),
        select_tile_size(width),
        max(in_channels, out_channels),
    )
    tiles = -(-height // tile_height) * -(-width // tile_width)
    chunk = max(1, min(count, _CHUNK_TILE_COUNT // tiles))
    point_step = chunk * tiles * channels + _STRIDE_PADDING
    filter_transform, thread_count = _create_filter_transform(tile_height, tile_width), torch.get_num_threads()
    sizes = [len(filter_transform) * point_step] * 2 + [
        2 * (tile_width + 2) * in_channels * out_channels,
        (tile_height + 2) * (width * channels + _STRIDE_PADDING),
    ]
    scratch = [images.new_empty(thread_count, size) for size in sizes]
    weight_gradients = weight.new_zeros(thread_count * is_backward, 3, 3, in_channels, out_channels)
    shards = []
    for thread in range(thread_count):
        first, last = count * thread // thread_count, count * (thread + 1) // thread_count
        addresses = [_get_address(tensor, first) for tensor in (images, results, image_gradient)]
        addresses += [_get_address(tensor, 0) for tensor in (weight, filter_transform)]
        addresses += [_get_address(tensor, thread) for tensor in (weight_gradients if is_backward else None, *scratch)]
        shards.append(
            (
                last - first,
                in_channels,
                out_channels,
                chunk,
                height,
                width,
                tile_height,
                tile_width,
                point_step,
                *addresses,
            )
        )
    numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    if torch.get_num_threads() != thread_count:  # Numba's start-up can change the shared OpenMP thread count.
        torch.set_num_threads(thread_count)
    _run_shards(np.array(shards))
    return weight_gradients


def _get_address(tensor: Tensor | None, row: int) -> int:
    return 0 if tensor is None else tensor.data_ptr() // 4 + row * tensor.shape[1:].numel()


@cache
def _create_filter_transform(tile_height: int, tile_width: int) -> Tensor:
    return torch.tensor(
        np.kron(create_evaluation_matrix(tile_height, 3), create_evaluation_matrix(tile_width, 3)), dtype=torch.float32
    )


class WinogradFunction(torch.autograd.Function):
    """Convolves float32 images (N, height, width, channels). Both channel counts must be multiples of `LANES`."""

    @staticmethod
    def forward(context: Any, images: Tensor, weight: Tensor) -> Tensor:
        images, results = images.contiguous(), images.new_empty(*images.shape[:3], len(weight))
        context.save_for_backward(images, weight)
        _run_pass(images, results, weight.permute(2, 3, 1, 0).contiguous(), None, False)
        return results

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor]:  # type: ignore[override]
        images, weight = context.saved_tensors
        image_gradient = torch.empty_like(images) if context.needs_input_grad[0] else None
        gradients = _run_pass(
            images, gradient.contiguous(), weight.permute(2, 3, 0, 1).contiguous(), image_gradient, True
        )
        return image_gradient, gradients.sum(0).permute(3, 2, 0, 1)
