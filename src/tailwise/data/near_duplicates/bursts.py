"""Images that match without registration: re-encoded or re-exposed copies, bursts, and the frames of a video."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import minimum_spanning_tree

from tailwise.data.near_duplicates.graph import NO_LINKS, find_connected_components, list_component_members
from tailwise.data.near_duplicates.neighbors import BACKGROUND_RANK, find_close_pairs, iter_distance_blocks

_MAX_PAIR_RATIO = 0.3
"""Of a pair's distance to the background distance."""
_MAX_PAIR_DISTANCE = 0.45
"""A correlation of 0.9."""
_MAX_STEP_RATIO = 0.5
"""Of the longest step inside a burst to its distance from the nearest other image."""
_MAX_STEP_DISTANCE = 0.7
_MIN_BURST_SIZE = 8
_MAX_SCENE_FRACTION = 0.2
_MIN_SEQUENCE_SIZE = 13


def find_burst_links(descriptors: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Link close pairs, and the members of isolated single-linkage clusters of any size.

    `descriptors` are unit vectors in the natural order of the file names, which reveals frame sequences.
    """
    pairs, edges, lengths = [], [], []
    for indices, distances, background in iter_distance_blocks(descriptors, labels):
        radii = np.minimum(_MAX_PAIR_RATIO * background, _MAX_PAIR_DISTANCE)
        pairs.append(indices[find_close_pairs(distances, radii)])
        tree = _compute_spanning_tree(distances)
        edges.append(indices[tree])
        lengths.append(distances[tree[:, 0], tree[:, 1]])
    tree_edges, first_indices = np.unique(np.sort(np.concatenate(edges)), axis=0, return_index=True)
    weights = coo_array((np.concatenate(lengths)[first_indices] + 1e-6, tree_edges.T), (len(labels),) * 2)
    tree = minimum_spanning_tree(weights).tocoo()
    order = tree.data.argsort(kind="stable")
    tree_edges = np.column_stack(tree.coords).astype(int)[order]
    links = _select_isolated_clusters(tree_edges, tree.data[order], labels)
    close_pairs = np.concatenate(pairs)
    components = find_connected_components(len(labels), close_pairs)
    class_sizes = np.bincount(labels)
    for members in list_component_members(components):
        if _contains_whole_class(labels[members], class_sizes):
            components[members] = -1
    return np.concatenate([links, close_pairs[components[close_pairs[:, 0]] >= 0]])


def _compute_spanning_tree(distances: np.ndarray) -> np.ndarray:
    """Return the edges of the minimum spanning tree. Prim's algorithm is 20 times as fast as SciPy's when dense."""
    count = len(distances)
    nearest_distances, penalties = np.full(count, np.inf, np.float32), np.zeros(count, np.float32)
    order = np.zeros(count, int)
    for step in range(1, count):
        penalties[order[step - 1]] = np.inf
        np.minimum(nearest_distances, distances[order[step - 1]], out=nearest_distances)
        order[step] = (nearest_distances + penalties).argmin()
    steps = order.argsort()
    parents = np.where(steps < steps[:, None], distances, np.inf).argmin(1)
    return np.column_stack([parents, np.arange(count)])[1:]


def _select_isolated_clusters(edges: np.ndarray, lengths: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the tree edges, given shortest first, of the clusters that are isolated and look like one source."""
    class_sizes, cluster_of = np.bincount(labels), list(range(len(labels)))
    members = [[index] for index in cluster_of]
    cluster_edges: list[list[int]] = [[] for _ in cluster_of]
    longest_steps = [0.0] * len(labels)
    selected = [NO_LINKS]
    for edge_index, (edge, length) in enumerate(zip(edges.tolist(), lengths.tolist(), strict=True)):
        small, large = sorted((cluster_of[edge[0]], cluster_of[edge[1]]), key=lambda cluster: len(members[cluster]))
        for cluster in (small, large):
            is_isolated = longest_steps[cluster] < min(_MAX_STEP_RATIO * length - 0.01, _MAX_STEP_DISTANCE)
            if is_isolated and len(members[cluster]) >= _MIN_BURST_SIZE:
                links = edges[cluster_edges[cluster]]
                if _is_sequence(links) or _is_single_source(labels[members[cluster]], class_sizes):
                    selected.append(links)
        for index in members[small]:
            cluster_of[index] = large
        members[large] += members[small]
        cluster_edges[large] += [*cluster_edges[small], edge_index]
        members[small], cluster_edges[small], longest_steps[large] = [], [], length
    return np.concatenate(selected)


def _is_sequence(tree_edges: np.ndarray) -> bool:
    """Return whether the most similar images of a cluster are mostly consecutive files."""
    is_consecutive = np.abs(tree_edges[:, 0] - tree_edges[:, 1]) == 1
    return len(tree_edges) >= _MIN_SEQUENCE_SIZE and is_consecutive.mean() > 0.5


def _is_single_source(labels: np.ndarray, class_sizes: np.ndarray) -> bool:
    """Return whether a cluster is one source, as opposed to the appearance of a class or of a fixed camera's scene."""
    is_small = len(labels) <= max(BACKGROUND_RANK, _MAX_SCENE_FRACTION * class_sizes.sum())
    return (is_small or labels.min() == labels.max()) and not _contains_whole_class(labels, class_sizes)


def _contains_whole_class(labels: np.ndarray, class_sizes: np.ndarray) -> bool:
    present, counts = np.unique(labels, return_counts=True)
    return bool(((counts >= 0.9 * class_sizes[present]) & (counts > _MIN_BURST_SIZE)).any())
