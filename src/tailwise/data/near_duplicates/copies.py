"""Images that match after registration: mirrored, rotated, cropped or shifted copies, and repeated shots.

Registration is slow, so a sample of each class is searched first. Only a class in which the sample finds copies is
searched completely. Candidates are ranked under a fixed set of warps, and the best are then registered.
"""

from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from tailwise.data.near_duplicates.alignment import (
    apply_high_pass,
    blur_images,
    compute_aligned_distances,
    create_grid,
    create_symmetries,
)
from tailwise.data.near_duplicates.graph import NO_LINKS
from tailwise.data.near_duplicates.neighbors import compute_background_ranks, has_class_background, partition_vectors
from tailwise.data.near_duplicates.thumbnails import THUMBNAIL_SIDE, convert_to_distances, standardize_rows
from tailwise.utils.parallel import map_in_threads

_SAMPLE_SIZE = 600
_MIN_SAMPLE_PER_CLASS = 24
_MIN_POOL_SIZE, _MAX_POOL_SIZE = 256, 1536
_CANDIDATE_COUNT = 8
_GRID_SIDE = 12
_DESCRIPTOR_BLUR, _DESCRIPTOR_HIGH_PASS = 1.0, 1.5
_MAX_SCREENING_RATIO = 0.75
"""Each ratio is of a pair's distance to the background distance. This one is before registration."""
_MAX_CERTAIN_RATIO, _MAX_LIKELY_RATIO, _MAX_PROBABLE_RATIO = 0.3, 0.5, 0.7
_MIN_LIKELY_FRACTION = 0.25
_MIN_SEARCHED_FRACTION, _MIN_REPEATED_FRACTION = 0.06, 0.15
"""The fractions of a class's sample with a copy, from which all of it is searched, and probable links count."""


class CopyLinks(NamedTuple):
    """Links between the images of one source."""

    certain: np.ndarray
    probable: np.ndarray
    """Within classes whose sources are often repeated, the closest first. Some of these links are wrong."""


def find_copy_links(thumbnails: np.ndarray, labels: np.ndarray, is_query: np.ndarray) -> CopyLinks:
    """Link each query image to its copies among `thumbnails`, which are in the natural order of the file names."""
    queries = np.random.default_rng(0).permutation(np.flatnonzero(is_query))
    queries = queries[labels[queries].argsort(kind="stable")]
    rank_in_class = np.arange(len(queries)) - np.searchsorted(labels[queries], labels[queries])
    sample_size = max(_SAMPLE_SIZE, np.sum(rank_in_class < _MIN_SAMPLE_PER_CLASS))
    sample = queries[rank_in_class.argsort(kind="stable")[:sample_size]]
    pools = list(_iter_class_pools(labels))
    links, ratios = _search_pools(thumbnails, labels, pools, sample, _MAX_SCREENING_RATIO)
    certain = links[ratios[1] < _MAX_CERTAIN_RATIO]

    # A very small class cannot show that sources are repeated: all of its images may be close to each other.
    is_evidence = has_class_background(labels)
    hits, sample = np.unique(certain[is_evidence[certain[:, 0]], 0]), sample[is_evidence[sample]]
    hit_counts, sample_counts = (np.bincount(labels[indices], minlength=labels.max() + 1) for indices in (hits, sample))
    is_repeated = hit_counts > np.maximum(2, _MIN_REPEATED_FRACTION * sample_counts)
    # Noise hides most certain links, but then still a large part of the sample has a fairly close match.
    likely = links[(ratios.min(0) < _MAX_LIKELY_RATIO) & (labels[links[:, 0]] == labels[links[:, 1]])]
    is_repeated |= len(np.intersect1d(likely[:, 0], sample)) > max(4, _MIN_LIKELY_FRACTION * len(sample))
    is_searched = is_repeated | (hit_counts > np.maximum(1, _MIN_SEARCHED_FRACTION * sample_counts))
    pools = [block for pool in pools if is_searched[labels[pool]].any() for block in _split_pool(thumbnails, pool)]
    links, ratios = _search_pools(thumbnails, labels, pools, queries[is_searched[labels[queries]]], np.inf)
    first_labels, second_labels = labels[links].T
    best_ratios = ratios.min(0)
    is_probable = (best_ratios < _MAX_PROBABLE_RATIO) & (first_labels == second_labels) & is_repeated[first_labels]
    return CopyLinks(
        np.concatenate([certain, links[ratios[1] < _MAX_CERTAIN_RATIO]]),
        links[is_probable][best_ratios[is_probable].argsort(kind="stable")],
    )


