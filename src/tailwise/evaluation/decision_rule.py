"""The decision rule: from calibrated logits to labels. It never changes a probability."""

from dataclasses import dataclass

import numpy as np

FINITE_INFINITY = 1e30
"""Stands for infinity in JSON and in float32 graphs."""


@dataclass(frozen=True, kw_only=True)
class DecisionRule:
    """label = argmax(calibrated logits + offsets), after an optional threshold between normal and fault."""

    offsets: list[float]
    normal_index: int | None = None
    fault_threshold: float = 0.0
    """With `normal_index`, an image is a fault if and only if the log odds of a fault exceed this."""

    def predict_labels(self, logits: np.ndarray, log_prior: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each image's class index, and its margin: the distance to a decision boundary, in log odds."""
        scores = logits + np.array(self.offsets)
        if self.normal_index is not None:
            scores[:, self.normal_index] = -FINITE_INFINITY
        top_two = np.partition(scores, -2, axis=1)[:, -2:]
        labels, margins = scores.argmax(1), top_two[:, 1] - top_two[:, 0]
        if self.normal_index is None:
            return labels, margins
        excess = compute_fault_log_odds(logits, log_prior, self.normal_index) - self.fault_threshold
        is_fault = excess > 0
        return np.where(is_fault, labels, self.normal_index), np.where(is_fault, np.minimum(excess, margins), -excess)


def compute_fault_log_odds(logits: np.ndarray, log_prior: np.ndarray, normal_index: int) -> np.ndarray:
    """Return log(P(any other class) / P(normal class)) for each row of calibrated `logits`."""
    scores = logits + log_prior
    return np.logaddexp.reduce(np.delete(scores, normal_index, 1), axis=1) - scores[:, normal_index]


def compute_class_deficits(scores: np.ndarray, class_index: int) -> np.ndarray:
    """Return by how much each row's best other class outscores `class_index`. It is negative where that class wins."""
    return np.delete(scores, class_index, 1).max(1) - scores[:, class_index]
