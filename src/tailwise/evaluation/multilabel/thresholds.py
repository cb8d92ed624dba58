"""Fitting each label's threshold to held-out outputs, for the user's goal and minimum recalls."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tailwise.config.decision import DecisionConfig
from tailwise.evaluation.limits import list_error_limits
from tailwise.evaluation.multilabel.calibration import compute_log_odds, compute_sigmoid
from tailwise.evaluation.outputs import CalibratedOutputs

_F1_PROBABILITY_RANGE = (0.1, 0.5)
"""For calibrated probabilities, the best threshold is half the best F1, so at most 0.5. The lower bound is for a label
that the model cannot find, whose F1 is highest if every image gets it."""


def fit_thresholds(config: DecisionConfig, classes: Sequence[str], outputs: CalibratedOutputs) -> np.ndarray:
    """Return the calibrated logit above which each label is given."""
    if config.goal == "f1":
        thresholds = np.array([_fit_f1_threshold(outputs.select_label(index)) for index in range(len(classes))])
    else:
        thresholds = -compute_log_odds(outputs.log_prior) * (config.goal == "accuracy")
    for limit in list_error_limits(config, classes):
        binary = outputs.select_label(limit.class_index)
        max_threshold = -replace(limit, class_index=1).fit_threshold(-binary.logits[binary.labels == 1, 1], binary)
        thresholds[limit.class_index] = min(thresholds[limit.class_index], max_threshold)
    return thresholds


def _fit_f1_threshold(binary: CalibratedOutputs) -> float:
    """Return the threshold that maximises one label's F1.

    A rare label has too few positives to settle it, so the targets are the mean of the labels and the probabilities.
    """
    prior_log_odds = binary.log_prior[1] - binary.log_prior[0]
    low, high = compute_log_odds(np.log(_F1_PROBABILITY_RANGE))
    if not binary.labels.any():
        return float(high - prior_log_odds)
    order = np.argsort(-binary.logits[:, 1], kind="stable")
    log_odds, weights = binary.logits[order, 1] + prior_log_odds, binary.weights[order]
    true_positives = (weights * (binary.labels[order] + compute_sigmoid(log_odds)) / 2).cumsum()
    best_index = np.argmax(true_positives / (weights.cumsum() + true_positives[-1]))
    midpoint = (log_odds[best_index] + np.append(log_odds, -np.inf)[best_index + 1]) / 2
    return float(np.clip(midpoint, low, high) - prior_log_odds)
