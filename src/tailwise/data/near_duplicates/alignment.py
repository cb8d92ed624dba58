"""The distance between two thumbnails after affine registration (Lucas–Kanade, inverse compositional)."""

import math
from functools import cache
from itertools import product

import numpy as np
from scipy.ndimage import gaussian_filter1d, map_coordinates

from tailwise.data.near_duplicates.thumbnails import THUMBNAIL_SIDE, convert_to_distances, standardize_rows

_PYRAMID = ((1.0, 2.0, 12, 4), (0.6, 1.8, 20, 3))
"""For each level: the blur in pixels, the high-pass width in grid steps, the grid side, and the iterations."""
_GRID_EXTENT = 0.65
"""The central part of a thumbnail that is compared. The rest may be cropped or padded in a copy."""
_DAMPING = 1e-2
_MAX_STEP = 0.15


def compute_aligned_distances(templates: np.ndarray, candidates: np.ndarray, warps: np.ndarray) -> np.ndarray:
    """Register each candidate to its template, and return their distances, from 0 to 2, at a coarse and a fine scale.

    `templates` is (queries, 32, 32), `candidates` is (queries, k, 32, 32), and `warps` is (queries, k, 3, 3): initial
    maps from template to candidate coordinates, which run from −1 to 1. The result is (2, queries, k).
    """
    correlations = []
    identity = np.broadcast_to(np.eye(3, dtype=np.float32), (len(templates), 1, 3, 3))
    for blur_sigma, high_pass_sigma, grid_side, iteration_count in _PYRAMID:
        grid = create_grid(grid_side)
        blurred_templates, blurred_candidates = (
            blur_images(images, blur_sigma) for images in (templates[:, None], candidates)
        )
        target, *gradients = (
            _sample_images(plane, identity, grid)
            for plane in (blurred_templates, *np.gradient(blurred_templates, 2 / THUMBNAIL_SIDE, axis=(2, 3)))
        )
        target = apply_high_pass(target, high_pass_sigma)
        # (queries, 6, points): the change of the standardised target under each affine parameter.
        jacobian = apply_high_pass(np.concatenate([gradient * grid for gradient in gradients], 1), high_pass_sigma)
        jacobian /= np.linalg.norm(target, axis=2, keepdims=True) + 1e-2
        target = standardize_rows(target)
        jacobian -= (jacobian @ target.mT) * target  # A change of contrast is no motion.
        solver = np.linalg.solve(jacobian @ jacobian.mT + _DAMPING * np.eye(6, dtype=np.float32), jacobian)
        for iteration in range(iteration_count + 1):
            warped = standardize_rows(apply_high_pass(_sample_images(blurred_candidates, warps, grid), high_pass_sigma))
            if iteration < iteration_count:
                steps = (warped @ solver.mT).clip(-_MAX_STEP, _MAX_STEP).reshape(*warps.shape[:2], 2, 3)
                warps = warps - warps[..., :2] @ steps
        correlations.append(np.vecdot(warped, target))
    return convert_to_distances(np.stack(correlations))


def create_symmetries() -> np.ndarray:
    """Return the eight warps, (8, 3, 3), that mirror a square or turn it by right angles. The identity is first."""
    signs = list(product((1, -1), repeat=2))
    return np.array([np.diag([*pair, 1])[axes] for axes in ([0, 1, 2], [1, 0, 2]) for pair in signs], np.float32)


def create_grid(side: int) -> np.ndarray:
    """Return the homogeneous coordinates (y, x, 1) of a square grid over the compared region, as (3, side²)."""
    axis = np.linspace(-_GRID_EXTENT, _GRID_EXTENT, side, dtype=np.float32)
    return np.stack([axis.repeat(side), np.tile(axis, side), np.ones(side**2, np.float32)])


def _sample_images(images: np.ndarray, warps: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Sample `images`, (..., 32, 32), bilinearly at `warps @ grid`, with edge padding. The result is (..., points)."""
    side = THUMBNAIL_SIDE
    points = ((warps[..., :2, :].reshape(-1, 3) @ grid + 1) * (side / 2) - 0.5).clip(0, side - 1)
    points = points.reshape(-1, 2, grid.shape[1]).transpose(1, 0, 2).astype(float, order="C")
    points[0] += side * np.arange(points.shape[1])[:, None]
    return map_coordinates(images.reshape(-1, side), points, np.float32, order=1).reshape(*images.shape[:-2], -1)


def blur_images(images: np.ndarray, sigma: float) -> np.ndarray:
    """Apply a Gaussian of `sigma` pixels to the last two axes of square images, in float32."""
    matrix = _create_blur_matrix(images.shape[-1], sigma)
    return matrix @ (images.reshape(-1, len(matrix)).astype(np.float32) @ matrix.T).reshape(images.shape)


def apply_high_pass(samples: np.ndarray, sigma: float) -> np.ndarray:
    """Subtract a Gaussian blur of `sigma` grid steps from flattened square grids, (..., side²).

    Filtering after sampling keeps out whatever lies around the compared region, such as a frame or black padding.
    """
    side = math.isqrt(samples.shape[-1])
    return samples - blur_images(samples.reshape(-1, side, side), sigma).reshape(samples.shape)


@cache
def _create_blur_matrix(side: int, sigma: float) -> np.ndarray:
    return gaussian_filter1d(np.eye(side, dtype=np.float32), sigma, 0)
