"""NumPy arrays and PyTorch tensors in memory, and their serialized form."""

from typing import Any, BinaryIO

import numpy as np

from tailwise.data.decoders.base import ImageDecoder, Raster, Size, format_mode
from tailwise.utils.errors import InputError

SIGNATURE = b"TAILWISE-ARRAY"


class ArrayDecoder(ImageDecoder):
    """Wraps an array of shape (height, width, bands). Four bands are RGBA."""

    def __init__(self, array: np.ndarray) -> None:
        self._array, self.dtype = array, array.dtype
        self.size, self.band_count = (array.shape[0], array.shape[1]), array.shape[2]
        self.is_rgb, self.has_alpha = self.band_count in (3, 4), self.band_count == 4
        self.mode = format_mode(self.band_count, self.dtype)

    def load_raster(self, target_size: Size | None = None) -> Raster:
        return self._array


def convert_to_array(image: Any) -> np.ndarray:
    """Validate a user's array or tensor, and return it with shape (height, width, bands)."""
    is_tensor = hasattr(image, "detach")
    if is_tensor:
        image = image.detach().cpu()
        if image.is_floating_point() and image.min() >= 0 and image.max() <= 1:
            image = (image * 255).round().byte()
    array = np.asarray(image)
    if not array.size or array.dtype not in (np.uint8, np.uint16) or array.ndim not in (2, 3):
        raise InputError(
            "An image must be a path, a PIL image, or a uint8 or uint16 array of shape (height, width) or "
            f"(height, width, bands), without normalisation. Got {array.dtype} of shape {array.shape}."
        )
    if array.ndim == 2:
        return array[..., None]
    is_channel_first = len(array) in (1, 3, 4) and (array.shape[2] not in (1, 3, 4) or (is_tensor and len(array) < 4))
    return array.transpose(1, 2, 0) if is_channel_first else array


def serialize_raster(raster: Raster) -> bytes:
    """Encode `raster` losslessly, for `open_serialized_array`."""
    array = np.atleast_3d(np.asarray(raster))
    header = np.array([*array.shape, ord(array.dtype.char)], np.int64)
    return SIGNATURE + header.tobytes() + array.astype(array.dtype.char, copy=False).tobytes()


def open_serialized_array(file: BinaryIO) -> ImageDecoder:
    """Return a decoder for the output of `serialize_raster`."""
    file.seek(len(SIGNATURE))
    *shape, type_code = np.frombuffer(file.read(32), np.int64).tolist()
    return ArrayDecoder(np.frombuffer(file.read(), chr(type_code)).reshape(shape))
