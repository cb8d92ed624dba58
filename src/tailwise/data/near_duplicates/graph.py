"""Graphs over images. A link is a row (first index, second index) of an integer array."""

from collections.abc import Hashable, Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

NO_LINKS = np.empty((0, 2), int)


def link_equal_values(values: Sequence[Hashable]) -> np.ndarray:
    """Link each index to the first one with the same value. An empty value equals nothing."""
    first_indices: dict[Hashable, int] = {}
    links = [(first_indices.setdefault(value, index), index) for index, value in enumerate(values) if value]
    return np.array([link for link in links if link[0] != link[1]], int).reshape(-1, 2)


def find_connected_components(node_count: int, *links: np.ndarray) -> np.ndarray:
    """Return each node's component number. Components are numbered in the order of their first nodes."""
    first, second = np.concatenate([NO_LINKS, *links]).T
    adjacency = coo_array((np.ones(len(first), bool), (first, second)), (node_count, node_count))
    return connected_components(adjacency, directed=False)[1].astype(int)


def list_component_members(components: np.ndarray) -> list[np.ndarray]:
    """Return the node indices of each component that has more than one node."""
    indices = np.flatnonzero(np.bincount(components)[components] > 1)
    indices = indices[components[indices].argsort(kind="stable")]
    return np.split(indices, np.flatnonzero(np.diff(components[indices])) + 1) if len(indices) else []


def merge_components(components: np.ndarray, links: np.ndarray, max_size: float) -> np.ndarray:
    """Join `components` along `links`, in order, except where the result would have more than `max_size` nodes."""
    from scipy.cluster.hierarchy import DisjointSet

    sets, sizes = DisjointSet(np.unique(components[links]).tolist()), np.bincount(components)
    accepted = []
    for link in components[links].tolist():
        first, second = sets[link[0]], sets[link[1]]
        if first != second and (size := sizes[first] + sizes[second]) <= max_size:
            sets.merge(first, second)
            sizes[sets[first]] = size
            accepted.append(link)
    return find_connected_components(len(sizes), np.array(accepted, int).reshape(-1, 2))[components]
