"""Repeated shots that pixels cannot match, such as other views of one object, found in a backbone's embeddings."""

import numpy as np

from tailwise.data.near_duplicates.graph import NO_LINKS, list_component_members, merge_components
from tailwise.data.near_duplicates.neighbors import find_close_pairs, has_class_background, iter_distance_blocks

MAX_PROBABLE_GROUP_SIZE = 12
"""Links that may be wrong join groups only up to this size, so that they cannot chain a class together."""
_FLATTENED_COMPONENT_COUNT = 16
_MAX_CERTAIN_RATIO, _MAX_PROBABLE_RATIO = 0.72, 0.85
"""Of a pair's distance to the background distance."""
_MIN_REPEATED_FRACTION = 0.3


def merge_groups_by_embeddings(embeddings: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return `groups`, joined where two images of one class are far closer to each other than to the rest.

    The threshold is looser for a data set in which most sources are repeated.
    """
    if len(embeddings) <= 2 * _FLATTENED_COMPONENT_COUNT:
        return groups
    vectors, is_evidence = _flatten_spectrum(embeddings), has_class_background(labels)
    # One class at a time. A block of several may hold few of a class's images, and then all of those seem close.
    classes = [members for members in list_component_members(labels) if is_evidence[members[0]]]
    links, ratios = _find_links(vectors, labels, classes)
    certain = links[ratios < _MAX_CERTAIN_RATIO]
    if len(np.unique(certain)) <= _MIN_REPEATED_FRACTION * is_evidence.sum():
        return merge_components(groups, certain, MAX_PROBABLE_GROUP_SIZE)
    if not is_evidence.all():  # A small class takes its background from the other classes.
        global_links = _find_links(vectors, labels, [np.arange(len(labels))])[0]
        links = np.concatenate([links, global_links[~is_evidence[global_links[:, 0]]]])
    return merge_components(groups, links, MAX_PROBABLE_GROUP_SIZE)


def _find_links(vectors: np.ndarray, labels: np.ndarray, subsets: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the probable links within a class and a subset, and their ratios to the background, the closest first."""
    all_links, all_ratios = [NO_LINKS], [np.empty(0)]
    for subset in subsets:
        for indices, distances, background in iter_distance_blocks(vectors[subset], labels[subset]):
            pairs = find_close_pairs(distances, _MAX_PROBABLE_RATIO * background)
            all_links.append(subset[indices[pairs]])
            all_ratios.append(distances[pairs[:, 0], pairs[:, 1]] / background[pairs].min(1))
    links, ratios = np.concatenate(all_links), np.concatenate(all_ratios)
    order = ratios.argsort(kind="stable")
    order = order[labels[links[order, 0]] == labels[links[order, 1]]]
    return links[order], ratios[order]


def _flatten_spectrum(embeddings: np.ndarray) -> np.ndarray:
    """Return unit vectors in which the leading principal components, which mostly encode the class, are scaled down."""
    vectors = embeddings.astype(np.float32)
    vectors -= vectors.mean(0)
    vectors /= vectors.std(0) + 1e-6
    sample = vectors[:: len(vectors) // 4096 + 1]
    variances, axes = np.linalg.eigh(sample.T @ sample)
    variances, axes = variances[-_FLATTENED_COMPONENT_COUNT:].clip(1e-6), axes[:, -_FLATTENED_COMPONENT_COUNT:]
    vectors -= (vectors @ axes * (1 - np.sqrt(variances[0] / variances))) @ axes.T
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-6)