def _iter_class_pools(labels: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the indices of whole classes. Small classes are joined, so that a pool shows the background distance."""
    order, start = labels.argsort(kind="stable"), 0
    for end in np.bincount(labels).cumsum().tolist():
        if end > start and (end == len(labels) or min(end - start, len(labels) - end) >= _MIN_POOL_SIZE):
            yield order[start:end]
            start = end


def _split_pool(thumbnails: np.ndarray, pool: np.ndarray) -> list[np.ndarray]:
    """Split a large pool twice: by file order, and by a spectrum that shifts, mirrors and right angles preserve."""
    if len(pool) <= _MAX_POOL_SIZE:
        return [pool]
    blocks = np.array_split(pool, -(-len(pool) // _MAX_POOL_SIZE))
    spectra = []
    for block in blocks:
        spectrum = np.abs(np.fft.fft2(thumbnails[block].astype(np.float32)))
        spectrum = spectrum[:, :6, :6] + spectrum[:, :6, -np.arange(6)]
        spectra.append(standardize_rows(np.sqrt(spectrum + spectrum.mT).reshape(len(block), -1)[:, 1:]))
    return blocks + [pool[leaf] for leaf in partition_vectors(np.concatenate(spectra), _MAX_POOL_SIZE, 0)]


def _search_pools(
    thumbnails: np.ndarray, labels: np.ndarray, pools: list[np.ndarray], queries: np.ndarray, max_screening_ratio: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return candidate links from each query to its pool, and their (2, links) distance ratios at both scales."""
    all_links, all_distances = [NO_LINKS], [np.empty((2, 0), np.float32)]
    background = np.full((2, len(thumbnails)), np.inf, np.float32)
    background_ranks = compute_background_ranks(labels)
    for pool in pools:
        positions = np.flatnonzero(np.isin(pool, queries))
        if len(pool) < 4 or not len(positions):
            continue
        searcher = _PoolSearcher(thumbnails[pool], background_ranks[pool], max_screening_ratio)
        chunks = np.array_split(positions, -(-len(positions) * max(len(pool), 1000) // 32_000))
        for screened, candidates, distances, background_distances in map_in_threads(searcher.search_queries, chunks):
            all_links.append(pool[np.column_stack([screened.repeat(candidates.shape[1]), candidates.ravel()])])
            all_distances.append(distances.reshape(2, -1))
            background[:, pool[screened]] = np.minimum(background[:, pool[screened]], background_distances)
    links = np.concatenate(all_links)
    return links, (np.concatenate(all_distances, 1) + 0.01) / (background[:, links].min(2) + 1e-6)


class _PoolSearcher:
    """Finds the best candidates for copies within one pool of thumbnails, and registers them."""

    def __init__(self, thumbnails: np.ndarray, background_ranks: np.ndarray, max_screening_ratio: float) -> None:
        self.thumbnails, self.max_screening_ratio = thumbnails, max_screening_ratio
        blocks = np.array_split(thumbnails, len(thumbnails) // 4096 + 1)
        self.descriptors = np.concatenate([_compute_warped_descriptors(block, 1)[:, 0] for block in blocks])
        max_rank = len(thumbnails) * 2 // 3
        self.candidate_count = min(_CANDIDATE_COUNT, max_rank)
        # For each image: the ranks of its candidates, then three ranks up to its background rank.
        self.ranks = np.column_stack(
            [
                np.tile(np.arange(self.candidate_count), (len(thumbnails), 1)),
                np.minimum(background_ranks, max_rank)[:, None] * [4, 5, 6] // 6,
            ]
        )

    def search_queries(self, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return the queries that pass screening, their candidates, and the distances of those and the background."""
        warps, candidate_count = _create_warps(), self.candidate_count
        warped = _compute_warped_descriptors(self.thumbnails[queries], len(warps))
        similarities = (warped.reshape(-1, _GRID_SIDE**2) @ self.descriptors.T).reshape(*warped.shape[:2], -1).max(1)
        similarities[np.arange(len(queries)), queries] = -2
        candidates = np.take_along_axis(np.argsort(-similarities), self.ranks[queries], 1)
        distances = convert_to_distances(np.take_along_axis(similarities, candidates, 1))
        passes = distances[:, 0] < self.max_screening_ratio * (distances[:, -1] + 1e-6)
        queries, candidates = queries[passes], candidates[passes]
        distances = np.empty((2, *candidates.shape), np.float32)
        if len(queries):
            best_warps = (self.descriptors[candidates] @ warped[passes].mT).argmax(2)
            inverses = np.linalg.inv(warps)[best_warps]
            distances = compute_aligned_distances(self.thumbnails[queries], self.thumbnails[candidates], inverses)
        background = np.sort(distances[..., candidate_count:])[..., 1]
        return queries, candidates[:, :candidate_count], distances[..., :candidate_count], background


def _compute_warped_descriptors(thumbnails: np.ndarray, warp_count: int) -> np.ndarray:
    """Return band-passed unit descriptors under the first `warp_count` warps, as (images, warps, 144)."""
    filtered = blur_images(thumbnails, _DESCRIPTOR_BLUR).reshape(len(thumbnails), -1)
    samples = _create_sampling_matrix()[: warp_count * _GRID_SIDE**2] @ filtered.T
    return standardize_rows(apply_high_pass(samples.T.reshape(len(thumbnails), warp_count, -1), _DESCRIPTOR_HIGH_PASS))


@cache
def _create_warps() -> np.ndarray:
    """Return (warps, 3, 3): the eight mirrors and right angles, each with shifts and zooms. The identity is first."""
    shifts = list(product((0, -1, 1), repeat=2))
    zooms = [(scale, step * y, step * x) for scale, step in ((1, 0.12), (0.9, 0.09)) for y, x in shifts] + [(1.1, 0, 0)]
    matrices = np.array([[[scale, 0, y], [0, scale, x], [0, 0, 1]] for scale, y, x in zooms], np.float32)
    return (create_symmetries()[:, None] @ matrices).reshape(-1, 3, 3)


@cache
def _create_sampling_matrix() -> Any:
    """Return the sparse matrix from a flat thumbnail to its bilinear samples under every warp."""
    side = THUMBNAIL_SIDE
    points = ((_create_warps()[:, :2] @ create_grid(_GRID_SIDE) + 1) * (side / 2) - 0.5).transpose(1, 0, 2)
    points = points.reshape(2, -1, 1)
    corners = np.floor(points) + np.array([[0, 0, 1, 1], [0, 1, 0, 1]])[:, None]
    weights = (1 - np.abs(points - corners)).prod(0, np.float32)
    columns = (corners[0] * side + corners[1]).astype(int)
    return csr_array((weights.ravel(), columns.ravel(), np.arange(len(weights) + 1) * 4), (len(weights), side**2))
