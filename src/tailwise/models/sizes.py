"""Choosing a model's input size. The images' aspect ratio is kept, and nothing is cropped."""

from tailwise.data.decoding import Size

_MAX_ASPECT_RATIO = 8


def fit_size_to_area(typical_size: Size, area: float, multiple: int, min_side: int) -> Size:
    """Return a (height, width) of about `area` pixels in the aspect ratio of `typical_size`.

    Each side is a multiple of `multiple`, and at least `min_side`.
    """
    stretch = min(max(typical_size[0] / typical_size[1], 1 / _MAX_ASPECT_RATIO), _MAX_ASPECT_RATIO) ** 0.5
    height, width = (
        max(min_side, round(area**0.5 * factor / multiple) * multiple) for factor in (stretch, 1 / stretch)
    )
    return height, width
