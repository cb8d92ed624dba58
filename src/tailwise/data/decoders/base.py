"""The interface of an image decoder."""

from abc import ABC, abstractmethod

import numpy as np
from PIL import Image

from tailwise.utils.errors import InputError
from tailwise.utils.limits import MAX_IMAGE_BYTES, MAX_PIXELS

Size = tuple[int, int]
"""Height and width in pixels."""
Raster = Image.Image | np.ndarray
"""Upright pixels: a Pillow image of mode L or RGB, or an array of shape (height, width, bands)."""

MAX_IMAGE_SIDE = 1_000_000
"""The memory of Pillow's resampling coefficients grows with the side length."""
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableImageError(InputError):
    """One image cannot be decoded. Callers record the message and continue with the other images."""


class ImageDecoder(ABC):
    """One open image. The constructor parses the header and sets the attributes; `load_raster` decodes the pixels."""

    size: Size
    """Of the upright image."""
    mode: str
    """A short description of the pixel format, such as Pillow's mode."""
    band_count: int
    dtype: np.dtype = np.dtype(np.uint8)
    """Of the raster."""
    is_rgb: bool = False
    """Whether the file declares its first three bands to be red, green and blue."""
    has_alpha: bool = False
    """Whether the file declares the band after the grey or RGB bands to be transparency."""
    is_approximate: bool = False
    """Whether `load_raster` decoded at a reduced scale."""
    patient_digest: bytes = b""
    """A hash that is equal for the images of one patient, in formats that record one."""

    @abstractmethod
    def load_raster(self, target_size: Size | None = None) -> Raster:
        """Decode the first frame. With `target_size`, the decoder may reduce the scale, but not below that size."""

    def count_frames(self) -> int:
        """Return the number of pages or animation frames."""
        return 1

    def use_frames_as_bands(self) -> None:  # noqa: B027
        """Reinterpret a stack of grey pages as the bands of one image, if the format allows it."""

    def release_pixels(self) -> None:  # noqa: B027
        """Free any decoded pixels that the decoder itself holds."""


def check_image_size(decoder: ImageDecoder) -> None:
    """Raise `UnreadableImageError` if the image is empty, or its decoded size is past a limit."""
    height, width = decoder.size
    if min(height, width) < 1 or height * width > MAX_PIXELS or max(height, width) > MAX_IMAGE_SIDE:
        raise UnreadableImageError(
            f"{width:,} x {height:,} pixels: empty, or past the limit of {MAX_PIXELS:,} pixels "
            f"and {MAX_IMAGE_SIDE:,} per side"
        )
    if height * width * decoder.band_count * decoder.dtype.itemsize > MAX_IMAGE_BYTES:
        raise UnreadableImageError(f"decodes past the limit of {MAX_IMAGE_BYTES >> 20:,} MB")


def orient_size(size: Size, orientation: object) -> Size:
    """Return `size` after the rotation that the EXIF `orientation` prescribes."""
    return (size[1], size[0]) if orientation in (5, 6, 7, 8) else size


def orient_image(image: Image.Image, orientation: int) -> Image.Image:
    """Apply an EXIF `orientation`. `ImageOps.exif_transpose` also rewrites the tags, and fails on a mistyped one."""
    return image.transpose(_EXIF_TRANSPOSES[orientation]) if orientation in _EXIF_TRANSPOSES else image


def orient_array(array: np.ndarray, orientation: int) -> np.ndarray:
    """Apply an EXIF `orientation` to an array of shape (height, width, bands), and return a view."""
    if orientation in (5, 6, 7, 8):
        array = array.swapaxes(0, 1)
    return array[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def format_mode(band_count: int, dtype: np.dtype) -> str:
    """Return the `mode` of an array: Pillow's name where it has one, otherwise the band count and type."""
    names = {(1, "uint8"): "L", (3, "uint8"): "RGB", (4, "uint8"): "RGBA", (1, "uint16"): "I;16", (1, "float32"): "F"}
    return names.get((band_count, dtype.name), f"{band_count}x{dtype.name}")
