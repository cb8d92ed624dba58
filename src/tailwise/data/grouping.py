"""Groups of related images, which no split may separate, and the held-out images that leak from training."""

from dataclasses import dataclass

import numpy as np

from tailwise.data import cache
from tailwise.data.dataset import DecodedDataset
from tailwise.data.near_duplicates.bursts import find_burst_links
from tailwise.data.near_duplicates.copies import CopyLinks, find_copy_links
from tailwise.data.near_duplicates.embeddings import MAX_PROBABLE_GROUP_SIZE
from tailwise.data.near_duplicates.graph import (
    NO_LINKS,
    find_connected_components,
    link_equal_values,
    list_component_members,
    merge_components,
)
from tailwise.data.near_duplicates.regions import verify_box_links
from tailwise.data.near_duplicates.sequences import find_sequence_links
from tailwise.data.near_duplicates.thumbnails import compute_descriptors, compute_thumbnails
from tailwise.data.samples import get_natural_sort_key

_MAX_NAMED_GROUP_SPAN = 8
"""An image that recurs in more of the user's groups, such as a blank tile, will also recur in new data."""
_MAX_MERGED_FRACTION = 0.05
_MAX_MERGED_FRACTION_OF_LARGE_GROUPS = 0.25
"""Two large groups may be joined up to this fraction of the images. Past it, too few folds would remain."""


@dataclass(frozen=True)
class Grouping:
    """How the images of a data set are related. Each array has one entry for each sample."""

    groups: np.ndarray
    """Equal for images of one source or one named group. The test split has no effect on the others' groups."""
    identical: np.ndarray
    """Equal for identical files."""
    similar: np.ndarray
    """Equal for identical files and for near-duplicates, across all splits."""
    named: np.ndarray
    """Equal for images with one value in the group column."""
    is_recurring: np.ndarray
    """True for an image whose copies occur in many named groups. They link no groups and are no leak."""
    is_leaked: np.ndarray
    """True for an image that cannot be scored fairly, because the model may have been trained on its source."""


def group_samples(dataset: DecodedDataset) -> Grouping:
    """Relate the samples by their named groups, their files' digests and their pixels."""
    metadata = [
        (sample.name, sample.label, sample.split, sample.group, bool(sample.box), header.digest)
        for sample, header in zip(dataset.samples, dataset.headers, strict=True)
    ]
    key = "grouping", dataset.pixels_key, metadata
    return Grouping(**cache.load_or_compute(key, lambda: vars(_compute_grouping(dataset))))


def _compute_grouping(dataset: DecodedDataset) -> Grouping:
    samples, count = dataset.samples, len(dataset.samples)
    thumbnails = compute_thumbnails(dataset.pixels, dataset.pixel_indices)
    splits = np.array([sample.split for sample in samples])
    is_test, everything = splits == "test", np.ones(count, bool)
    labels = np.unique([sample.label for sample in samples], return_inverse=True)[1]
    order = np.array(sorted(range(count), key=lambda index: get_natural_sort_key(samples[index].name)))
    identical = find_connected_components(count, link_equal_values([header.digest for header in dataset.headers]))
    named = find_connected_components(count, link_equal_values([sample.group for sample in samples]))
    has_name = np.array([bool(sample.group) for sample in samples])

    def relate_subset(mask: np.ndarray, is_query: np.ndarray, *known_links: np.ndarray) -> tuple[np.ndarray, CopyLinks]:
        indices = order[mask[order]]
        links = find_duplicate_links(thumbnails, labels, identical, indices, is_query)
        links = CopyLinks(*(verify_box_links(pairs, samples, dataset.preprocessing) for pairs in links))
        return find_connected_components(count, links.certain, *known_links), links

    similar, links = relate_subset(~is_test, everything)
    is_recurring = _find_recurring(similar, named, has_name)
    groups = _join_named_groups(named, similar, is_recurring, links.probable, ~is_test)
    # Copies remain in two groups where joining those would have chained too many together.
    is_leaked = (splits == "train") & ~is_recurring & (_count_distinct(similar, groups, splits == "train") > 1)
    if is_test.any():
        similar, links = relate_subset(everything, is_test, links.certain)
        is_recurring = _find_recurring(similar, named, has_name)
        groups[is_test] = count + _join_named_groups(named, similar, is_recurring, links.probable, is_test)[is_test]
    for split, is_seen in (("validation", splits == "train"), ("test", ~is_test)):
        is_copy = np.isin(similar, similar[is_seen]) & ~is_recurring
        is_leaked |= (splits == split) & (is_copy | np.isin(named, named[is_seen]))
    return Grouping(groups, identical, similar, named, is_recurring, is_leaked)


def find_duplicate_links(
    thumbnails: np.ndarray, labels: np.ndarray, identical: np.ndarray, indices: np.ndarray, is_query: np.ndarray
) -> CopyLinks:
    """Return the links among the images at `indices`. Of identical files, only the first is searched."""
    if not len(indices):
        return CopyLinks(NO_LINKS, NO_LINKS)
    exact_links = indices[link_equal_values((identical[indices] + 1).tolist())]
    indices = indices[~np.isin(indices, exact_links[:, 1])]
    thumbnails, labels = thumbnails[indices], np.unique(labels[indices], return_inverse=True)[1]
    descriptors, copies = compute_descriptors(thumbnails), find_copy_links(thumbnails, labels, is_query[indices])
    near_links = [find_burst_links(descriptors, labels), find_sequence_links(descriptors, labels), copies.certain]
    return CopyLinks(np.concatenate([exact_links, indices[np.concatenate(near_links)]]), indices[copies.probable])


def _find_recurring(similar: np.ndarray, named: np.ndarray, has_name: np.ndarray) -> np.ndarray:
    return _count_distinct(similar, named, has_name) > _MAX_NAMED_GROUP_SPAN


def _count_distinct(components: np.ndarray, values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return, for each image, the number of distinct `values` among the masked images of its component."""
    pairs = np.unique(np.column_stack([components, values])[mask], axis=0)
    return np.bincount(pairs[:, 0], minlength=len(components))[components]


def _join_named_groups(
    named: np.ndarray, similar: np.ndarray, is_recurring: np.ndarray, probable_links: np.ndarray, mask: np.ndarray
) -> np.ndarray:
    """Return groups in which, among the masked images, near-duplicates join named groups up to a bounded size."""
    count, indices = len(named), np.flatnonzero(mask)
    named_links = indices[link_equal_values((named[indices] + 1).tolist())]
    groups, is_named = find_connected_components(count, named_links), np.isin(np.arange(count), named_links)
    copy_sets = list_component_members(np.where(mask & ~is_recurring, similar, count + np.arange(count)))
    unbounded_links, bounded_links = [named_links], [NO_LINKS]
    for members in sorted(copy_sets, key=len):
        anchor = members[is_named[members].argmax()]
        links = np.column_stack([np.full(len(members), anchor), members])
        unbounded_links.append(links[~is_named[members]])
        bounded_links.append(links[is_named[members]])
    pair_size = min(2.0 * int(np.bincount(groups).max()), _MAX_MERGED_FRACTION_OF_LARGE_GROUPS * len(indices))
    max_size = max(_MAX_MERGED_FRACTION * len(indices), pair_size)
    groups = find_connected_components(count, *unbounded_links)
    groups = merge_components(groups, np.concatenate(bounded_links), max_size)
    return merge_components(groups, probable_links[mask[probable_links].all(1)], MAX_PROBABLE_GROUP_SIZE)
