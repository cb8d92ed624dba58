"""From any image source to uint8 RGB pixels of the model's size. Training and prediction share this code."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
from annotated_types import Interval, Len
from PIL import Image

from tailwise.data.bands import convert_to_image, is_transparency_mask, resolve_bands
from tailwise.data.crops import DEFAULT_BOX_MARGIN, compute_crop_window
from tailwise.data.decoders.base import ImageDecoder, Size, UnreadableImageError
from tailwise.data.decoders.registry import open_image
from tailwise.data.samples import ImageRegion, get_image_source
from tailwise.utils.limits import MAX_IMAGE_SIZE, MAX_PIXELS

__all__ = ["DecodedImage", "Preprocessing", "Size", "batch_sources", "decode_images"]

DECODER_VERSION = 2
MAX_PIXELS_IN_FLIGHT = MAX_PIXELS
MAX_BOXES_PER_BATCH = 1024
_MIN_RESERVED_VALUES = 2**18

_Side = Annotated[int, Interval(ge=1, le=8 * MAX_IMAGE_SIZE)]


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """Everything that determines the pixels a model receives. Stored in model.json and in the export's metadata."""

    size: tuple[_Side, _Side]
    """The height and width that each image or crop is resized to."""
    ranges: dict[str, tuple[float, float]]
    """The values that map to black and white: under "I" for integers other than uint8, under "F" for floats."""
    bands: Annotated[tuple[Annotated[int, Interval(ge=1)], ...], Len(1, 3)] | None = None
    """The 1-based bands used as red, green and blue. None selects each image's grey or colour bands."""
    box_margin: Annotated[float, Interval(ge=0, le=10)] | None = None
    """The margin around a box, as a fraction of its longer side. None if the model was trained on whole images."""
    decoder_version: Annotated[int, Interval(ge=1, le=DECODER_VERSION)] = 1
    """Version 1 decodes every PNG and TIFF with Pillow, and takes every alpha band as transparency."""


class DecodedImage(NamedTuple):
    """The result of decoding one source: uint8 pixels of shape (height, width, 3), or an error message."""

    pixels: np.ndarray | None
    error: str = ""
    is_approximate: bool = False
    """Whether JPEG draft scaling was used."""
    has_unused_bands: bool = False
    """Whether the image has a band that is neither selected nor a transparency mask."""


def decode_images(sources: Sequence[Any], preprocessing: Preprocessing, *, exact: bool = False) -> list[DecodedImage]:
    """Decode, orient and resize each source: a path, file content, PIL image, array or `ImageRegion`.

    An image with several regions is decoded once. `exact` disables JPEG draft scaling, so that the pixels equal
    Pillow's full decode and bicubic resize.
    """
    results: dict[int, DecodedImage] = {}
    for indices in group_by_image(sources):
        try:
            images = _decode_one_image([sources[index] for index in indices], preprocessing, exact)
        except UnreadableImageError as error:
            images = [DecodedImage(None, str(error))] * len(indices)
        results.update(zip(indices, images, strict=True))
    return [results[index] for index in range(len(sources))]


def batch_sources[T](
    items: Iterable[T], batch_size: int, key: Callable[[T], Any] = lambda item: item
) -> Iterator[list[T]]:
    """Yield lists of `batch_size` items, extended to keep consecutive boxes of one image together.

    `key` returns an item's source.
    """
    batch: list[T] = []
    for item in items:
        if len(batch) >= batch_size:
            source = key(item)
            continues_image = isinstance(source, ImageRegion) and _get_image_key(source) == _get_image_key(
                key(batch[-1])
            )
            if not continues_image or len(batch) >= MAX_BOXES_PER_BATCH:
                yield batch
                batch = []
        batch.append(item)
    if batch:
        yield batch


def group_by_image(sources: Sequence[Any]) -> list[list[int]]:
    """Return the indices of `sources`, with the regions of one image in one list and each whole image alone."""
    groups: defaultdict[Hashable, list[int]] = defaultdict(list)
    for index, source in enumerate(sources):
        groups[_get_image_key(source) if isinstance(source, ImageRegion) else (index,)].append(index)
    return list(groups.values())


_pixels_in_flight = 0
_pixels_released = threading.Condition()


@contextmanager
def reserve_pixels(decoder: ImageDecoder) -> Iterator[None]:
    """Block until the image fits in `MAX_PIXELS_IN_FLIGHT`, which bounds memory for any number of threads."""
    global _pixels_in_flight
    if decoder.size[0] * decoder.size[1] * decoder.band_count < _MIN_RESERVED_VALUES:
        yield
        return
    # The unit is Pillow's 4-byte pixel. A larger image than the whole budget runs alone.
    weight = max(1, decoder.band_count * decoder.dtype.itemsize / 4)
    pixel_count = min(int(decoder.size[0] * decoder.size[1] * weight), MAX_PIXELS_IN_FLIGHT)
    with _pixels_released:
        _pixels_released.wait_for(lambda: _pixels_in_flight + pixel_count <= MAX_PIXELS_IN_FLIGHT)
        _pixels_in_flight += pixel_count
    try:
        yield
    finally:
        decoder.release_pixels()
        with _pixels_released:
            _pixels_in_flight -= pixel_count
            _pixels_released.notify_all()


def _get_image_key(source: Any) -> Hashable:
    image = get_image_source(source)
    return image if isinstance(image, str) else id(image)


def _decode_one_image(sources: list[Any], preprocessing: Preprocessing, exact: bool) -> list[DecodedImage]:
    """Decode one whole image, or all the regions of one image."""
    pillow_only = preprocessing.decoder_version == 1 and not preprocessing.bands
    with open_image(get_image_source(sources[0]), pillow_only=pillow_only) as (decoder, _):
        bands = resolve_bands(decoder, preprocessing.bands)
        with reserve_pixels(decoder):
            return _resize_sources(decoder, sources, bands, preprocessing, exact or isinstance(sources[0], ImageRegion))


def _resize_sources(
    decoder: ImageDecoder, sources: list[Any], bands: tuple[int, ...], preprocessing: Preprocessing, exact: bool
) -> list[DecodedImage]:
    raster = decoder.load_raster(None if exact else preprocessing.size)
    alpha, unused_band_count = None, decoder.band_count - len(set(bands))
    if decoder.has_alpha and not preprocessing.bands and unused_band_count:
        array = np.asarray(raster)
        band = array[..., len(bands)]
        if preprocessing.decoder_version == 1 or is_transparency_mask(band, array[..., : len(bands)]):
            alpha = band
        unused_band_count -= alpha is not None or bool(band.min() == band.max() >= 255)
    image = convert_to_image(raster, bands, preprocessing.ranges, alpha)
    margin = DEFAULT_BOX_MARGIN if preprocessing.box_margin is None else preprocessing.box_margin
    results, pillow_size = [], preprocessing.size[::-1]
    for source in sources:
        try:
            is_region = isinstance(source, ImageRegion)
            crop = image.crop(compute_crop_window(source, image.size[::-1], margin)) if is_region else image
        except UnreadableImageError as error:
            results.append(DecodedImage(None, str(error)))
            continue
        resized = crop if crop.size == pillow_size else crop.resize(pillow_size, Image.Resampling.BICUBIC)
        pixels = np.asarray(resized if resized.mode == "RGB" else resized.convert("RGB"))
        results.append(DecodedImage(pixels, "", decoder.is_approximate, unused_band_count > 0))
    return results
