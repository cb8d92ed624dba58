"""Small grey copies of images, and the descriptors that are computed from them."""

import numpy as np
from PIL import Image

THUMBNAIL_SIDE = 32
_DESCRIPTOR_SIDE = 16
_LUMINANCE = np.array([0.299, 0.587, 0.114], np.float32)
_VALUES_PER_BLOCK = 250_000
"""A block of this size stays in the CPU's cache."""


def compute_thumbnails(pixels: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Resize `pixels[indices]`, uint8 (images, height, width, 3), to uint8 grey (images, 32, 32)."""
    vertical, horizontal = (create_resize_matrix(side, THUMBNAIL_SIDE) for side in pixels.shape[1:3])
    horizontal = np.kron(horizontal, _LUMINANCE).T

    def resize_block(block: np.ndarray) -> np.ndarray:
        narrow = pixels[block].astype(np.float32).reshape(-1, len(horizontal)) @ horizontal
        return (vertical @ narrow.reshape(len(block), pixels.shape[1], THUMBNAIL_SIDE)).round().astype(np.uint8)

    block_size = _VALUES_PER_BLOCK // pixels[0].size + 1
    return np.concatenate(
        [resize_block(block) for block in np.split(indices, range(block_size, len(indices), block_size))]
    )


def compute_descriptors(thumbnails: np.ndarray) -> np.ndarray:
    """Return unit vectors, (images, 256), that do not depend on an image's brightness or contrast."""
    matrix = create_resize_matrix(THUMBNAIL_SIDE, _DESCRIPTOR_SIDE)
    blocks = np.array_split(thumbnails, len(thumbnails) // 4096 + 1)
    return np.concatenate([standardize_rows((matrix @ block @ matrix.T).reshape(len(block), -1)) for block in blocks])


def standardize_rows(vectors: np.ndarray) -> np.ndarray:
    """Give the last axis zero mean and unit length, so that dot products are correlations. Constant rows become 0."""
    centered = vectors - vectors.mean(-1, keepdims=True)
    return centered / (np.sqrt(np.vecdot(centered, centered))[..., None] + 1e-2)


def convert_to_distances(correlations: np.ndarray) -> np.ndarray:
    """Return the Euclidean distances, from 0 to 2, of unit vectors with these dot products."""
    return np.sqrt(np.maximum(2 - 2 * correlations, 0))


def create_resize_matrix(input_size: int, output_size: int) -> np.ndarray:
    """Return the (output_size, input_size) matrix of an antialiased bilinear resize."""
    identity = Image.fromarray(np.eye(input_size, dtype=np.float32))
    return np.asarray(identity.resize((input_size, output_size), Image.Resampling.BILINEAR))
