"""Fitting a decision rule to held-out outputs, for the user's goal and limits."""

from collections.abc import Sequence

import numpy as np

from tailwise.config.decision import DecisionConfig
from tailwise.evaluation.calibration import log_softmax
from tailwise.evaluation.decision_rule import DecisionRule, compute_class_deficits, compute_fault_log_odds
from tailwise.evaluation.limits import ErrorLimit, list_error_limits
from tailwise.evaluation.outputs import CalibratedOutputs
from tailwise.utils.errors import InputError, format_truncated_list

_MAX_TINY_CLASS_SIZE = 4
_FALSE_POSITIVE_RATE_PER_IMAGE = 0.0025
_MAX_RECALL_ITERATIONS = 100


def fit_decision_rule(config: DecisionConfig, classes: Sequence[str], outputs: CalibratedOutputs) -> DecisionRule:
    """Return the rule that maximises `config.goal` subject to its limits. Raise `InputError` if they conflict."""
    offsets = outputs.log_prior * (config.goal != "balanced")
    if len(outputs.labels):
        offsets = _cap_tiny_classes(_fit_f1_offsets(outputs) if config.goal == "f1" else offsets, outputs)
    limits = list_error_limits(config, classes)
    if not config.normal:
        return DecisionRule(offsets=_raise_to_min_recalls(offsets, limits, outputs).tolist())
    (limit,) = limits
    log_odds = compute_fault_log_odds(outputs.logits, outputs.log_prior, limit.class_index)
    sign = -1 if limit.option == "max_missed" else 1
    threshold = sign * limit.fit_threshold(sign * log_odds[limit.select_images(outputs.labels)], outputs)
    return DecisionRule(offsets=offsets.tolist(), normal_index=limit.class_index, fault_threshold=threshold)


def _cap_tiny_classes(offsets: np.ndarray, outputs: CalibratedOutputs) -> np.ndarray:
    """Lower the offsets of classes with under five images, so that each takes few held-out images of other classes.

    Removing the prior of a one-image class among 400 multiplies its odds by 400, on the evidence of that one image.
    The cap on its false positive rate is the larger of its training frequency and 0.25% for each training image.
    """
    capped, counts = offsets.copy(), outputs.train_counts
    if counts.max() <= _MAX_TINY_CLASS_SIZE:
        return capped
    is_tiny = counts <= _MAX_TINY_CLASS_SIZE
    scores = outputs.logits + offsets
    best_other_scores = scores[:, ~is_tiny].max(1)
    for index in np.flatnonzero(is_tiny):
        leads = np.sort((scores[:, index] - best_other_scores)[outputs.labels != index])[::-1]
        max_rate = counts[index] * max(1 / counts.sum(), _FALSE_POSITIVE_RATE_PER_IMAGE)
        if len(leads):
            # The k-th largest of n held-out leads is exceeded by a fraction k / (n + 1) of new images.
            capped[index] -= max(0.0, leads[max(0, int(max_rate * (len(leads) + 1)) - 1)] + 1e-3)
    return capped


def _raise_to_min_recalls(offsets: np.ndarray, limits: list[ErrorLimit], outputs: CalibratedOutputs) -> np.ndarray:
    """Raise the limited classes' offsets in turn until none needs more: raising one takes images from the others."""
    offsets = offsets.copy()
    for _ in range(_MAX_RECALL_ITERATIONS):
        previous = offsets.copy()
        for limit in limits:
            scores = outputs.logits[limit.select_images(outputs.labels)] + offsets
            deficits = compute_class_deficits(scores, limit.class_index)
            offsets[limit.class_index] += max(0.0, limit.fit_threshold(deficits, outputs))
        if np.abs(offsets - previous).max() < 1e-4:
            return offsets
    requested = format_truncated_list(limit.format_option() for limit in limits)
    raise InputError(f"This model cannot reach {requested} at the same time. Lower one, or --confidence.")


def _fit_f1_offsets(outputs: CalibratedOutputs) -> np.ndarray:
    """Return the multiple of the log prior that maximises macro F1.

    A rare class has too few labels to settle it, so the targets are the mean of the labels and the probabilities.
    """
    outputs = outputs.select_images(outputs.labels < len(outputs.log_prior))
    row_indices = np.arange(len(outputs.labels))
    soft_targets = np.exp(log_softmax(outputs.logits + outputs.log_prior)) / 2
    soft_targets[row_indices, outputs.labels] += 1 / 2
    support = outputs.weights @ soft_targets

    def compute_macro_f1(factor: float) -> float:
        predicted = (outputs.logits + factor * outputs.log_prior).argmax(1)
        true_positives = np.bincount(predicted, outputs.weights * soft_targets[row_indices, predicted], len(support))
        positives = np.bincount(predicted, outputs.weights, len(support))
        return float(np.mean(2 * true_positives / np.maximum(support + positives, 1e-12)))

    return max(np.linspace(0, 1.2, 13), key=compute_macro_f1) * outputs.log_prior
