"""PNG with 16-bit colour, of which Pillow keeps only the high byte."""

from typing import BinaryIO

import imagecodecs
import numpy as np

from tailwise.data.decoders.base import Raster, Size, format_mode, orient_array
from tailwise.data.decoders.pillow import PillowDecoder

_BAND_COUNTS = {2: 3, 4: 2, 6: 4}
"""By PNG colour type."""
_COLOR_TYPE_OFFSET = 25


class Png16Decoder(PillowDecoder):
    """Parses the header with Pillow, and decodes the pixels with libpng."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self._file = file
        file.seek(_COLOR_TYPE_OFFSET)
        self.band_count = _BAND_COUNTS[file.read(1)[0]]
        self.dtype, self.is_rgb, self.has_alpha = np.dtype(np.uint16), self.band_count > 2, self.band_count != 3
        self.mode = format_mode(self.band_count, self.dtype)

    def load_raster(self, target_size: Size | None = None) -> Raster:
        self._file.seek(0)
        return orient_array(imagecodecs.png_decode(self._file.read()), self._read_orientation())
