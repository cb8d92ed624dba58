"""Compact fingerprints of a run's training images, by which `evaluate` recognises them."""

import hashlib
from dataclasses import dataclass

import numpy as np

from tailwise.data.near_duplicates.neighbors import iter_distance_blocks
from tailwise.data.near_duplicates.thumbnails import compute_descriptors, compute_thumbnails, standardize_rows

_SKETCH_WIDTH = 64
_MAX_SKETCH_COUNT = 20_000
_MAX_RATIO = 0.2
"""Of a copy's distance to the background distance."""


@dataclass(frozen=True)
class Fingerprints:
    """Digests of all training images, which match exact copies, and sketches of up to 20,000, which match re-encoded,
    resized, re-exposed, mirrored and turned copies."""

    digests: np.ndarray
    sketches: np.ndarray
    """int8 (images, 64): random projections of the descriptors."""
    min_similarities: np.ndarray
    """For each sketch, the cosine above which an image is its copy."""

    def match_images(self, pixels: np.ndarray, exact: bool = False) -> np.ndarray:
        """Return the mask of the images, uint8 (images, height, width, 3), that are copies of a training image."""
        indices = np.arange(len(pixels))
        is_copy = np.isin(compute_pixel_digests(pixels, indices), self.digests)
        if exact:
            return is_copy
        thumbnails, references = compute_thumbnails(pixels, indices), standardize_rows(self.sketches.astype("f"))
        for mirrored in (thumbnails, thumbnails.mT):
            for turn_count in range(4):
                similarities = _compute_sketches(np.rot90(mirrored, turn_count, (1, 2))) @ references.T
                is_copy |= (similarities > self.min_similarities).any(1)
        return is_copy


def compute_fingerprints(pixels: np.ndarray, indices: np.ndarray, labels: np.ndarray) -> Fingerprints:
    """Return the fingerprints of `pixels[indices]`, whose class indices are `labels`."""
    stride = -(-len(indices) // _MAX_SKETCH_COUNT)
    sketches = _compute_sketches(compute_thumbnails(pixels, indices[::stride]))
    radii = np.full(len(sketches), np.inf, np.float32)
    for block_indices, _, background in iter_distance_blocks(sketches, labels[::stride], max_partition_count=1):
        radii[block_indices] = _MAX_RATIO * background
    quantized = np.rint(127 * sketches / (np.abs(sketches).max(1, keepdims=True) + 1e-9)).astype(np.int8)
    return Fingerprints(compute_pixel_digests(pixels, indices), quantized, 1 - radii**2 / 2)


def compute_pixel_digests(pixels: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each image in `pixels[indices]`."""
    return np.frombuffer(b"".join(hashlib.sha256(pixels[index].tobytes()).digest()[:8] for index in indices), "<u8")


def _compute_sketches(thumbnails: np.ndarray) -> np.ndarray:
    # Saved sketches depend on this matrix, and only RandomState's stream is fixed across NumPy releases.
    projection = np.random.RandomState(0).randn(256, _SKETCH_WIDTH).astype(np.float32)
    return standardize_rows(compute_descriptors(thumbnails) @ projection)
