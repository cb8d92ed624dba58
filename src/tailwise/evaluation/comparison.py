"""The paired difference between two classifiers on the same images.

Each interval is the difference plus or minus the 95% quantile of its size under a permutation test, which swaps the
two classifiers' outputs for random groups of images. So it excludes 0 only if that test rejects equality, also for a
class of three images.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.stats import rankdata

from tailwise.evaluation.intervals import compute_upper_bound

_BATCH_COUNT, _PERMUTATIONS_PER_BATCH = 20, 100
_CLASS_METRIC_BY_SCORE = {
    "balanced_accuracy": "recall",
    "mean_average_precision": "average_precision",
    "macro_f1": "f1",
}

type _Metric = Callable[[np.ndarray], np.ndarray]
"""Maps swaps, 0/1 (groups, permutations), to the values (2 classifiers, classes, permutations)."""


class PairedOutputs(NamedTuple):
    """Two classifiers' outputs. The first axis of `predicted` and `probabilities` is the classifier."""

    targets: np.ndarray
    """(images, classes): 1, 0, or −1 for an uncertain entry."""
    predicted: np.ndarray
    """bool (2, images, classes)."""
    probabilities: np.ndarray
    groups: np.ndarray

    def count_errors(self) -> np.ndarray:
        """Return the number of wrong entries, as (2, images)."""
        return ((self.predicted != self.targets) & (self.targets >= 0)).sum(2)


def compare_outputs(outputs: PairedOutputs, classes: Sequence[str], score_name: str) -> dict[str, Any]:
    """Return `score_name`, macro F1 and accuracy under "scores", and the terms of the first two under "classes"."""
    groups = np.unique(outputs.groups, return_inverse=True)[1]
    present = np.flatnonzero((outputs.targets == 1).any(0))
    is_correct = (outputs.count_errors() == 0)[..., None]
    outputs = PairedOutputs._make([*(array[..., present] for array in outputs[:3]), groups])
    group_count, is_positive = int(groups.max()) + 1, outputs.targets == 1
    sample_sizes = [len(np.unique(groups[column])) for column in is_positive.T]
    scores, supports = {}, zip(present.tolist(), is_positive.sum(0).tolist(), strict=True)
    by_class = {classes[index]: {"support": support} for index, support in supports}
    for name in (score_name, "macro_f1") if len(present) else ():
        metric_name = _CLASS_METRIC_BY_SCORE[name]
        values = _permute_metric(_METRIC_FACTORIES[metric_name](outputs), group_count)
        scores[name] = _summarize_difference(values.mean(1), group_count)
        for entry, class_values, size in zip(by_class.values(), values.swapaxes(0, 1), sample_sizes, strict=True):
            entry[metric_name] = _summarize_difference(class_values, size)
    correct_counts = _permute_metric(_create_counter(is_correct, groups), group_count)
    scores["accuracy"] = _summarize_difference(correct_counts[:, 0] / len(groups), group_count)
    return {"scores": scores, "classes": by_class}


def _permute_metric(metric: _Metric, group_count: int) -> np.ndarray:
    """Return the metric's observed values, followed along the last axis by those of random permutations."""
    generator, shape = np.random.default_rng(0), (group_count, _PERMUTATIONS_PER_BATCH)
    permuted = [metric(generator.integers(2, size=shape, dtype=np.int8)) for _ in range(_BATCH_COUNT)]
    return np.concatenate([metric(np.zeros((group_count, 1), np.int8)), *permuted], -1)


def _summarize_difference(values: np.ndarray, sample_size: int) -> dict[str, Any]:
    (first, second), differences = values[:, 0].tolist(), values[1] - values[0]
    # A sample in which nothing changed does not rule out changes at the rate that its size allows.
    min_half_width = compute_upper_bound(0, sample_size, 0.975)
    half_width = float(max(np.quantile(np.abs(differences), 0.95, method="higher"), min_half_width))
    return {
        "first": first,
        "second": second,
        "difference": second - first,
        "interval": np.clip(second - first + np.array([-half_width, half_width]), -1, 1).tolist(),
        "within_noise": abs(second - first) <= half_width + 1e-9,
    }


def _create_counter(is_counted: np.ndarray, groups: np.ndarray) -> _Metric:
    """Return the metric that counts the true entries of `is_counted`, (2, images, columns), in each column."""
    classifiers, images, columns = np.nonzero(is_counted)
    return _create_bin_counter(classifiers, groups[images], columns, (is_counted.shape[2], groups.max() + 1))


def _create_bin_counter(
    classifiers: np.ndarray, groups: np.ndarray, bins: np.ndarray, shape: tuple[int, int]
) -> _Metric:
    """Return the metric that counts entries in each bin. `shape` is the number of bins and of groups."""
    counts = np.stack([np.bincount(bins[classifiers == index], minlength=shape[0]) for index in (0, 1)])[..., None]
    gains = csr_array((2 * classifiers.astype(np.float32) - 1, (bins, groups)), shape)
    return lambda swaps: counts + np.multiply.outer([1, -1], gains @ swaps)


def _create_recall(outputs: PairedOutputs) -> _Metric:
    is_positive = outputs.targets == 1
    count_hits, support = _create_counter(outputs.predicted & is_positive, outputs.groups), is_positive.sum(0)[:, None]
    return lambda swaps: count_hits(swaps) / support


def _create_f1(outputs: PairedOutputs) -> _Metric:
    compute_recall, support = _create_recall(outputs), (outputs.targets == 1).sum(0)[:, None]
    count_predicted = _create_counter(outputs.predicted & (outputs.targets >= 0), outputs.groups)
    return lambda swaps: 2 * compute_recall(swaps) * support / (support + count_predicted(swaps))


def _create_average_precision(outputs: PairedOutputs) -> _Metric:
    counters = [_create_threshold_counters(outputs, index) for index in range(outputs.targets.shape[1])]

    def compute_average_precisions(swaps: np.ndarray) -> np.ndarray:
        values = []
        for count_hits, count_predicted in counters:
            hits = count_hits(swaps)
            precisions = hits.cumsum(1) / np.maximum(count_predicted(swaps).cumsum(1), 1)
            values.append((hits * precisions).sum(1) / hits.sum(1))
        return np.stack(values, 1)

    return compute_average_precisions


def _create_threshold_counters(outputs: PairedOutputs, index: int) -> tuple[_Metric, _Metric]:
    """Return counters of one label's positives and of all its entries, in bins that end at each positive's rank."""
    images = np.flatnonzero(outputs.targets[:, index] >= 0)
    # Ranks make the two classifiers' probabilities exchangeable, whatever their calibration.
    ranks = rankdata(-outputs.probabilities[:, images, index], axis=1).ravel()
    classifiers, images = np.repeat([0, 1], len(images)), np.tile(images, 2)
    is_positive = outputs.targets[images, index] == 1
    thresholds = np.unique(ranks[is_positive])
    groups, bins = outputs.groups[images], np.searchsorted(thresholds, ranks)
    shape = (len(thresholds) + 1, outputs.groups.max() + 1)
    count_hits = _create_bin_counter(classifiers[is_positive], groups[is_positive], bins[is_positive], shape)
    return count_hits, _create_bin_counter(classifiers, groups, bins, shape)


_METRIC_FACTORIES = {"recall": _create_recall, "f1": _create_f1, "average_precision": _create_average_precision}
