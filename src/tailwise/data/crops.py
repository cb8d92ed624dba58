"""The crop window around a bounding box."""

import math

from tailwise.data.decoders.base import Size, UnreadableImageError
from tailwise.data.samples import ImageRegion

DEFAULT_BOX_MARGIN = 0.05
"""Wider margins shrink the subject, and lower the validation estimate: see docs/data.md."""


def compute_crop_window(region: ImageRegion, image_size: Size, margin: float) -> tuple[int, int, int, int]:
    """Return (left, top, right, bottom) of the square around `region.box`, clipped to the image.

    `margin` is added on each side, as a fraction of the box's longer side.
    """
    box, (height, width) = region.box, image_size
    prefix = f"{region.location}: " if region.location else ""
    if not all(map(math.isfinite, box)):
        raise UnreadableImageError(f"{prefix}the box's coordinates are missing or are not numbers")
    if box.xmax <= box.xmin or box.ymax <= box.ymin:
        raise UnreadableImageError(f"{prefix}the box is empty")
    xmin, ymin, xmax, ymax = max(box.xmin, 0), max(box.ymin, 0), min(box.xmax, width), min(box.ymax, height)
    if xmax <= xmin or ymax <= ymin:
        raise UnreadableImageError(f"{prefix}the box lies outside its image of {width} x {height} pixels")
    radius = max(xmax - xmin, ymax - ymin, 2) * (0.5 + margin)
    x, y = (xmin + xmax) / 2, (ymin + ymax) / 2
    left, top, right, bottom = (round(edge) for edge in (x - radius, y - radius, x + radius, y + radius))
    return max(left, 0), max(top, 0), min(right, width), min(bottom, height)
