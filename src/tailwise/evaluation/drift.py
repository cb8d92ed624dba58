"""Drift: whether a batch of images differs from the held-out images in more than its class mix.

Each feature of an image becomes a normal score, by its rank among the held-out images. The batch's mean score is
compared with the mean that its estimated class mix predicts. The null hypothesis allows a small difference, since any
two real samples differ a little, and a large enough batch would otherwise always count as drift.
"""

from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from tailwise.evaluation.image_statistics import STATISTICS

SIGNIFICANCE_LEVEL = 0.05
_MIN_IMAGE_COUNT = 10
_MIN_TAIL_IMAGE_COUNT = 3
_MAX_REASON_COUNT = 3
_NORMAL = NormalDist()


class _Test(NamedTuple):
    """The test of one score. A direction without a description is never drift."""

    lower_description: str | None
    higher_description: str | None
    tolerance: float = 0.5
    """In standard deviations of the held-out images. Photographs by other people differ by about a third of one."""


_UNFAMILIAR = "less like any known class (a new class, product or scene)"
_MODEL_TESTS = (_Test(None, _UNFAMILIAR, 0.4), _Test("harder to classify", None, 0.3))
"""Of the novelty and of the confidence."""
_TAIL_TEST, _TAIL_SHARES = _Test(None, _UNFAMILIAR, 0.15), (0.05, 0.01)
"""Of the share of the most novel images, which shows a new class that is too rare to move the mean."""
_OUTLIER_TEST = _Test(None, "more often extreme in exposure, focus or colour")


@dataclass(frozen=True)
class Drift:
    """The result of a drift test. `reason` is empty unless drift is `detected`."""

    detected: bool = False
    p_value: float = 1.0
    reason: str = ""


class _RankTransform:
    """Maps each column's values to normal scores, by their mid-ranks among reference values."""

    def __init__(self, references: np.ndarray) -> None:
        self._sorted_columns = np.sort(references.astype(np.float32).T)
        step_count = 2 * len(references) + 2
        self._scores = np.array([_NORMAL.inv_cdf(step / step_count) for step in range(1, step_count)])

    def compute_scores(self, values: np.ndarray) -> np.ndarray:
        ranks = [
            references.searchsorted(column, "left") + references.searchsorted(column, "right")
            for references, column in zip(self._sorted_columns, values.astype(np.float32).T, strict=True)
        ]
        return self._scores[np.array(ranks).T]


class DriftDetector:
    """Tests batches against held-out images.

    `features` is (images, columns): novelty, confidence, and either all of `STATISTICS` or none.
    `indicators` is (images, classes), with 1 where an image has the class.
    """

    def __init__(self, features: np.ndarray, indicators: np.ndarray, groups: np.ndarray) -> None:
        self._transform, self._held_out_count = _RankTransform(features), len(features)
        self._tail_shares = np.array(
            [share for share in _TAIL_SHARES if share * len(features) >= _MIN_TAIL_IMAGE_COUNT]
        )
        self._tests = [*[_TAIL_TEST] * len(self._tail_shares), *_MODEL_TESTS]
        self._outlier_transform = None
        if features.shape[1] > 2:
            self._tests += [*(_Test(lower, higher) for lower, higher in STATISTICS.values()), _OUTLIER_TEST]
            self._outlier_transform = _RankTransform(_find_extremes(self._transform.compute_scores(features)))
        # A ridge regression of the scores on the classes. A class with few images is shrunk to the overall mean.
        self._inputs = np.column_stack([np.ones(len(features)), indicators])
        _, singular_values, self._basis = np.linalg.svd(self._inputs, full_matrices=False)
        self._shrunk_basis = self._basis.T * (singular_values**2 / (singular_values**2 + 1))
        scores = self.compute_scores(features)
        self._coefficients = self._solve_ridge(self._inputs.T @ scores)
        self._residuals = scores - self._inputs @ self._coefficients
        self._group_indices = np.unique(groups, return_inverse=True)[1]

    def compute_scores(self, features: np.ndarray) -> np.ndarray:
        """Return (images, tests): scores with a mean near 0 and a variance near 1 on held-out images."""
        scores = self._transform.compute_scores(features)
        shares = self._tail_shares
        is_novel = scores[:, :1] > [-_NORMAL.inv_cdf(share) for share in shares]
        columns = [(is_novel - shares) / np.sqrt(shares * (1 - shares)), scores]
        if self._outlier_transform:
            columns.append(self._outlier_transform.compute_scores(_find_extremes(scores)))
        return np.hstack(columns)

    def detect_drift(self, image_count: int, score_sums: np.ndarray, frequencies: np.ndarray) -> Drift:
        """Test a batch, from the sums of its `compute_scores` and the estimated fraction of it with each class."""
        if min(image_count, self._held_out_count) < _MIN_IMAGE_COUNT:
            return Drift()
        shifts, errors = self._compute_shifts(image_count, score_sums, frequencies)
        test_count = sum(bool(test.lower_description) + bool(test.higher_description) for test in self._tests)
        z_scores: dict[str, float] = {}
        for test, shift, error in zip(self._tests, shifts.tolist(), errors.tolist(), strict=True):
            if description := test.higher_description if shift > 0 else test.lower_description:
                z_score = (abs(shift) - test.tolerance) / error
                z_scores[description] = max(z_score, z_scores.get(description, z_score))
        # With Bonferroni's correction.
        p_values = {text: min(1.0, test_count * _NORMAL.cdf(-z_score)) for text, z_score in z_scores.items()}
        reasons = [text for text, p_value in p_values.items() if p_value < SIGNIFICANCE_LEVEL]
        reasons.sort(key=lambda text: (text == _OUTLIER_TEST.higher_description, -z_scores[text]))
        reason = f"Compared with training, the images are {'; '.join(reasons[:_MAX_REASON_COUNT])}."
        return Drift(bool(reasons), min(p_values.values(), default=1.0), reason if reasons else "")

    def _solve_ridge(self, values: np.ndarray) -> np.ndarray:
        """Return (XᵀX + I)⁻¹ `values` for the inputs X, without a matrix of classes × classes."""
        return values - self._shrunk_basis @ (self._basis @ values)

    def _compute_shifts(
        self, image_count: int, score_sums: np.ndarray, frequencies: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each mean score less the one that the class mix predicts, and its standard error."""
        inputs = np.append(1, frequencies)
        solution = self._solve_ridge(inputs)
        group_sums = np.zeros((self._group_indices.max() + 1, len(score_sums)))
        np.add.at(group_sums, self._group_indices, (self._inputs @ solution)[:, None] * self._residuals)
        # The cluster-robust variance is too small for a class with few images, and the model-based one for clusters.
        held_out_variances = np.maximum((group_sums**2).sum(0), inputs @ solution)
        return score_sums / image_count - inputs @ self._coefficients, np.sqrt(held_out_variances + 1 / image_count)


def _find_extremes(scores: np.ndarray) -> np.ndarray:
    """Return (images, 1): the largest absolute score among the image statistics."""
    return np.abs(scores[:, 2:]).max(1, keepdims=True)
