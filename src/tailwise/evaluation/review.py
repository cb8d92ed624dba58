"""The review mark: which predictions a person should check, and why."""

from dataclasses import dataclass

import numpy as np

from tailwise.evaluation.decision_rule import FINITE_INFINITY

_MIN_CONFIDENCE = 0.1


@dataclass(frozen=True, kw_only=True)
class ReviewRule:
    """Thresholds past which a prediction is marked. The defaults mark nothing."""

    max_novelty: float = FINITE_INFINITY
    min_confidence: float = 0.0
    min_margin: float = -FINITE_INFINITY

    def find_reasons(self, novelty: np.ndarray, confidence: np.ndarray, margins: np.ndarray) -> np.ndarray:
        """Return each image's first applicable review reason, or an empty string."""
        conditions = [novelty > self.max_novelty, confidence < self.min_confidence, margins < self.min_margin]
        return np.select(conditions, ["unfamiliar image", "low confidence", "close call"], "")


def fit_review_rule(
    review_share: float, novelty: np.ndarray, confidence: np.ndarray, margins: np.ndarray, weights: np.ndarray
) -> ReviewRule:
    """Return thresholds that mark `review_share` of new images on average, from held-out values.

    Half of the share goes to the most novel images. A label with a probability under 10% is always marked, and what
    remains of the share goes to the smallest margins.
    """
    if not review_share:
        return ReviewRule()
    if len(novelty) < 2:
        return ReviewRule(min_confidence=_MIN_CONFIDENCE)
    max_novelty = _estimate_upper_quantile(novelty, weights, review_share / 2)
    is_novel, is_unlikely = novelty > max_novelty, confidence < _MIN_CONFIDENCE
    marked_share = review_share / 2 + np.average(is_unlikely & ~is_novel, weights=weights)
    is_unmarked, min_margin = ~is_novel & ~is_unlikely, 0.0
    if marked_share < review_share and is_unmarked.any():
        values, positions = _compute_plotting_positions(margins[is_unmarked], weights[is_unmarked])
        remaining_share = (review_share - marked_share) / (1 - marked_share)
        min_margin = float(np.interp(remaining_share, np.append(0, positions), np.append(0, values)))
    return ReviewRule(max_novelty=max_novelty, min_confidence=_MIN_CONFIDENCE, min_margin=min_margin)


def _estimate_upper_quantile(values: np.ndarray, weights: np.ndarray, tail_share: float) -> float:
    """Return the value that `tail_share` of new values exceed. Past the largest one, the tail is exponential."""
    negated, positions = _compute_plotting_positions(-values, weights)
    tail_size = max(1, len(values) // 4)
    tail_scale = negated[tail_size] - negated[:tail_size].mean()
    extrapolation = tail_scale * max(0, np.log(positions[0] / tail_share))
    return float(extrapolation - np.interp(tail_share, positions, negated))


def _compute_plotting_positions(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted values, and the expected fraction of new values below each: k / (n + 1), unweighted."""
    order = np.argsort(values)
    return values[order], weights[order].cumsum() / (weights.sum() + weights.mean())
