"""DICOM, rendered as a viewer does: modality LUT, then VOI LUT or window, then polarity (PS3.3 C.11)."""

import hashlib
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import imagecodecs
import numpy as np
import pydicom
from pydicom import uid
from pydicom.pixels import apply_color_lut, apply_modality_lut, apply_voi, get_decoder, pixel_array

from tailwise.data.decoders.base import ImageDecoder, Raster, Size, UnreadableImageError
from tailwise.data.intensity import scale_to_uint8
from tailwise.utils.limits import MAX_IMAGE_BYTES

_PLUGIN_NAME = "tailwise-imagecodecs"
_CODECS = {
    **dict.fromkeys((uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1), "jpeg8_decode"),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "jpegls_decode"),
    **dict.fromkeys((uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K), "jpeg2k_decode"),
}
"""The transfer syntaxes that pydicom cannot decode with Pillow, and their functions in imagecodecs."""
_META_GROUP_OFFSET = 144


class DicomDecoder(ImageDecoder):
    """Decodes the first frame to 8 bits. No attribute value appears in an error message."""

    def __init__(self, file: BinaryIO) -> None:
        _check_inflated_size(file)
        with _redact_errors("damaged DICOM header"):
            self._dataset = dataset = pydicom.dcmread(file, defer_size=2**24, force=True)
            if not any(name in dataset for name in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
                raise UnreadableImageError("a DICOM file without pixel data")
            if "TransferSyntaxUID" not in dataset.file_meta:
                dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian  # The standard's default.
            self.size = (int(dataset.Rows), int(dataset.Columns))
            self._photometric = str(dataset.PhotometricInterpretation)
            self._frame_count = int(dataset.get("NumberOfFrames") or 1)
            if patient_id := str(dataset.get("PatientID") or "").strip():
                self.patient_digest = hashlib.sha256(patient_id.encode()).digest()
        self.is_rgb = not self._photometric.startswith("MONOCHROME")
        self.band_count, self.mode = (3, "DICOM colour") if self.is_rgb else (1, "DICOM grey")

    def load_raster(self, target_size: Size | None = None) -> Raster:
        dataset = self._dataset
        with _redact_errors("DICOM pixel data that is damaged, or has an unsupported compression"):
            syntax = dataset.file_meta.TransferSyntaxUID
            uses_pillow = syntax == uid.JPEGExtended12Bit and dataset.BitsAllocated == 8
            plugin = _PLUGIN_NAME if syntax in _CODECS and not uses_pillow else ""
            values = pixel_array(dataset, index=0, decoding_plugin=plugin)
            if self._photometric == "PALETTE COLOR":
                values = apply_color_lut(values, dataset)[..., :3]
                return scale_to_uint8(values, 0, 255 if values.max() <= 255 else 65535)
            if self.is_rgb:
                return scale_to_uint8(values, 0, 2**dataset.BitsStored - 1)
            grey = _render_grey(values, dataset)
            is_inverted = self._photometric == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE"
            return (255 - grey if is_inverted else grey).reshape(*self.size, 1)

    def count_frames(self) -> int:
        return self._frame_count


def _render_grey(stored: np.ndarray, dataset: pydicom.Dataset) -> np.ndarray:
    """Map stored values to uint8. Without a VOI LUT or window, the image's own range spans black to white."""
    values = apply_modality_lut(stored, _get_frame_attributes(dataset, "PixelValueTransformationSequence"))
    voi = _get_frame_attributes(dataset, "FrameVOILUTSequence")
    if voi.get("VOILUTSequence"):
        bit_count = voi.VOILUTSequence[0].LUTDescriptor[2]
        return scale_to_uint8(apply_voi(np.rint(values).astype(np.int64), voi), 0, 2**bit_count - 1)
    center, width = (_get_first_number(voi.get(name)) for name in ("WindowCenter", "WindowWidth"))
    if center is not None and width is not None and width > 0:
        function = voi.get("VOILUTFunction")
        if function == "SIGMOID":
            return scale_to_uint8(np.tanh(2 * (values - center) / width), -1, 1)
        if function != "LINEAR_EXACT":
            center, width = center - 0.5, max(width - 1, 1e-3)
        return scale_to_uint8(values, center - width / 2, center + width / 2)
    if values.dtype == np.uint8 and dataset.BitsStored == 8:
        return values
    padding = dataset.get("PixelPaddingValue")
    content = values if padding is None or (stored == padding).all() else values[stored != padding]
    low, high = float(np.nanmin(content)), float(np.nanmax(content))
    return scale_to_uint8(values, low, high if high > low else low + 1)


def _get_frame_attributes(dataset: pydicom.Dataset, sequence_name: str) -> pydicom.Dataset:
    """Return the first frame's functional group in an enhanced multi-frame file, otherwise `dataset`."""
    for groups_name in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if (groups := dataset.get(groups_name)) and (items := groups[0].get(sequence_name)):
            return items[0]
    return dataset


def _get_first_number(value: Any) -> float | None:
    value = value[0] if isinstance(value, pydicom.multival.MultiValue) else value
    return None if value in (None, "") else float(value)


def _check_inflated_size(file: BinaryIO) -> None:
    """Refuse a deflated file that expands past the size limit. pydicom would inflate it without a bound."""
    prefix = file.read(2048)
    if uid.DeflatedExplicitVRLittleEndian.encode() in prefix:
        file.seek(_META_GROUP_OFFSET + int.from_bytes(prefix[_META_GROUP_OFFSET - 4 : _META_GROUP_OFFSET], "little"))
        inflater, byte_count = zlib.decompressobj(-zlib.MAX_WBITS), 0
        while block := file.read(2**14):
            byte_count += len(inflater.decompress(block))
            if byte_count > MAX_IMAGE_BYTES:
                raise UnreadableImageError(f"inflates past the limit of {MAX_IMAGE_BYTES >> 20:,} MB")
    file.seek(0)


@contextmanager
def _redact_errors(message: str) -> Iterator[None]:
    """Replace pydicom's exceptions, which quote attribute values, with `message`."""
    try:
        yield
    except UnreadableImageError:
        raise
    except Exception:
        raise UnreadableImageError(message) from None


def is_available(transfer_syntax: str) -> bool:
    """Return whether `decode_frame` supports `transfer_syntax`. Required by pydicom's plugin interface."""
    return transfer_syntax in _CODECS


def decode_frame(content: bytes, runner: Any) -> bytes:
    """Decompress one frame with imagecodecs, as a pydicom decoding plugin."""
    codec = _CODECS[runner.transfer_syntax]
    # Equal colour spaces disable libjpeg's conversion: pydicom converts by PhotometricInterpretation.
    is_color_jpeg = codec == "jpeg8_decode" and runner.samples_per_pixel == 3
    array = getattr(imagecodecs, codec)(
        content, **({"colorspace": "RGB", "outcolorspace": "RGB"} if is_color_jpeg else {})
    )
    runner.set_option("planar_configuration", 0)
    return array.astype(f"<{array.dtype.kind}{runner.bits_allocated // 8}").tobytes()


for _transfer_syntax in _CODECS:
    get_decoder(_transfer_syntax).add_plugin(_PLUGIN_NAME, (__name__, "decode_frame"))
