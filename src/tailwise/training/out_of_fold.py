"""Putting the out-of-fold logits of auxiliary models on the scale of the final model's logits."""

import numpy as np

from tailwise.training.examples import Examples
from tailwise.training.result import TrainingResult


def calibrate_logits(logits: np.ndarray, held_out: Examples, class_counts: np.ndarray, prior: float) -> np.ndarray:
    """Return the `logits` of `held_out`, calibrated on its labels. Rows of NaN stay NaN.

    `class_counts` and `prior` are the model's training class sizes and its expected residual prior.
    """
    is_scored = np.isfinite(logits).all(1)
    calibration = held_out.task.fit_calibration(logits[is_scored], held_out.labels[is_scored], class_counts, prior)
    return calibration.compute_calibrated_logits(logits, class_counts)


def invert_calibration(calibrated: np.ndarray, result: TrainingResult) -> np.ndarray:
    """Return the logits that the calibration of `result`, which is affine in each class, maps to `calibrated`."""
    examples, counts = result.validation_examples, result.class_counts
    calibration = examples.task.fit_calibration(
        result.validation_logits, examples.labels, counts, result.residual_prior
    )
    at_zero, at_one = calibration.compute_calibrated_logits(np.outer([0.0, 1.0], np.ones(len(counts))), counts)
    return ((calibrated - at_zero) / (at_one - at_zero)).astype(np.float32)
