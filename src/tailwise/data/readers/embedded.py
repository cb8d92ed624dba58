"""Samples whose images are embedded in their source, and so are copied to a temporary file."""

from collections.abc import Iterable, Iterator
from typing import Any

from PIL import Image

from tailwise.data.boxes import create_box_sample
from tailwise.data.decoders.array import convert_to_array, serialize_raster
from tailwise.data.decoders.base import UnreadableImageError
from tailwise.data.decoders.registry import open_image
from tailwise.data.labels import merge_spellings
from tailwise.data.samples import ImageSet, Sample, spill_to_disk


def collect_samples(rows: Iterable[tuple[Sample, bytes]], image_set: ImageSet) -> ImageSet:
    """Add samples with their images' content to `image_set`. A sample with a path as its source keeps it.

    All contents go to one file, so the number of open files does not grow with the number of shards.
    """
    image_set.has_label_texts, samples = True, []

    def iter_contents() -> Iterator[bytes]:
        for sample, content in rows:
            samples.append(sample)
            yield content

    for content, sample in zip(spill_to_disk(iter_contents()), samples, strict=True):
        sample = sample._replace(source=sample.source or content)
        image_set.samples.append(create_box_sample(sample, sample.box, "") if sample.box else sample)
    merge_spellings(image_set, ignore_case=False)
    return image_set


def serialize_image(image: Any) -> bytes:
    """Encode a PIL image, array or tensor so that it decodes to the same pixels. A damaged one becomes empty."""
    if not isinstance(image, Image.Image):
        return serialize_raster(convert_to_array(image))
    try:
        with open_image(image) as (decoder, _):
            return serialize_raster(decoder.load_raster())
    except UnreadableImageError:
        return b""
