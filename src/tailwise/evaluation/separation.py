"""How well held-out logits separate each class from the one that it is most confused with."""

from typing import NamedTuple

import numpy as np

from tailwise.evaluation.calibration import log_softmax

_MIN_CLASS_SIZE = 8


class Separation(NamedTuple):
    """The area under the ROC curve between two classes, or between a label's presence and its absence."""

    auroc: float
    classes: tuple[int, ...]


def measure_separations(problems: list[tuple[np.ndarray, np.ndarray]], class_count: int) -> list[Separation]:
    """Return the separations, lowest first, for the result of `Task.split_problems`. Small classes are skipped."""
    separations = set()
    for index, (logits, outcomes) in enumerate(problems):
        counts = np.bincount(outcomes[outcomes >= 0], minlength=logits.shape[1])
        large = np.flatnonzero(counts >= _MIN_CLASS_SIZE).tolist()
        for outcome in large if len(large) > 1 else ():
            mean_probabilities = np.exp(log_softmax(logits[outcomes == outcome])).mean(0)
            mean_probabilities[outcome] = -1
            first, second = sorted((outcome, large[mean_probabilities[large].argmax()]))
            scores = logits[:, second] - logits[:, first]
            auroc = _compute_auroc(scores[outcomes == second], scores[outcomes == first])
            separations.add(Separation(auroc, (index,) if len(problems) == class_count else (first, second)))
    return sorted(separations)


def _compute_auroc(positives: np.ndarray, negatives: np.ndarray) -> float:
    """A tie counts half. scikit-learn's would add a second of imports."""
    ranks = [np.sort(negatives).searchsorted(positives, side) for side in ("left", "right")]  # type: ignore[call-overload]
    return float(np.mean(ranks) / len(negatives))
