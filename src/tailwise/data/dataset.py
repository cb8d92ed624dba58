"""Decoding a whole data set once, on all cores, into a memory-mapped uint8 array in the cache."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import PIL

from tailwise.data import cache
from tailwise.data.bands import resolve_bands, select_bands
from tailwise.data.crops import DEFAULT_BOX_MARGIN, compute_crop_window
from tailwise.data.decoders.base import Size, UnreadableImageError
from tailwise.data.decoders.registry import open_image
from tailwise.data.decoding import (
    DECODER_VERSION,
    DecodedImage,
    Preprocessing,
    batch_sources,
    decode_images,
    group_by_image,
    reserve_pixels,
)
from tailwise.data.intensity import IntensityRange, compute_shared_range, get_range_key, measure_value_range
from tailwise.data.samples import ImageRegion, ImageSet, Sample, get_image_source
from tailwise.utils.errors import InputError, format_truncated_list
from tailwise.utils.parallel import map_in_threads
from tailwise.utils.terminal import track_progress

UNREADABLE = "unreadable files, left out"
INVALID_BOXES = "boxes that are empty or outside their image, left out"
EXTRA_FRAMES = "files with several pages or frames, of which the first is used"
CLIPPED = "images far outside the intensity range of the others, clipped to it"

_MAX_SINGLE_THREAD_PIXELS = 100 * 100
_BATCH_SIZE = 4
_ERROR_BYTES = 127


class ImageHeader(NamedTuple):
    """The properties of a sample that are known before it is resized."""

    digest: bytes = b""
    """A 16-byte hash of the file's content, and of the crop window for a box."""
    size: Size = (0, 0)
    """Of the upright image, or of the crop for a box."""
    mode: str = ""
    frame_count: int = 1
    bands: tuple[int, ...] = ()
    range_key: str = ""
    value_range: IntensityRange = (0, 0)
    """Measured only if `range_key` is set."""
    patient_digest: bytes = b""
    error: str = ""


@dataclass
class DecodedDataset:
    """The readable samples of an `ImageSet`. `headers` and `pixel_indices` have one entry per sample."""

    samples: list[Sample]
    headers: list[ImageHeader]
    pixels: np.ndarray
    """uint8 of shape (rows, height, width, 3). The row of an unreadable sample is black."""
    pixel_indices: np.ndarray
    """The row of each sample in `pixels`."""
    pixels_key: str
    """Identifies `pixels` in the keys of cached values that are derived from them."""
    preprocessing: Preprocessing
    typical_size: Size
    """The median height and width, before resizing."""
    findings: dict[str, list[str]]
    """The reader's findings, and those on unreadable files, boxes, frames and bands."""


def decode_dataset(image_set: ImageSet, choose_size: Callable[[Size], Size]) -> DecodedDataset:
    """Decode every sample, at the size that `choose_size` returns for the median image size."""
    samples = image_set.samples
    headers = _read_all_headers(samples, image_set.bands)
    # The test split must not influence the preprocessing.
    readable = [(sample, header) for sample, header in zip(samples, headers, strict=True) if not header.error]
    if not readable:
        raise InputError(f"None of the images can be read. The first, {samples[0].name}: {headers[0].error}.")
    fit_headers = [header for sample, header in readable if sample.split != "test"] or [pair[1] for pair in readable]
    typical_size = _compute_median_size(fit_headers)
    preprocessing = Preprocessing(
        size=choose_size(typical_size),
        ranges={
            key: compute_shared_range([header.value_range for header in fit_headers if header.range_key == key])
            for key in sorted({header.range_key for header in fit_headers} - {""})
        },
        bands=image_set.bands,
        box_margin=DEFAULT_BOX_MARGIN if any(sample.box for sample in samples) else None,
        decoder_version=DECODER_VERSION,
    )
    records, key = load_records(samples, headers, preprocessing)
    errors = [
        header.error or error.decode(errors="replace") for header, error in zip(headers, records["error"], strict=True)
    ]
    findings = defaultdict(list, {kind: list(names) for kind, names in image_set.findings.items() if names})
    for sample, header, error, has_unused in zip(samples, headers, errors, records["has_unused_bands"], strict=True):
        if error:
            findings[INVALID_BOXES if header.error and header.mode else UNREADABLE].append(f"{sample.name} ({error})")
        else:
            for kind in _iter_finding_kinds(header, has_unused, preprocessing):
                findings[kind].append(sample.name)
    indices = np.flatnonzero([not error for error in errors])
    if not len(indices):
        raise InputError(f"None of the images can be read: {format_truncated_list(findings[UNREADABLE])}.")
    headers = [headers[index] for index in indices]
    samples = _assign_patient_groups([samples[index] for index in indices], headers)
    return DecodedDataset(
        samples, headers, records["pixels"], indices, key, preprocessing, typical_size, dict(findings)
    )


def read_headers(sources: Sequence[Any], bands: tuple[int, ...] | None = None) -> list[ImageHeader]:
    """Return the header of each path, file content or region. An image with several regions is read once."""
    headers: dict[int, ImageHeader] = {}
    for indices in group_by_image(sources):
        header = _read_image_header(get_image_source(sources[indices[0]]), bands)
        for index in indices:
            is_region = isinstance(sources[index], ImageRegion) and not header.error
            headers[index] = _derive_region_header(header, sources[index]) if is_region else header
    return [headers[index] for index in range(len(sources))]


