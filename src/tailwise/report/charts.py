"""The report's charts, as data that a template draws in SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tailwise.artifacts.evaluator import Evaluator
from tailwise.evaluation.decision_rule import compute_fault_log_odds


class Point(NamedTuple):
    """A marker in data coordinates, with an optional tooltip and vertical interval. `radius` is in pixels."""

    x: float
    y: float
    title: str = ""
    interval: Sequence[float] | None = None
    is_highlighted: bool = False
    radius: float = 4


@dataclass
class Axis:
    """An axis that spans its first to its last tick."""

    label: str
    ticks: Sequence[float]
    tick_format: str = "{:,g}"
    is_logarithmic: bool = False

    def normalize_value(self, value: float) -> float:
        """Map a data value to [0, 1] along the axis."""
        transform = math.log if self.is_logarithmic else float
        low, high = transform(self.ticks[0]), transform(self.ticks[-1])
        return min(1, max(0, (transform(value) - low) / (high - low)))


@dataclass
class Chart:
    """A scatter plot with an optional polyline."""

    x: Axis
    y: Axis
    points: list[Point]
    line: list[Point] = field(default_factory=list)


def create_size_chart(scores: dict[str, Any], key: str, title: str) -> Chart:
    """Plot each scored class's score `key` against its number of training images."""
    points = [
        Point(entry["train_images"], value, f"{name[:80]}: {value:.0%}", entry[f"{key}_interval"], value < 0.5)
        for name, entry in scores["classes"].items()
        if (value := entry[key]) is not None and entry["train_images"]
    ]
    sizes, ticks = [point.x for point in points] or [1], [step * 10**power for power in range(13) for step in (1, 3)]
    first, last = np.searchsorted(ticks, [min(sizes), max(sizes)], side="right")
    size_axis = Axis("Training images", ticks[first - 1 : last + 1], "{:,}", is_logarithmic=True)
    return Chart(size_axis, _create_percent_axis(title), points)


def create_precision_recall_chart(entry: dict[str, Any]) -> Chart:
    """Plot one label's precision-recall curve, with a marker at the scores of its threshold."""
    line = [Point(*point) for point in entry["precision_recall_curve"]]
    # Each precision holds from the previous recall on, which makes the area the average precision.
    starts = [0, *(point.x for point in line[:-1])]
    steps = [corner for start, point in zip(starts, line, strict=True) for corner in (Point(start, point.y), point)]
    recall, precision, points = entry["recall"], entry["precision"], []
    if precision is not None:
        title = f"Recall {recall:.0%}, precision {precision:.0%}"
        points.append(Point(recall, precision, title, is_highlighted=True, radius=6))
    return Chart(_create_percent_axis("Recall"), _create_percent_axis("Precision"), points, steps)


def create_reliability_chart(scores: dict[str, Any], title: str) -> Chart:
    """Plot accuracy against confidence, with one marker for each bin, sized by its number of images."""
    max_count = max((entry["images"] for entry in scores["reliability"]), default=1)
    points = [
        Point(
            entry["confidence"],
            entry["accuracy"],
            f"{entry['images']:,} images",
            radius=2 + 7 * (entry["images"] / max_count) ** 0.5,
        )
        for entry in scores["reliability"]
    ]
    diagonal = [Point(0, 0), Point(1, 1)]
    return Chart(_create_percent_axis("Stated probability"), _create_percent_axis(title), points, diagonal)


def create_alpha_chart(trials: list[dict[str, float]], chosen_alpha: float, key: str, title: str) -> Chart:
    """Plot the held-out score `key` of each α that was tried."""
    alphas, scores = ([trial[name] for trial in trials] for name in ("alpha", key))
    points = [
        Point(alpha, score, f"α = {alpha:g}: {score:.1%}", is_highlighted=alpha == chosen_alpha)
        for alpha, score in zip(alphas, scores, strict=True)
    ]
    # At least ten points tall, so that noise does not look like a trend.
    ticks = _compute_ticks(max(0, min(scores) - 0.05), min(1, max(scores) + 0.05))
    return Chart(Axis("α", alphas, is_logarithmic=True), Axis(title, ticks, "{:.0%}"), points, points)


def create_trade_off_chart(evaluator: Evaluator) -> Chart:
    """Plot missed faults against false alarms, per 1,000 images, at every threshold."""
    outputs, normal_index = evaluator.outputs, evaluator.manifest.rule.normal_index
    assert normal_index is not None
    weights, is_normal = 1000 * evaluator.weights / evaluator.weights.sum(), outputs.labels == normal_index
    log_odds = compute_fault_log_odds(outputs.logits, outputs.log_prior, normal_index)

    def create_point(is_rejected: np.ndarray) -> Point:
        alarms, missed = float(weights[is_normal & is_rejected].sum()), float(weights[~is_normal & ~is_rejected].sum())
        title = f"{alarms:.0f} false alarms, {missed:.0f} missed faults"
        return Point(alarms, missed, title, is_highlighted=True, radius=6)

    thresholds = (np.inf, *np.quantile(log_odds, np.linspace(1, 0, 200)), -np.inf)
    line = [create_point(log_odds > threshold) for threshold in thresholds]
    return Chart(
        Axis("False alarms per 1,000 images", _compute_ticks(0, max(line[-1].x, 1))),
        Axis("Missed faults per 1,000", _compute_ticks(0, max(line[0].y, 1))),
        [create_point(evaluator.predicted != normal_index)],
        line,
    )


def _create_percent_axis(label: str) -> Axis:
    return Axis(label, (0, 0.25, 0.5, 0.75, 1), "{:.0%}")


def _compute_ticks(low: float, high: float) -> list[float]:
    """Return about five ticks at round numbers that cover [low, high]."""
    steps = (mantissa * 10.0**power for power in range(-3, 9) for mantissa in (1, 2, 5))
    step = next(step for step in steps if high - low <= 5 * step)
    first = math.floor(low / step)
    return [step * index for index in range(first, max(math.ceil(high / step), first + 1) + 1)]
