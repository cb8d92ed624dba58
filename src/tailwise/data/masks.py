"""Detection of segmentation masks that are stored among the images of a class."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tailwise.data.decoders.base import UnreadableImageError
from tailwise.data.decoders.registry import open_image
from tailwise.data.decoding import reserve_pixels
from tailwise.data.file_system import has_image_suffix
from tailwise.utils.parallel import map_in_threads

_MASK_WORDS = "masks?|seg|segmentations?|gt|ground_?truth|labels?|annotations?"
_MASK_MARKER = re.compile(rf"[-_. ]({_MASK_WORDS})([-_ ]?\d+)?$|(?<![^/])({_MASK_WORDS})[-_/]")
_PHOTO_SUFFIXES = (".jpg", ".jpeg", ".heic", ".dcm")
_MAX_MASK_VALUES = 8
_MIN_MASK_COVERAGE = 0.9


def find_masks(directory: str, paths: Sequence[str]) -> set[str]:
    """Return those of `paths`, all below `directory`, that are the mask of another image among them.

    A mask shares the stem of its image (`a.png`, `a_mask.png` or `masks/a.png` for `a.jpg`), and has few values.
    """
    by_stem, marked = defaultdict(list), set()
    for path in paths:
        stem = path[len(directory) + 1 :].lower().replace(os.sep, "/")
        stem = stem.rpartition(".")[0] if has_image_suffix(stem) else stem
        unmarked_stem, marker_count = _MASK_MARKER.subn("", stem)
        by_stem[unmarked_stem.replace("images/", "")].append(path)
        if marker_count:
            marked.add(path)

    def select_masks(siblings: list[str]) -> list[str]:
        if marked.intersection(siblings) and not marked.issuperset(siblings):
            return [path for path in siblings if path in marked and _has_few_values(path)]
        masks = [path for path in siblings if not path.lower().endswith(_PHOTO_SUFFIXES) and _has_few_values(path)]
        return masks if len(masks) < len(siblings) else []

    shared_stems = [siblings for siblings in by_stem.values() if len(siblings) > 1]
    return {path for masks in map_in_threads(select_masks, shared_stems) for path in masks}


def _has_few_values(path: str) -> bool:
    try:
        with open_image(path) as (decoder, _), reserve_pixels(decoder):
            array = np.atleast_3d(np.asarray(decoder.load_raster((64, 64))))
            values = array[:: len(array) // 128 + 1, :: array.shape[1] // 128 + 1].sum(2)
    except UnreadableImageError:
        return False
    counts = np.sort(np.unique_counts(values).counts)
    return bool(counts[-_MAX_MASK_VALUES:].sum() >= _MIN_MASK_COVERAGE * values.size)
