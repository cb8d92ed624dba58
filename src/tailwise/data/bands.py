"""Band selection and transparency: from a decoded raster to an 8-bit grey or RGB image."""

from collections.abc import Mapping

import numpy as np
from PIL import Image

from tailwise.data.decoders.base import ImageDecoder, Raster, UnreadableImageError
from tailwise.data.intensity import (
    IntensityRange,
    choose_display_range,
    get_range_key,
    measure_value_range,
    scale_to_uint8,
)

_OPAQUE_VALUES = (1, 255, 1023, 4095, 65535)


def resolve_bands(decoder: ImageDecoder, bands: tuple[int, ...] | None) -> tuple[int, ...]:
    """Return the 1-based bands to use: `bands` if given, otherwise the image's grey or colour bands."""
    if bands and max(bands) > decoder.band_count:
        decoder.use_frames_as_bands()
    band_count = decoder.band_count
    if bands:
        if max(bands) > band_count:
            raise UnreadableImageError(f"--bands selects band {max(bands)}, but the image has {band_count}")
        return bands
    if decoder.is_rgb or band_count == 3:
        return (1, 2, 3)
    if band_count == 1 or (band_count == 2 and decoder.has_alpha):
        return (1,)
    example = "1,2,3" if band_count > 2 else "1,2"
    raise UnreadableImageError(f"has {band_count} bands: choose up to three with --bands, such as --bands {example}")


def select_bands(raster: Raster, bands: tuple[int, ...]) -> np.ndarray:
    """Return the 1-based `bands` of `raster`, with shape (height, width, len(bands))."""
    array = np.atleast_3d(np.asarray(raster))
    is_prefix = bands == (1, 2, 3)[: len(bands)]
    return array[..., : len(bands)] if is_prefix else array[..., [band - 1 for band in bands]]


def convert_to_image(
    raster: Raster, bands: tuple[int, ...], ranges: Mapping[str, IntensityRange], alpha: np.ndarray | None
) -> Image.Image:
    """Return `bands` of `raster` as an L or RGB image, scaled by `ranges` and composited through `alpha`."""
    if isinstance(raster, Image.Image) and bands == ((1, 2, 3) if raster.mode == "RGB" else (1,)):
        return raster
    array = select_bands(raster, bands)
    if key := get_range_key(array.dtype):
        array = scale_to_uint8(array, *(ranges.get(key) or choose_display_range(*measure_value_range(array))))
    if len(bands) == 2:
        array = np.pad(array, ((0, 0), (0, 0), (0, 1)))
    image = Image.fromarray(array[..., 0] if len(bands) == 1 else array)
    return image if alpha is None else _composite_image(image, alpha)


def is_transparency_mask(alpha: np.ndarray, color: np.ndarray) -> bool:
    """Return whether a band tagged as alpha (height, width) is transparency, and not data such as near-infrared.

    A mask is mostly at zero or at its maximum, or else carries the whole picture over a constant `color`.
    """
    opaque_value = alpha.max()
    if alpha.min() == opaque_value:
        return False
    opaque_count, visible_count = np.count_nonzero(alpha == opaque_value), np.count_nonzero(alpha)
    partial_count = visible_count - opaque_count
    if partial_count <= opaque_count or (opaque_value in _OPAQUE_VALUES and partial_count <= alpha.size / 2):
        return True
    return bool((color == color[0, 0]).all())


def _composite_image(image: Image.Image, alpha: np.ndarray) -> Image.Image:
    """Composite `image` on white, or on black if all its visible pixels are white."""
    mask = Image.fromarray(alpha if alpha.dtype == np.uint8 else scale_to_uint8(alpha, 0, float(alpha.max())))
    histogram = image.convert("L").histogram(mask)
    background = Image.new(image.mode, image.size, "white" if any(histogram[:240]) else "black")
    background.paste(image, mask=mask)
    return background
