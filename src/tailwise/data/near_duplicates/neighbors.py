"""Nearest-neighbour distances among unit vectors, computed in blocks so that the time stays near linear."""

from collections.abc import Iterator

import numpy as np

from tailwise.data.near_duplicates.thumbnails import convert_to_distances

BACKGROUND_RANK = 24
"""The neighbour whose distance shows how close unrelated images come. No fixed distance suits every data set:
leaves on white paper are all alike, and holiday photos are not."""
_MAX_BLOCK_SIZE = 2048
_MIN_RANKED_CLASS_SIZE = 9


def has_class_background(labels: np.ndarray) -> np.ndarray:
    """Return the mask of the images whose class is large enough to show how close its unrelated images come."""
    return np.bincount(labels)[labels] >= _MIN_RANKED_CLASS_SIZE


def compute_background_ranks(labels: np.ndarray) -> np.ndarray:
    """Return each image's background rank. In a small class it is lower, so that it stays within the class."""
    return np.where(has_class_background(labels), _compute_max_rank(np.bincount(labels)[labels]), BACKGROUND_RANK)


def _compute_max_rank(image_count: np.ndarray | int) -> np.ndarray:
    return np.minimum(image_count * 3 // 5, BACKGROUND_RANK)


def iter_distance_blocks(
    vectors: np.ndarray, labels: np.ndarray, max_partition_count: int = 3
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield blocks of similar unit vectors: their indices, their distance matrix and each one's background distance.

    A large set is partitioned several times, since one partition may separate a close pair.
    """
    background_ranks = compute_background_ranks(labels)
    for seed in range(1 if len(vectors) <= _MAX_BLOCK_SIZE else max_partition_count):
        for indices in partition_vectors(vectors, _MAX_BLOCK_SIZE, seed):
            block, ranks = vectors[indices], np.minimum(background_ranks[indices], _compute_max_rank(len(indices)))
            distances = convert_to_distances(block @ block.T.copy())  # The general product is the faster one.
            np.fill_diagonal(distances, 0)
            nearest = np.sort(np.partition(distances, ranks.max(), axis=1)[:, : ranks.max() + 1])
            yield indices, distances, nearest[np.arange(len(ranks)), ranks]


def partition_vectors(vectors: np.ndarray, max_size: int, seed: int) -> Iterator[np.ndarray]:
    """Yield the leaves of a random projection tree, as sorted arrays of at most `max_size` indices."""
    generator, pending = np.random.default_rng(seed), [np.arange(len(vectors))]
    while pending:
        indices = pending.pop()
        if len(indices) <= max_size:
            yield np.sort(indices)
            continue
        first, second = vectors[generator.choice(indices, 2, replace=False)]
        chunks = np.array_split(indices, len(indices) // 8192 + 1)
        projections = np.concatenate([vectors[chunk] @ (first - second) for chunk in chunks])
        pending += np.array_split(indices[projections.argsort(kind="stable")], 2)


def find_close_pairs(distances: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Return the links between vectors that lie within each other's radius."""
    first, second = np.divmod(np.flatnonzero(distances < radii[:, None]), len(radii))
    is_mutual = (first < second) & (distances[first, second] < radii[second])
    return np.column_stack([first[is_mutual], second[is_mutual]])
