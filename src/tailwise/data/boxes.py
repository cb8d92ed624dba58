"""Samples that are boxes of an image."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from tailwise.data.decoders.base import Size, UnreadableImageError
from tailwise.data.decoders.registry import open_image
from tailwise.data.samples import Box, ImageRegion, Sample, format_box_name
from tailwise.utils.errors import InputError


def create_box_sample(sample: Sample, box: Box, location: str) -> Sample:
    """Return the sample for one box of the whole-image `sample`. `location` is the box's row or annotation."""
    return sample._replace(
        source=ImageRegion(sample.source, box, location), name=format_box_name(sample.name, box), box=box
    )


def scale_relative_boxes(boxes: Sequence[Box], paths: Sequence[str | None]) -> list[Box]:
    """Convert boxes from fractions of the size of their image to pixels."""
    sizes = {path: _read_image_size(path) for path in set(paths)}
    return [scale_box(box, sizes[path]) for box, path in zip(boxes, paths, strict=True)]


def scale_box(box: Box, image_size: Size) -> Box:
    """Convert a box from fractions of `image_size` to pixels, rounded to 1/100."""
    return Box(*(round(value * length, 2) for value, length in zip(box, image_size[::-1] * 2, strict=True)))


def group_boxes_by_image(samples: list[Sample]) -> list[Sample]:
    """Make the boxes of each image consecutive, and give them one group: the one they name, or else the image."""
    by_image: defaultdict[Hashable, list[Sample]] = defaultdict(list)
    for index, sample in enumerate(samples):
        by_image[sample.image_name if sample.box else index].append(sample)
    grouped = []
    for image_name, boxes in by_image.items():
        groups = sorted({sample.group for sample in boxes} - {""})
        if len(groups) > 1:
            raise InputError(
                f"The boxes of {image_name} have different values for --group: {groups[0]!r} and {groups[1]!r}. "
                "All boxes of one image must share a group."
            )
        grouped += [sample._replace(group=str([*groups, image_name][0])) if sample.box else sample for sample in boxes]
    return grouped


def _read_image_size(path: str | None) -> Size:
    """An unreadable image gets the size (1, 1). Decoding reports it later."""
    try:
        with open_image(path or "") as (decoder, _):
            return decoder.size
    except UnreadableImageError:
        return 1, 1
