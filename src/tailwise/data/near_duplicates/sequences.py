"""Consecutive files that are far more alike than files further apart: frames of a moving video, or series of shots."""

import numpy as np
from scipy.ndimage import median_filter

from tailwise.data.near_duplicates.graph import NO_LINKS
from tailwise.data.near_duplicates.thumbnails import convert_to_distances

_WINDOW_SIZE = 31
_DISTANT_LAGS = (8, 32)
_MAX_MEDIAN_RATIO = 0.5
"""Of the local median distance at lag 1 to that at lag 8. In an arbitrary order of files it is near 1."""
_MAX_STEP_RATIO = 0.75
"""Of one step to the median distance at a distant lag. A longer step is a cut between two sources."""


def find_sequence_links(descriptors: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Link consecutive images of a class. `descriptors` are unit vectors in the natural order of the file names."""
    links = [NO_LINKS]
    for indices in np.split(labels.argsort(kind="stable"), np.bincount(labels).cumsum()):
        if len(indices) < _WINDOW_SIZE + _DISTANT_LAGS[0]:
            continue
        vectors = descriptors[indices]
        steps = _compute_lag_distances(vectors, 1)
        near, middle, far = (
            median_filter(distances, _WINDOW_SIZE)
            for distances in (steps, *(_compute_lag_distances(vectors, lag) for lag in _DISTANT_LAGS))
        )
        is_linked = (near < _MAX_MEDIAN_RATIO * middle) & (steps < _MAX_STEP_RATIO * np.maximum(middle, far))
        links.append(np.column_stack([indices[:-1], indices[1:]])[is_linked])
    return np.concatenate(links)


def _compute_lag_distances(vectors: np.ndarray, lag: int) -> np.ndarray:
    """Return the distances between vectors `lag` apart, centred on each of the n − 1 steps."""
    distances = convert_to_distances(np.vecdot(vectors[:-lag], vectors[lag:]))
    return np.pad(distances, ((lag - 1) // 2, lag // 2), "symmetric")
