"""The Toom–Cook matrices that turn a one-dimensional convolution into an elementwise product."""

import numpy as np

_POINTS = (0, 1, -1, 2, -2, 1 / 2, -1 / 2, 3 / 4, -3 / 4, 4 / 3)
"""The interpolation points. They keep the relative error near 1e-4 at the largest tile size."""
TILE_SIZES = range(1, len(_POINTS))


def select_tile_size(side: int) -> int:
    """Return the size of the fewest equal tiles that cover `side` pixels."""
    return -(-side // -(-side // TILE_SIZES[-1]))


def create_evaluation_matrix(tile: int, term_count: int) -> np.ndarray:
    """Return the Vandermonde matrix (tile + 2, term_count). Its last row is the point at infinity."""
    return np.vstack([np.vander(_POINTS[: tile + 1], term_count, increasing=True), np.eye(term_count)[-1]])


def create_transform_factors(tile: int, is_input: bool) -> list[np.ndarray]:
    """Return the transform of a tile's `tile + 2` inputs, or of its `tile` outputs, as factors in order of use."""
    transform = (
        np.linalg.inv(create_evaluation_matrix(tile, tile + 2)).T if is_input else create_evaluation_matrix(tile, tile)
    )
    # Opposite points share their even and odd terms, which halves the work.
    pairing = np.eye(tile + 2)
    for index in range(1, tile, 2):
        pairing[index : index + 2, index : index + 2] = [[1, 1], [1, -1]]
    return [np.linalg.solve(pairing, transform).round(12), pairing]
