"""Comparing hyperparameters on held-out logits."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tailwise.evaluation.calibration import Calibration
from tailwise.tasks.base import Task


@dataclass
class Trial:
    """The held-out logits and scores of one candidate."""

    alpha: float
    logits: np.ndarray
    calibration: Calibration
    losses: np.ndarray
    """Each example's calibrated log loss, with classes weighted by the square root of their size. This has far less
    variance than recall."""
    score: float
    """The task's validation score of the calibrated logits."""
    score_name: str

    @property
    def loss(self) -> float:
        """The mean of `losses`."""
        return float(self.losses.mean())

    @property
    def summary(self) -> dict[str, float]:
        """The trial as an entry of metrics.json."""
        return {"alpha": self.alpha, "log_loss": self.loss, self.score_name: self.score}


def evaluate_trial(
    task: Task, alpha: float, logits: np.ndarray, labels: np.ndarray, class_counts: np.ndarray, residual_prior: float
) -> Trial:
    """Calibrate and score held-out `logits` (examples, classes). `class_counts` are those of the training set."""
    calibration = task.fit_calibration(logits, labels, class_counts, residual_prior)
    calibrated = calibration.compute_calibrated_logits(logits, class_counts)
    losses, score = (
        task.compute_log_losses(labels, calibrated, class_counts),
        task.compute_validation_score(labels, calibrated),
    )
    return Trial(alpha, logits, calibration, losses, score, task.score_name)


def select_nested_logits(
    trials: list[Trial], folds: np.ndarray, compute_cost: Callable[[Trial, np.ndarray], float]
) -> tuple[int, np.ndarray]:
    """Return the index of the best trial, and out-of-fold logits that the selection does not bias.

    Each fold's logits come from the trial that is best on the other folds, rescaled to the best trial's temperature.
    `compute_cost` takes a trial and a mask of the examples to evaluate.
    """

    def select_trial(mask: np.ndarray) -> int:
        return int(np.argmin([compute_cost(trial, mask) for trial in trials])) if mask.any() else 0

    best_index = select_trial(np.ones(len(folds), bool))
    logits, temperature = trials[best_index].logits.copy(), trials[best_index].calibration.temperature
    for fold in np.unique(folds):
        in_fold = folds == fold
        selected = trials[select_trial(~in_fold)]
        logits[in_fold] = selected.logits[in_fold] * temperature / selected.calibration.temperature
    return best_index, logits
