"""Multi-label metrics, each with a 95% confidence interval. Uncertain entries count in none of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tailwise.evaluation.intervals import compute_mean_interval, compute_proportion_interval, estimate_proportions
from tailwise.evaluation.metrics import (
    compute_average_precision,
    compute_precision_recall_curve,
    estimate_calibration_error,
    select_estimates,
)
from tailwise.evaluation.multilabel.calibration import compute_log_odds, compute_sigmoid
from tailwise.evaluation.outputs import CalibratedOutputs

_CURVE_POINT_COUNT = 40
_MIN_CALIBRATION_PROBABILITY = 1 / 15
"""Below it lie nearly all entries of a rare label, whose tiny errors would hide those of the entries that matter."""


def compute_average_precisions(targets: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """Return each label's average precision, or NaN for a label without a positive."""
    values = np.full(logits.shape[1], np.nan)
    for index in np.flatnonzero((targets[:, : len(values)] == 1).any(0)):
        is_certain = targets[:, index] >= 0
        curve = compute_precision_recall_curve(targets[is_certain, index] == 1, logits[is_certain, index])
        values[index] = compute_average_precision(*curve)
    return values


def compute_multilabel_metrics(
    outputs: CalibratedOutputs,
    thresholds: np.ndarray,
    predicted: np.ndarray,
    classes: Sequence[str],
    weights: np.ndarray,
) -> dict[str, Any]:
    """Return the metrics of `evaluate --json`. `predicted` and `weights` are (images, classes).

    `classes` ends with any that the model was not trained on. It gives them the probability 0.
    """
    targets, groups, known_count = outputs.labels, outputs.groups, len(thresholds)
    prior_log_odds = compute_log_odds(outputs.log_prior)
    per_label = {}
    for index, name in enumerate(classes):
        mask, is_known = targets[:, index] >= 0, index < known_count
        scores = outputs.logits[mask, index] if is_known else np.zeros(mask.sum())
        per_label[name] = _compute_label_metrics(
            targets[mask, index] == 1, predicted[mask, index] == 1, scores, weights[mask, index], groups[mask]
        ) | {
            "threshold": float(compute_sigmoid(thresholds[index] + prior_log_odds[index])) if is_known else None,
            "uncertain": int((~mask).sum()),
            "train_images": int(outputs.train_counts[index]) if is_known else 0,
        }
    is_error = (targets >= 0) & (targets != predicted)
    rows, columns = np.nonzero(is_error | (targets == 1))
    micro_f1 = _estimate_f1(~is_error[rows, columns], weights[rows, columns], groups[rows])
    accuracy = _estimate_proportion(~is_error.any(1), np.ones(len(targets)), groups)
    probabilities, known_targets = compute_sigmoid(outputs.logits + prior_log_odds), targets[:, :known_count]
    entries = np.nonzero((probabilities > _MIN_CALIBRATION_PROBABILITY) & (known_targets >= 0))
    return {
        "images": len(targets),
        **_average_over_labels(per_label, "average_precision", "mean_average_precision"),
        **_average_over_labels(per_label, "f1", "macro_f1"),
        **select_estimates({"micro_f1": micro_f1, "accuracy": accuracy}, 0),
        **estimate_calibration_error(
            probabilities[entries], targets[entries] == 1, weights[entries], groups[entries[0]]
        ),
        "classes": per_label,
        "faults": None,
    }


def _compute_label_metrics(
    is_positive: np.ndarray, is_predicted: np.ndarray, scores: np.ndarray, weights: np.ndarray, groups: np.ndarray
) -> dict[str, Any]:
    is_correct, is_involved = is_positive == is_predicted, is_positive | is_predicted
    average_precision, points = np.full(1, np.nan), []
    if is_positive.any():
        recalls, precisions = compute_precision_recall_curve(is_positive, scores, weights)
        average_precision[0] = compute_average_precision(recalls, precisions)
        levels = np.linspace(0, 1, _CURVE_POINT_COUNT + 1)[1:] - 1e-9
        points = np.column_stack([recalls, precisions])[np.unique(np.searchsorted(recalls, levels))].round(4).tolist()
    positive_group_count = len(np.unique(groups[is_positive]))
    f1, f1_interval = _estimate_f1(is_correct[is_involved], weights[is_involved], groups[is_involved])
    estimates = {
        "average_precision": (average_precision, compute_proportion_interval(average_precision, positive_group_count)),
        "recall": _estimate_proportion(is_correct[is_positive], weights[is_positive], groups[is_positive]),
        "precision": _estimate_proportion(is_correct[is_predicted], weights[is_predicted], groups[is_predicted]),
        "f1": (np.where(is_positive.any(), f1, np.nan), f1_interval),
    }
    return select_estimates(estimates, 0) | {
        "support": int(is_positive.sum()),
        "missed": int((is_positive & ~is_correct).sum()),
        "false_alarms": int((is_predicted & ~is_correct).sum()),
        "precision_recall_curve": points,
    }


def _estimate_proportion(
    is_success: np.ndarray, weights: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    return estimate_proportions(np.zeros(len(is_success), np.int64), is_success, weights, groups, 1)


def _estimate_f1(is_correct: np.ndarray, weights: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return F1 = 2J / (1 + J), where J is the correct fraction of the entries that are positive or predicted."""
    jaccard, interval = _estimate_proportion(is_correct, weights, groups)
    return 2 * jaccard / (1 + jaccard), 2 * interval / (1 + interval)


def _average_over_labels(per_label: dict[str, dict[str, Any]], key: str, name: str) -> dict[str, Any]:
    """Return the mean of `key` over the labels with a positive, and its interval. Both are None if there is none."""
    present = [metrics for metrics in per_label.values() if metrics["support"]]
    if not present:
        return {name: None, f"{name}_interval": None}
    values, intervals = (np.array([metrics[field] for metrics in present]) for field in (key, f"{key}_interval"))
    return {name: float(values.mean()), f"{name}_interval": compute_mean_interval(values, intervals)}
