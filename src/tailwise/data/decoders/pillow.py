"""JPEG, PNG, WebP and the other formats that Pillow decodes, and Pillow images in memory."""

import importlib.util
import warnings
from typing import BinaryIO

import numpy as np
from PIL import Image, UnidentifiedImageError

from tailwise.data.decoders.base import ImageDecoder, Raster, Size, UnreadableImageError, orient_image, orient_size

# An allowlist, because some Pillow formats, such as EPS, run another program on the file.
_FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF"]
if importlib.util.find_spec("pillow_heif"):
    importlib.import_module("pillow_heif").register_heif_opener()
    _FORMATS.append("HEIF")
# Pillow warns below MAX_PIXELS, which `open_image` enforces.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# glibc keeps freed blocks of up to 32 MB in per-thread arenas, so Pillow's 16 MB blocks would accumulate per core.
Image.core.set_block_size(max(2**28, Image.core.get_block_size()))
_ORIENTATION_TAG = 0x0112


class PillowDecoder(ImageDecoder):
    """Decodes with Pillow. A Pillow image that the caller passes in is not modified."""

    def __init__(self, source: BinaryIO | Image.Image) -> None:
        self._is_file = not isinstance(source, Image.Image)
        self._image = image = source if isinstance(source, Image.Image) else _open_file(source)
        self.size = orient_size((image.height, image.width), self._read_orientation())
        self.mode = image.mode
        if image.mode[0] in "IF":
            self.dtype, self.band_count = np.dtype(np.float32 if image.mode == "F" else np.int32), 1
        else:
            self.has_alpha = image.has_transparency_data
            self.band_count = 4 if self.has_alpha else 1 if image.mode in ("1", "L") else 3
            self.is_rgb = self.band_count > 1

    def load_raster(self, target_size: Size | None = None) -> Raster:
        image, stored_size = self._image, self._image.size
        if target_size and self._is_file and image.format in ("JPEG", "MPO") and min(self.size) >= 3 * min(target_size):
            # DCT scaling is much faster. 1.5 times the target size keeps the result close to a full decode.
            height, width = orient_size(target_size, self._read_orientation())
            image.draft(None, (3 * width // 2, 3 * height // 2))
            self.is_approximate = image.size != stored_size
        image.load()
        image = orient_image(image, self._read_orientation())
        if self.dtype != np.uint8:
            return np.asarray(image)[..., None]
        if self.has_alpha:
            return np.asarray(image.convert("RGBA"))
        mode = "RGB" if self.is_rgb else "L"
        return image if image.mode == mode else image.convert(mode)

    def count_frames(self) -> int:
        # The further frames of an MPO photograph are previews or gain maps.
        return 1 if self._image.format == "MPO" else getattr(self._image, "n_frames", 1)

    def release_pixels(self) -> None:
        if self._is_file:
            del self._image

    def _read_orientation(self) -> int:
        image = self._image
        # Pillow orients a TIFF itself. Without this test, `getexif` would decode a whole PNG to search its end.
        if image.format == "TIFF" or (image.format in ("PNG", "JPEG") and not image.info.keys() & {"exif", "xmp"}):
            return 1
        return image.getexif().get(_ORIENTATION_TAG, 1)


def _open_file(file: BinaryIO) -> Image.Image:
    try:
        return Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError as error:
        file.seek(4)
        if "HEIF" not in _FORMATS and file.read(6) in (b"ftyphe", b"ftypmi"):
            raise UnreadableImageError('HEIC needs the heif extra: pip install ".[heif]"') from error
        raise UnreadableImageError("empty, or not an image in a supported format") from error