def _read_image_header(source: Any, bands: tuple[int, ...] | None) -> ImageHeader:
    try:
        with open_image(source) as (decoder, file):
            assert file is not None
            bands = resolve_bands(decoder, bands)
            frame_count, value_range = decoder.count_frames(), (0.0, 0.0)
            if range_key := get_range_key(decoder.dtype):
                with reserve_pixels(decoder):
                    value_range = measure_value_range(select_bands(decoder.load_raster(), bands))
            file.seek(0)
            digest = hashlib.file_digest(file, "sha256").digest()[:16]  # type: ignore[call-overload]
            return ImageHeader(
                digest, decoder.size, decoder.mode, frame_count, bands, range_key, value_range, decoder.patient_digest
            )
    except UnreadableImageError as error:
        return ImageHeader(error=str(error))


def _derive_region_header(header: ImageHeader, region: ImageRegion) -> ImageHeader:
    try:
        left, top, right, bottom = window = compute_crop_window(region, header.size, DEFAULT_BOX_MARGIN)
    except UnreadableImageError as error:
        return ImageHeader(mode=header.mode, error=str(error))
    digest = hashlib.sha256(header.digest + repr(window).encode()).digest()[:16]
    return header._replace(digest=digest, size=(bottom - top, right - left))


def _read_all_headers(samples: Sequence[Sample], bands: tuple[int, ...] | None) -> list[ImageHeader]:
    sources = [sample.source for sample in samples]
    probe_headers = read_headers([get_image_source(source) for source in sources[:: len(sources) // 9 + 1]], bands)
    headers: list[ImageHeader] = []
    with track_progress("Checking files", len(samples)) as advance:
        for batch in _select_mapper(probe_headers)(
            partial(read_headers, bands=bands), batch_sources(sources, _BATCH_SIZE)
        ):
            headers += batch
            advance(len(batch))
    return headers


def load_records(
    samples: Sequence[Sample], headers: Sequence[ImageHeader], preprocessing: Preprocessing
) -> tuple[np.ndarray, str]:
    """Return one record (pixels, has_unused_bands, error) per sample, decoded or from the cache, and their key."""
    shape = (*preprocessing.size, 3)
    dtype = np.dtype([("pixels", np.uint8, shape), ("has_unused_bands", bool), ("error", f"S{_ERROR_BYTES}")])

    def encode_records(batch: list[tuple[Sample, ImageHeader]]) -> list[bytes]:
        images = iter(decode_images([sample.source for sample, header in batch if not header.error], preprocessing))
        return [encode_record(DecodedImage(None) if header.error else next(images)) for _, header in batch]

    def encode_record(image: DecodedImage) -> bytes:
        pixels = np.zeros(shape, np.uint8) if image.pixels is None else image.pixels
        error = image.error.encode(errors="backslashreplace")[:_ERROR_BYTES].ljust(_ERROR_BYTES, b"\0")
        return pixels.tobytes() + bytes([image.has_unused_bands]) + error

    def write_records(write: Callable[[bytes], object]) -> None:
        batches = batch_sources(zip(samples, headers, strict=True), _BATCH_SIZE, lambda pair: pair[0].source)
        mapper = map_in_threads if preprocessing.box_margin is not None else _select_mapper(headers)
        with track_progress("Decoding images", len(samples)) as advance:
            for records in mapper(encode_records, batches):
                write(b"".join(records))
                advance(len(records))

    digests = b"".join(header.digest or bytes(16) for header in headers)
    name = cache.compute_key("pixels", PIL.__version__, preprocessing, digests)
    # Another process may evict the entry between the write and the read.
    for _ in range(3):
        if (records := cache.load_array(name)) is not None:
            cache.evict_entries()
            return records, name
        cache.save_rows(name, dtype, (len(samples),), write_records)
    raise InputError(f"The cache in {cache.get_directory()} does not keep what is written. Set TAILWISE_CACHE_DIR.")


def _compute_median_size(headers: Sequence[ImageHeader]) -> Size:
    height, width = np.median([header.size for header in headers if not header.error] or [(1, 1)], axis=0)
    return round(height), round(width)


def _select_mapper(headers: Sequence[ImageHeader]) -> Callable[..., Iterator[Any]]:
    """Return `map` for tiny images, whose time is spent under the interpreter lock, otherwise `map_in_threads`."""
    height, width = _compute_median_size(headers)
    return map if height * width <= _MAX_SINGLE_THREAD_PIXELS else map_in_threads


def _iter_finding_kinds(header: ImageHeader, has_unused_bands: bool, preprocessing: Preprocessing) -> Iterator[str]:
    if header.frame_count > 1:
        yield EXTRA_FRAMES
    if has_unused_bands:
        bands = ",".join(map(str, header.bands))
        yield f"images with further bands, of which the bands {bands} are used (see --bands)"
    if header.range_key in preprocessing.ranges:
        low, high = preprocessing.ranges[header.range_key]
        if header.value_range[0] < 2 * low - high or header.value_range[1] > 2 * high - low:
            yield CLIPPED


def _assign_patient_groups(samples: list[Sample], headers: list[ImageHeader]) -> list[Sample]:
    """Group by patient where no group column applies.

    A group is named after its first file, because the hash of a short patient ID could be reversed by enumeration.
    """
    names: dict[bytes, str] = {}
    return [
        sample._replace(group=names.setdefault(header.patient_digest, f"the patient of {sample.image_name}"))
        if header.patient_digest and sample.group in ("", sample.image_name)
        else sample
        for sample, header in zip(samples, headers, strict=True)
    ]
