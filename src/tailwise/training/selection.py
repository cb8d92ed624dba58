"""Comparing trained models by their validation outputs."""

from typing import NamedTuple

import numpy as np

from tailwise.training.out_of_fold import calibrate_logits
from tailwise.training.result import TrainingResult

_MIN_COMPARED_GROUP_COUNT = 10


class Comparison(NamedTuple):
    """The validation scores of a candidate and a baseline on the same examples."""

    score: float
    baseline_score: float
    is_clearly_better: bool
    """Whether the candidate has the higher score, and a log loss that is lower by two standard errors."""


def compute_score_and_error(result: TrainingResult) -> tuple[float, float]:
    """Return the validation score of the calibrated logits, and its standard error."""
    task, labels = result.validation_examples.task, result.validation_examples.labels
    if not len(labels):
        return 0, 1
    logits = calibrate_validation_logits(result)
    return task.compute_validation_score(labels, logits), task.compute_score_error(labels, logits)


def compare_on_shared_examples(candidate: TrainingResult, baseline: TrainingResult) -> Comparison:
    """Compare two results on the examples that both validated. Examples of one group count as one observation."""
    _, *indices = np.intersect1d(
        candidate.validation_examples.row_indices, baseline.validation_examples.row_indices, return_indices=True
    )
    examples = candidate.validation_examples[indices[0]]
    if not len(examples):
        return Comparison(0, 0, False)
    task, scores, losses = examples.task, [], []
    for result, rows in zip((candidate, baseline), indices, strict=True):
        logits = calibrate_validation_logits(result)[rows]
        scores.append(task.compute_validation_score(examples.labels, logits))
        losses.append(task.compute_log_losses(examples.labels, logits, baseline.class_counts))
    gains = np.bincount(np.unique(examples.groups, return_inverse=True)[1], losses[1] - losses[0])
    has_lower_loss = (
        len(gains) >= _MIN_COMPARED_GROUP_COUNT and gains.mean() > 2 * gains.std(ddof=1) / len(gains) ** 0.5
    )
    return Comparison(scores[0], scores[1], bool(has_lower_loss and scores[0] > scores[1]))


def calibrate_validation_logits(result: TrainingResult) -> np.ndarray:
    """Return the validation logits of `result`, calibrated on themselves."""
    return calibrate_logits(
        result.validation_logits, result.validation_examples, result.class_counts, result.residual_prior
    )
