"""Verification of links between boxes. A crop shows too little to identify its source, so the whole images decide."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tailwise.data.decoding import Preprocessing, decode_images
from tailwise.data.near_duplicates.alignment import compute_aligned_distances, create_symmetries
from tailwise.data.near_duplicates.thumbnails import THUMBNAIL_SIDE, compute_thumbnails
from tailwise.data.samples import Sample, get_image_source
from tailwise.utils.parallel import map_in_threads

_MAX_IMAGE_DISTANCE = 0.6
_LINKS_PER_BLOCK = 128


def verify_box_links(links: np.ndarray, samples: Sequence[Sample], preprocessing: Preprocessing) -> np.ndarray:
    """Return `links` without those between boxes whose whole images differ. Only the linked images are decoded."""
    is_checked = np.array([bool(samples[first].box and samples[second].box) for first, second in links.tolist()], bool)
    if not is_checked.any():
        return links
    linked_samples = [samples[index] for index in links[is_checked].ravel().tolist()]
    _, first_positions, image_indices = np.unique(
        [sample.image_name for sample in linked_samples], return_index=True, return_inverse=True
    )
    whole_image = replace(preprocessing, size=(THUMBNAIL_SIDE, THUMBNAIL_SIDE), box_margin=None)

    def decode_thumbnail(position: int) -> np.ndarray:
        (image,) = decode_images([get_image_source(linked_samples[position].source)], whole_image)
        pixels = np.zeros((*whole_image.size, 3), np.uint8) if image.pixels is None else image.pixels
        return compute_thumbnails(pixels[None], np.arange(1))[0]

    thumbnails, symmetries = np.stack(list(map_in_threads(decode_thumbnail, first_positions))), create_symmetries()
    pairs, distances = image_indices.reshape(-1, 2), []
    for first, second in (block.T for block in np.array_split(pairs, -(-len(pairs) // _LINKS_PER_BLOCK))):
        candidates = thumbnails[second, None].repeat(len(symmetries), 1)
        warps = np.tile(symmetries, (len(first), 1, 1, 1))
        distances.append(compute_aligned_distances(thumbnails[first], candidates, warps)[1].min(1))
    is_kept = ~is_checked
    is_kept[is_checked] = np.concatenate(distances) < _MAX_IMAGE_DISTANCE
    return links[is_kept]
