"""TIFF of any sample type and band count, including ImageJ, OME and GeoTIFF files."""

import math
from typing import BinaryIO

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from tailwise.data.decoders.base import (
    ImageDecoder,
    Raster,
    Size,
    check_image_size,
    format_mode,
    orient_array,
    orient_size,
)
from tailwise.data.decoders.pillow import PillowDecoder

_MAX_TRAILING_BAND_COUNT = 16


def open_tiff(file: BinaryIO) -> ImageDecoder:
    """Return a `TiffDecoder`, or a `PillowDecoder` for colour spaces that need conversion (palette, CMYK, YCbCr)."""
    tiff = tifffile.TiffFile(file, name="image.tif", _multifile=False)  # OME metadata must not open other files.
    page = tiff.pages.first
    is_direct = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB) or page.bitspersample > 8
    if is_direct and page.bitspersample >= 8 and page.compression != COMPRESSION.OJPEG:
        return TiffDecoder(tiff)
    file.seek(0)
    return PillowDecoder(file)


class TiffDecoder(ImageDecoder):
    """Decodes the first series. Channels and samples are bands; depth, time and plain pages are frames."""

    def __init__(self, tiff: tifffile.TiffFile) -> None:
        self._tiff, self._page = tiff, tiff.pages.first
        # Parsing the series metadata takes longer than decoding a small image.
        self._series = tiff.series[0] if tiff.pages.is_multipage or tiff.is_imagej else None
        layout = self._series or self._page
        self._shape, self._axes = layout.shape, _label_band_axes(layout.axes, layout.shape)
        self._orientation = int(self._page.tags.valueof("Orientation", 1))
        lengths = dict(zip(self._axes, self._shape, strict=True))
        self.size = orient_size((lengths.get("Y", 1), lengths.get("X", 1)), self._orientation)
        self.band_count = lengths.get("C", 1) * lengths.get("S", 1)
        self.dtype = np.dtype(layout.dtype)
        self.is_rgb = self._page.photometric == PHOTOMETRIC.RGB and "C" not in lengths
        extra_samples = self._page.extrasamples
        self.has_alpha = bool(extra_samples) and extra_samples[0] != EXTRASAMPLE.UNSPECIFIED
        self.mode = format_mode(self.band_count, self.dtype)
        self._frame_count = math.prod(length for axis, length in lengths.items() if axis not in "YXCS")

    def load_raster(self, target_size: Size | None = None) -> Raster:
        axes = [axis for axis in self._axes if axis in "YXCS"]
        first_frame = tuple(slice(None) if axis in axes else 0 for axis in self._axes)
        if self._frame_count > 1 and self._series is not None and not self._series.is_truncated:
            page_grid = self._shape[: -self._series.keyframe.ndim]
            page_indices = np.arange(math.prod(page_grid)).reshape(page_grid)[first_frame[: len(page_grid)]]
            array = self._tiff.asarray(key=page_indices.ravel().tolist(), series=0, maxworkers=1)
            array = array.reshape([self._shape[self._axes.index(axis)] for axis in axes])
        else:
            array = (self._series or self._page).asarray(maxworkers=1)[first_frame]
        array = array.transpose([axes.index(axis) for axis in "YXCS" if axis in axes])
        array = array.reshape(*orient_size(self.size, self._orientation), self.band_count)
        if self._page.photometric == PHOTOMETRIC.MINISWHITE and array.dtype.kind == "u":
            array = 2**self._page.bitspersample - 1 - array
        return orient_array(array, self._orientation)

    def use_frames_as_bands(self) -> None:
        if self._axes[1:] == "YX" and self.band_count == 1:
            self._axes, self.band_count, self._frame_count = "CYX", self._frame_count, 1
            check_image_size(self)

    def count_frames(self) -> int:
        return self._frame_count + (0 if self._series is None else len(self._tiff.series) - 1)


def _label_band_axes(axes: str, shape: tuple[int, ...]) -> str:
    """Relabel the unnamed axis (Q) of a 3-D array that was saved without axis metadata as channels (C)."""
    if axes != "QYX":
        return axes
    return "YXC" if shape[2] <= _MAX_TRAILING_BAND_COUNT and shape[2] < min(shape[:2]) else "CYX"
