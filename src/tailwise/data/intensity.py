"""The mapping of high-bit-depth and floating-point values to 8 bits."""

from collections.abc import Sequence

import numpy as np

IntensityRange = tuple[float, float]
"""The values that map to black and to white."""

_FULL_SCALES = (1, 255, 1023, 4095, 16383, 65535)
_MAX_SAMPLED_VALUES = 1_000_000
_OUTLIER_SHARE = 0.05
_BLOCK_VALUE_COUNT = 2**16


def get_range_key(dtype: np.dtype) -> str:
    """Return the key of `dtype` in `Preprocessing.ranges`: "F" for floats, "I" for integers, "" for uint8."""
    return "" if dtype == np.uint8 else "F" if dtype.kind == "f" else "I"


def measure_value_range(array: np.ndarray) -> IntensityRange:
    """Return the 0.1 and 99.9 percentiles of an array (height, width, bands), which exclude dead and hot pixels."""
    values = array.reshape(-1, array.shape[2])[:: array.size // _MAX_SAMPLED_VALUES + 1]
    values = values[np.isfinite(values)] if values.dtype.kind == "f" else values.ravel()
    if not len(values):
        return 0, 0
    # Several times faster than `np.percentile`, because NumPy's sort is vectorized.
    low, high = np.sort(values)[[len(values) // 1000, -1 - len(values) // 1000]]
    return float(low), float(high)


def choose_display_range(low: float, high: float) -> IntensityRange:
    """Return the smallest standard full scale that holds the values, or their own span if they fill under 1/5 of it."""
    full_scale = next((scale for scale in _FULL_SCALES if high <= scale), high)
    if low >= 0 and (high - low > full_scale / 5 or high == low):
        return 0, full_scale
    return low, max(high, low + max(1e-9, abs(low) * 1e-6))


def compute_shared_range(value_ranges: Sequence[IntensityRange]) -> IntensityRange:
    """Return one display range for a set of images, so that their brightness stays comparable.

    An image is an outlier, and is ignored, if it lies more than one span outside the range of the other 95%.
    """
    lows, highs = np.array(value_ranges).T
    low = np.quantile(lows, _OUTLIER_SHARE, method="higher")
    high = np.quantile(highs, 1 - _OUTLIER_SHARE, method="lower")
    if len(lows) > 2 and high > low:
        lows, highs = lows[lows >= 2 * low - high], highs[highs <= 2 * high - low]
    return choose_display_range(float(lows.min()), float(highs.max()))


def scale_to_uint8(array: np.ndarray, low: float, high: float) -> np.ndarray:
    """Map `low`..`high` linearly to 0..255, with clipping. NaN becomes 0."""
    result, scale = np.empty(array.shape, np.uint8), 255 / (high - low)
    # Row blocks keep the float32 intermediate in the CPU cache.
    row_count = max(1, _BLOCK_VALUE_COUNT * len(array) // array.size)
    with np.errstate(over="ignore", invalid="ignore"):
        for start in range(0, len(array), row_count):
            block = array[start : start + row_count].astype(np.float32)
            if low:
                block -= np.float32(low)
            block *= np.float32(scale)
            if array.dtype.kind == "f":
                block[np.isnan(block)] = 0
            result[start : start + row_count] = np.rint(block.clip(0, 255, out=block), out=block)
    return result
