"""Limits on error rates that hold on new images at a confidence level.

A threshold is an order statistic of the held-out scores: the most lenient one whose one-sided Clopper–Pearson bound
is within the limit. That needs no assumption about the scores' distribution. A group of related images counts as one
observation, and several limits share the error probability equally (Bonferroni).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tailwise.config.decision import DecisionConfig
from tailwise.evaluation.intervals import compute_upper_bound, count_independent_units
from tailwise.evaluation.outputs import CalibratedOutputs
from tailwise.utils.errors import InputError

_MIN_SAFETY_MARGIN = 0.01
"""In log odds. It keeps tied images, such as blank tiles, on one side of a threshold under float32 rounding."""
_NEGLIGIBLE_ERROR_COUNT = 0.25
"""The fraction of one group that may be wrong under any limit, so that one mislabelled image of a large group does
not set the threshold."""


@dataclass(frozen=True)
class ErrorLimit:
    """An upper limit on the error rate of some images: those of one class, or all faults."""

    option: Literal["min_recall", "max_missed", "max_false_alarms"]
    class_index: int
    """The class of `min_recall`, or else the normal class."""
    class_name: str
    max_error_rate: float
    confidence: float

    def format_option(self) -> str:
        """Return the command-line options that set this limit."""
        if self.option == "min_recall":
            return f"--min-recall {self.class_name}={1 - self.max_error_rate:g}"
        return f"--normal {self.class_name} --{self.option.replace('_', '-')} {self.max_error_rate:g}"

    def select_images(self, labels: np.ndarray) -> np.ndarray:
        """Return the mask of the labels that this limit is about."""
        return (labels == self.class_index) != (self.option == "max_missed")

    def fit_threshold(self, scores: np.ndarray, outputs: CalibratedOutputs) -> float:
        """Return the lowest threshold that keeps the limit, where a selected image is an error if it scores higher.

        `scores` has one value for each selected image. If no threshold supports the limit, the strictest is used.
        """
        if not len(scores):
            subject = "a fault" if self.option == "max_missed" else f"the class {self.class_name}"
            raise InputError(f"{self.option} cannot be set: no image of {subject} was held out. Add more images.")
        order = np.argsort(-scores)
        weights = outputs.weights[self.select_images(outputs.labels)][order]
        error_rates = (weights.cumsum() - weights) / weights.sum()
        negligible_rate = min(_NEGLIGIBLE_ERROR_COUNT / self._count_units(outputs), self.max_error_rate / 2)
        is_allowed = (self._compute_bound(error_rates, outputs) <= self.max_error_rate) | (
            error_rates <= negligible_rate
        )
        return float(scores[order][is_allowed][-1]) + max(_MIN_SAFETY_MARGIN, outputs.logit_error)

    def summarize_support(
        self, outputs: CalibratedOutputs, predicted: np.ndarray, cross_fitted: np.ndarray
    ) -> dict[str, Any]:
        """Return what the held-out images show about this limit, as an entry of `limits` in metrics.json.

        `predicted` are the labels of the rule itself, and `cross_fitted` those of rules fitted without each image.
        """
        mask = self.select_images(outputs.labels)
        fitted_rate, estimated_rate = (
            float(np.average(~self.select_images(labels[mask]), weights=outputs.weights[mask]))
            for labels in (predicted, cross_fitted)
        )
        bound, unit_count = (
            max(float(self._compute_bound(fitted_rate, outputs)), estimated_rate),
            self._count_units(outputs),
        )
        required_count = math.ceil(math.log(1 - self.confidence) / math.log(1 - self.max_error_rate))
        rates = {"requested": self.max_error_rate, "supported": bound, "estimate": estimated_rate}
        return {
            "option": self.option,
            "class": self.class_name,
            **{name: round(1 - rate if self.option == "min_recall" else rate, 12) for name, rate in rates.items()},
            "is_met": bound <= self.max_error_rate,
            "images": int(mask.sum()),
            "independent_images": round(unit_count, 1),
            "required_images": required_count,
            "missing_images": max(0, math.ceil(required_count - unit_count - 1e-6)),
            "unvalidated_share": self._compute_unvalidated_share(outputs),
        }

    def _compute_bound(self, error_rates: np.ndarray | float, outputs: CalibratedOutputs) -> np.ndarray:
        """Return the upper confidence bound of the true error rate, for these rates on the held-out images."""
        unit_count, unvalidated_share = self._count_units(outputs), self._compute_unvalidated_share(outputs)
        bound = compute_upper_bound(error_rates * unit_count, unit_count, self.confidence)
        return unvalidated_share + (1 - unvalidated_share) * bound

    def _count_units(self, outputs: CalibratedOutputs) -> float:
        mask = self.select_images(outputs.labels)
        return count_independent_units(outputs.weights[mask], outputs.groups[mask])

    def _compute_unvalidated_share(self, outputs: CalibratedOutputs) -> float:
        """Return the expected fraction of the selected images in classes with no held-out image. All may be errors."""
        class_indices = np.arange(len(outputs.log_prior))
        shares = np.exp(outputs.log_prior) * self.select_images(class_indices)
        return float(shares[~np.isin(class_indices, outputs.labels)].sum() / shares.sum())


def list_error_limits(config: DecisionConfig, classes: Sequence[str]) -> list[ErrorLimit]:
    """Return the limits that `config` asks for, each at the confidence level that makes them hold together."""
    if name := config.normal:
        if config.max_missed is not None:
            return [ErrorLimit("max_missed", classes.index(name), name, config.max_missed, config.confidence)]
        assert config.max_false_alarms is not None
        return [ErrorLimit("max_false_alarms", classes.index(name), name, config.max_false_alarms, config.confidence)]
    confidence = 1 - (1 - config.confidence) / max(1, len(config.min_recall))
    return [
        ErrorLimit("min_recall", classes.index(name), name, 1 - recall, confidence)
        for name, recall in config.min_recall.items()
    ]
