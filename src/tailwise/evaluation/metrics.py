"""Multiclass metrics, each with a 95% confidence interval."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tailwise.evaluation.intervals import (
    compute_mean_interval,
    compute_proportion_interval,
    divide_or_nan,
    estimate_proportions,
    estimate_variance_inflation,
)

_CALIBRATION_BIN_COUNT = 15
_SIZE_GROUPS = ("many", "medium", "few")


def compute_recalls(labels: np.ndarray, predicted: np.ndarray, class_count: int) -> np.ndarray:
    """Return each class's recall, or NaN for a class without examples."""
    hits = np.bincount(labels, labels == predicted, class_count)
    return divide_or_nan(hits, np.bincount(labels, minlength=class_count))


def compute_balanced_accuracy(labels: np.ndarray, predicted: np.ndarray) -> float:
    """Return the mean recall over the classes that occur in `labels`."""
    return float(np.nanmean(compute_recalls(labels, predicted, 0)))


def compute_metrics(
    labels: np.ndarray,
    predicted: np.ndarray,
    probabilities: np.ndarray,
    classes: Sequence[str],
    train_counts: np.ndarray,
    weights: np.ndarray | None = None,
    groups: np.ndarray | None = None,
) -> dict[str, Any]:
    """Return the metrics of `evaluate --json`. `probabilities` is (examples, classes).

    `weights` are importance weights for another class mix. Examples with one value in `groups` may be correlated.
    """
    class_count, is_correct = len(classes), labels == predicted
    weights = np.ones(len(labels)) if weights is None else weights
    groups = np.arange(len(labels)) if groups is None else groups
    support = np.bincount(labels, minlength=class_count)
    is_present = support > 0
    recall, recall_intervals = estimate_proportions(labels, is_correct, weights, groups, class_count)
    f1, f1_intervals = _estimate_f1(labels, predicted, weights, groups, class_count)
    per_class = {
        "recall": (recall, recall_intervals),
        "precision": estimate_proportions(predicted, is_correct, weights, groups, class_count),
        "f1": (np.where(is_present, f1, np.nan), f1_intervals),
        "average_precision": _estimate_average_precision(labels, probabilities, weights, groups),
    }
    inflation = estimate_variance_inflation(labels, is_correct, groups)

    def estimate_mean_recall(mask: np.ndarray) -> dict[str, Any]:
        return {
            "balanced_accuracy": float(recall[mask].mean()),
            "balanced_accuracy_interval": compute_mean_interval(recall[mask], recall_intervals[mask], inflation),
        }

    size_groups = (train_counts <= 100).astype(int) + (train_counts < 20)
    size_masks = {name: is_present & (size_groups == index) for index, name in enumerate(_SIZE_GROUPS)}
    accuracy = estimate_proportions(np.zeros_like(labels), is_correct, weights, groups, 1)
    return {
        "images": len(labels),
        **estimate_mean_recall(is_present),
        "macro_f1": float(f1[is_present].mean()),
        # One error moves the F1 of two classes.
        "macro_f1_interval": compute_mean_interval(f1[is_present], f1_intervals[is_present], 2 * inflation),
        **select_estimates({"accuracy": accuracy}, 0),
        **estimate_calibration_error(probabilities.max(1), probabilities.argmax(1) == labels, weights, groups),
        "groups": {
            name: {**estimate_mean_recall(mask), "classes": int(mask.sum())} if mask.any() else None
            for name, mask in size_masks.items()
        },
        "classes": {
            name: select_estimates(per_class, index)
            | {"support": int(support[index]), "train_images": int(train_counts[index])}
            for index, name in enumerate(classes)
        },
        "confusion": _count_confusions(labels, predicted, classes),
    }


def compute_fault_rates(
    labels: np.ndarray,
    predicted: np.ndarray,
    normal_index: int | None,
    weights: np.ndarray,
    groups: np.ndarray | None = None,
) -> dict[str, Any] | None:
    """Return the rates of false alarms and missed faults, where every class but `normal_index` is a fault."""
    if normal_index is None:
        return None
    groups = np.arange(len(labels)) if groups is None else groups
    is_fault = labels != normal_index
    rates = estimate_proportions(is_fault.astype(int), is_fault != (predicted != normal_index), weights, groups, 2)
    return select_estimates({"false_alarms": rates}, 0) | select_estimates({"missed": rates}, 1)


