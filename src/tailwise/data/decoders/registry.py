"""Selection of a decoder by file signature, and the limits that apply to every image."""

import io
import os
import pkgutil
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from PIL import Image

from tailwise.data.decoders import array
from tailwise.data.decoders.base import ImageDecoder, UnreadableImageError, check_image_size
from tailwise.data.decoders.pillow import PillowDecoder
from tailwise.utils.limits import MAX_IMAGE_BYTES, MAX_PIXELS

SIGNATURE_LENGTH = 132
_MAX_BUFFERED_BYTES = 2**18

_DECODERS = {
    rb".{128}DICM|\x08\x00[\x00-\x18]\x00(?:[A-Z]{2}.\x00|.\x00\x00\x00)": "dicom:DicomDecoder",
    rb"II[*+]\x00|MM\x00[*+]": "tiff:open_tiff",
    rb"\x89PNG.{20}\x10[\x02\x04\x06]": "png:Png16Decoder",
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\x00{4}|P[1-7]\s": "pillow:PillowDecoder",
    rb"\xff\x4f\xff\x51|....jP  |....ftyp(?:avi[fs]|he[iv][cx]|m[is]f1)": "pillow:PillowDecoder",
    array.SIGNATURE: "array:open_serialized_array",
}
"""Maps a signature to `module:callable` in this package. A module is imported when a file first needs it."""
_SIGNATURE_PATTERN = re.compile(b"|".join(b"(%b)" % signature for signature in _DECODERS), re.DOTALL)
_DECODER_NAMES = tuple(_DECODERS.values())


def find_decoder_name(prefix: bytes) -> str | None:
    """Return the decoder for a file that starts with `prefix`, or None if it has no known image signature."""
    match = _SIGNATURE_PATTERN.match(prefix)
    return _DECODER_NAMES[match.lastindex - 1] if match and match.lastindex else None


def open_file(source: str | os.PathLike[str] | memoryview) -> BinaryIO:
    """Open a path or a file's content. A small file is read in one call, which is faster than many short reads."""
    if isinstance(source, memoryview):
        return io.BytesIO(source)
    with io.FileIO(source) as file:
        byte_count = os.fstat(file.fileno()).st_size
        if byte_count > MAX_IMAGE_BYTES:
            raise UnreadableImageError(f"past the limit of {MAX_IMAGE_BYTES >> 20:,} MB")
        if byte_count <= _MAX_BUFFERED_BYTES:
            return io.BytesIO(file.readall())
    return io.BufferedReader(io.FileIO(source))


@contextmanager
def open_image(source: Any, *, pillow_only: bool = False) -> Iterator[tuple[ImageDecoder, BinaryIO | None]]:
    """Yield the decoder of `source`, and its file if it has one.

    Any exception in the block becomes an `UnreadableImageError`. An array of an unsupported type or shape raises
    a plain `InputError`. A source that is itself an `UnreadableImageError` is raised.
    `pillow_only` selects Pillow for every TIFF and PNG.
    """
    if isinstance(source, UnreadableImageError):
        raise source
    is_file = isinstance(source, str | os.PathLike | memoryview)
    if not is_file and not isinstance(source, Image.Image):
        source = array.convert_to_array(source)
    file = None
    try:
        if is_file:
            file = open_file(source)
            decoder = _create_decoder(file, pillow_only)
        else:
            decoder = PillowDecoder(source) if isinstance(source, Image.Image) else array.ArrayDecoder(source)
        check_image_size(decoder)
        yield decoder, file
    except UnreadableImageError:
        raise
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(f"past the limit of {MAX_PIXELS:,} pixels") from error
    except Exception as error:  # Decoders raise almost any exception type on a malformed file.
        message = getattr(error, "strerror", None) or f"damaged: {str(error) or type(error).__name__}"
        raise UnreadableImageError(message) from error
    finally:
        if file is not None:
            file.close()


def _create_decoder(file: BinaryIO, pillow_only: bool) -> ImageDecoder:
    name = find_decoder_name(file.read(SIGNATURE_LENGTH)) or "pillow:"
    file.seek(0)
    if name.startswith(("pillow:", "tiff:", "png:") if pillow_only else "pillow:"):
        return PillowDecoder(file)
    try:
        create_decoder = pkgutil.resolve_name(f"{__package__}.{name}")
    except ModuleNotFoundError as error:
        if error.name != "pydicom":
            raise
        raise UnreadableImageError('DICOM needs the dicom extra: pip install ".[dicom]"') from error
    return create_decoder(file)
