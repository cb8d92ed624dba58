"""Stratified splits that keep groups whole and leave every class some training examples.

`labels` are class indices (examples,), or indicators (examples, labels), in which each positive counts.
"""

from collections import Counter, defaultdict

import numpy as np

from tailwise.utils.errors import InputError

ALWAYS_TRAIN = -1
_MAX_HOLDOUT_PER_CLASS = 1000
_MIN_CLASS_SIZE_FOR_HOLDOUT = 5


def assign_folds(labels: np.ndarray, groups: np.ndarray, fold_count: int, seed: int) -> np.ndarray:
    """Return each example's fold, or `ALWAYS_TRAIN` for a group that is the only source of some class."""
    group_counts, class_sizes = _count_group_classes(labels, groups, seed)
    fold_counts, fold_sizes = np.zeros((fold_count, len(class_sizes))), np.zeros(fold_count)

    def compute_largest_class_fraction(group: int) -> float:
        return max(count / class_sizes[label] for label, count in group_counts[group].items())

    fold_by_group = {}
    # Groups that hold much of a class go first, while the other groups can still balance them.
    for group in sorted(group_counts, key=compute_largest_class_fraction, reverse=True):
        classes, counts = list(group_counts[group]), np.array(list(group_counts[group].values()))
        imbalance_costs = fold_counts[:, classes] @ (counts / class_sizes[classes] ** 2)
        takes_whole_class = (fold_counts[:, classes] + counts == class_sizes[classes]).any(1)
        if takes_whole_class.all():
            fold_by_group[group] = ALWAYS_TRAIN
            continue
        fold_by_group[group] = fold = int(np.lexsort((fold_sizes, imbalance_costs, takes_whole_class))[0])
        fold_counts[fold, classes] += counts
        fold_sizes[fold] += counts.sum()
    return np.array([fold_by_group[group] for group in groups.tolist()])


def select_holdout(labels: np.ndarray, groups: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Return a mask of about `fraction` of each class. A class under five examples gives none, unless all are."""
    group_counts, class_sizes = _count_group_classes(labels, groups, seed)
    targets = np.clip(fraction * class_sizes, 1, _MAX_HOLDOUT_PER_CLASS).round()
    if (is_large_enough := class_sizes >= _MIN_CLASS_SIZE_FOR_HOLDOUT).any():
        targets *= is_large_enough
    else:
        targets = np.ones(len(class_sizes))
    holdout_counts, holdout_groups = np.zeros(len(class_sizes)), set()
    # The first pass takes the groups that fit. The second gives one group to each class that still has none.
    for minimums, capacities in ((targets, 1.25 * targets), (np.minimum(targets, 1), class_sizes // 2)):
        capacities = np.minimum(capacities, class_sizes - 1)
        for group, counts_by_class in group_counts.items():
            classes, counts = list(counts_by_class), np.array(list(counts_by_class.values()))
            is_needed = group not in holdout_groups and (holdout_counts[classes] < minimums[classes]).any()
            if is_needed and (holdout_counts[classes] + counts <= capacities[classes]).all():
                holdout_groups.add(group)
                holdout_counts[classes] += counts
    return np.isin(groups, list(holdout_groups))


def sample_long_tail(labels: np.ndarray, profile: str, ratio: float, max_count: int | None, seed: int) -> np.ndarray:
    """Return the indices of a subset with an "exponential" or "step" imbalance. Classes keep their order of size."""
    if not ratio >= 1:
        raise InputError(f"The imbalance ratio must be at least 1, got {ratio}.")
    class_sizes, generator = np.bincount(labels), np.random.default_rng(seed)
    largest_count = min(max_count or class_sizes.max(), class_sizes.max())
    selected = []
    for rank, label in enumerate(np.argsort(-class_sizes, kind="stable")):
        exponent = rank / max(len(class_sizes) - 1, 1) if profile == "exponential" else rank >= len(class_sizes) // 2
        count = max(1, int(largest_count * ratio ** -float(exponent) + 1e-9))
        selected.append(generator.permutation(np.flatnonzero(labels == label))[:count])
    return np.sort(np.concatenate(selected))


def _count_group_classes(
    labels: np.ndarray, groups: np.ndarray, seed: int
) -> tuple[dict[int, Counter[int]], np.ndarray]:
    """Return each group's class counts, and the class sizes. The groups' order does not depend on their size."""
    has_indicators = labels.ndim > 1
    if has_indicators:  # The examples without a label are one more class.
        rows, labels = np.nonzero(np.column_stack([labels == 1, (labels != 1).all(1)]))
        groups = groups[rows]
    counts: defaultdict[int, Counter[int]] = defaultdict(Counter)
    for group, label in zip(groups.tolist(), labels.tolist(), strict=True):
        counts[group][label] += 1
    order, class_sizes = np.random.default_rng(seed).permutation(list(counts)).tolist(), np.bincount(labels)
    if has_indicators:  # Rare labels go first, before the common labels that they occur with fill a split.
        order.sort(key=lambda group: class_sizes[list(counts[group])].min())
    return {group: counts[group] for group in order}, class_sizes