def select_estimates(estimates: Mapping[str, tuple[np.ndarray, np.ndarray]], index: int) -> dict[str, Any]:
    """Return `name` and `name_interval` for one class of each estimate, with None in place of NaN."""
    selected: dict[str, Any] = {}
    for name, (values, intervals) in estimates.items():
        is_defined = not np.isnan(values[index])
        selected[name] = float(values[index]) if is_defined else None
        selected[f"{name}_interval"] = intervals[index].tolist() if is_defined else None
    return selected


def _count_confusions(labels: np.ndarray, predicted: np.ndarray, classes: Sequence[str]) -> dict[str, dict[str, int]]:
    cells, counts = np.unique(np.column_stack([labels, predicted]), axis=0, return_counts=True)
    confusion: dict[str, dict[str, int]] = {name: {} for name in classes}
    for (label, prediction), count in zip(cells.tolist(), counts.tolist(), strict=True):
        confusion[classes[label]][classes[prediction]] = count
    return confusion


def _estimate_f1(
    labels: np.ndarray, predicted: np.ndarray, weights: np.ndarray, groups: np.ndarray, class_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each class's F1 and interval, through the Jaccard index J, a proportion: F1 = 2J / (1 + J)."""
    error_indices = np.flatnonzero(labels != predicted)
    keys, indices = np.append(labels, predicted[error_indices]), np.append(np.arange(len(labels)), error_indices)
    is_correct = (labels == predicted)[indices]
    jaccard, intervals = estimate_proportions(keys, is_correct, weights[indices], groups[indices], class_count)
    return 2 * jaccard / (1 + jaccard), 2 * intervals / (1 + intervals)


def _estimate_average_precision(
    labels: np.ndarray, probabilities: np.ndarray, weights: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each class's average precision, and a binomial interval over the class's number of groups."""
    group_counts = np.bincount(np.unique(np.column_stack([labels, groups]), axis=0)[:, 0], None, probabilities.shape[1])
    values = np.full(len(group_counts), np.nan)
    for index in np.flatnonzero(group_counts):
        curve = compute_precision_recall_curve(labels == index, probabilities[:, index], weights)
        values[index] = compute_average_precision(*curve)
    return values, compute_proportion_interval(values, group_counts)


def compute_precision_recall_curve(
    is_positive: np.ndarray, scores: np.ndarray, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the recall and the precision at each distinct score, from the highest down."""
    # scikit-learn's function gives the same, but importing it would double the time of `decide`.
    order, weights = np.argsort(-scores, kind="stable"), np.ones(len(scores)) if weights is None else weights
    ends = np.append(np.flatnonzero(np.diff(scores[order])), len(order) - 1)
    true_positives, positives = (weights * is_positive)[order].cumsum()[ends], weights[order].cumsum()[ends]
    return true_positives / true_positives[-1], true_positives / positives


def compute_average_precision(recalls: np.ndarray, precisions: np.ndarray) -> float:
    """Return the mean of a curve's precisions, each weighted by its increase in recall."""
    return float(min(1, np.diff(recalls, prepend=0) @ precisions))


def estimate_calibration_error(
    confidence: np.ndarray, is_correct: np.ndarray, weights: np.ndarray, groups: np.ndarray
) -> dict[str, Any]:
    """Return the expected calibration error of `confidence`, its interval, and the reliability curve."""
    bin_count = _CALIBRATION_BIN_COUNT
    bins = np.clip(np.ceil(confidence * bin_count).astype(int) - 1, 0, bin_count - 1)
    fractions = weights / weights.sum()
    residuals = fractions * (is_correct - confidence)
    ece = float(np.abs(np.bincount(bins, residuals, bin_count)).sum())
    # The measured error differs from the true one by at most the sum of the bins' absolute sampling errors.
    cells, cell_indices = np.unique(groups.astype(np.int64) * bin_count + bins, return_inverse=True)
    variances = np.maximum(
        np.bincount(cells % bin_count, np.bincount(cell_indices, residuals) ** 2, bin_count),
        np.bincount(bins, fractions**2 * confidence * (1 - confidence), bin_count),
    )
    simulated_errors = np.abs(np.random.default_rng(0).normal(size=(2000, bin_count))) @ np.sqrt(variances)
    half_width = float(np.quantile(simulated_errors, 0.95))
    return {
        "ece": ece,
        "ece_interval": [max(0.0, ece - half_width), min(1.0, ece + half_width)],
        "reliability": [
            {
                "confidence": float(np.average(confidence[mask], weights=weights[mask])),
                "accuracy": float(np.average(is_correct[mask], weights=weights[mask])),
                "images": int(mask.sum()),
            }
            for mask in (bins == index for index in np.unique(bins))
        ],
    }
