"""The result tables of a study, computed from its rows."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from tailwise.study.markup import Table
from tailwise.study.statistics import (
    CONFIDENCE_LEVEL,
    TARGET_FRACTION,
    ArmResult,
    Samples,
    average_samples,
    compute_interval,
    subtract_samples,
)

LEGEND = (
    "Scores are balanced test accuracy in %, as the mean over seeds. Differences are paired, in percentage points. "
    f"Their {CONFIDENCE_LEVEL:.0%} intervals include the variance over seeds and over test images, and hold "
    "simultaneously for a whole column (Bonferroni). A difference without a word after it is no clear difference. "
    f"Steps are counted, in % of the run, until validation reaches {TARGET_FRACTION:.0%} of the tuned control's "
    "final score. Shares are those of the smallest third of the classes unless a group is named, averaged over "
    "training. † marks an arm whose best trial is not bracketed by worse ones."
)
_MIN_CURVE_RATIO = 0.5
"""A control whose curve ends below this fraction of its calibrated score defines no convergence target."""
_CONTROL_TITLES = {
    "tuned": "α against a tuned learning rate",
    "last layer": "α against a faster last layer",
    "same rate": "α against the same learning rate",
}


class Comparison(NamedTuple):
    """An arm with α, a control, and the tuned control, which defines the convergence target."""

    multiplied: ArmResult
    control: ArmResult
    tuned: ArmResult


class Column(NamedTuple):
    """A measure, with the words for a significantly positive and negative difference."""

    title: str
    compute_differences: Callable[[Comparison], Samples | None]
    verdicts: tuple[str, str] = ("better", "worse")


def build_tables(tasks: list[list[ArmResult]]) -> list[Table]:
    """Build every table that has rows: those across tasks, then one ranking per task."""
    effects = [
        Column("Raw", partial(_compare_test_scores, "test_raw")),
        Column("Prior removed", partial(_compare_test_scores, "test_prior_removed")),
        Column("Steps", _compare_convergence, ("more", "fewer")),
        *(
            Column(f"Share of {name}", partial(_compare_shares, name), ("larger", "smaller"))
            for name in ("loss", "gradient")
        ),
    ]
    shifts = [
        Column(f"Share of {name}: {group}", partial(_compare_with_plain_loss, name, group), ("larger", "smaller"))
        for group in ("misclassified", "smallest third")
        for name in ("loss", "gradient")
    ]
    tuned_comparisons = list(_list_comparisons(tasks, "tuned"))
    tables = [
        _build_overview(tuned_comparisons),
        *(
            _build_differences(title, list(_list_comparisons(tasks, kind)), effects)
            for kind, title in _CONTROL_TITLES.items()
        ),
        _build_differences("α against cross-entropy of the same outputs", tuned_comparisons, shifts),
        *(_build_ranking(arms, sum(len(other) - 1 for other in tasks)) for arms in tasks),
    ]
    return [table for table in tables if table.rows]


def _list_comparisons(tasks: list[list[ArmResult]], control_kind: str) -> Iterator[Comparison]:
    for arms in tasks:
        by_kind = {(arm.first_run.method, arm.first_run.arm_kind): arm for arm in arms}
        for method in dict.fromkeys(method for method, _ in by_kind):
            keys = [(method, kind) for kind in ("alpha", control_kind, "tuned")]
            if all(key in by_kind for key in keys):
                yield Comparison(*(by_kind[key] for key in keys))  # type: ignore[index]


def _compare_test_scores(name: str, comparison: Comparison) -> Samples:
    return subtract_samples(comparison.multiplied.get_test_scores(name), comparison.control.get_test_scores(name))


def _compare_convergence(comparison: Comparison) -> Samples | None:
    if not all(run.validation_curve for arm in comparison for run in arm.runs):
        return None
    final_score = comparison.tuned.stack_field("validation_curve")[:, -1].mean()
    # The curve subtracts the whole log prior without calibration, which exceeds the range of a cosine at α = 1.
    if final_score < _MIN_CURVE_RATIO * comparison.tuned.stack_field("validation_balanced_accuracy").mean():
        return None
    target = TARGET_FRACTION * final_score
    multiplied, control = (arm.compute_convergence_times(target) for arm in comparison[:2])
    return Samples(multiplied - control)


def _compare_shares(quantity: str, comparison: Comparison) -> Samples | None:
    if any(arm.has_diverged for arm in comparison[:2]):
        return None
    multiplied, control = (arm.compute_group_fractions(quantity, "smallest third") for arm in comparison[:2])
    return Samples((multiplied - control).mean(1))


def _compare_with_plain_loss(quantity: str, group: str, comparison: Comparison) -> Samples | None:
    """Compare the trained loss with plain cross-entropy on the same outputs, which isolates the loss function."""
    arm = comparison.multiplied
    if arm.has_diverged:
        return None
    trained, plain = (arm.compute_group_fractions(name, group) for name in (quantity, f"plain_{quantity}"))
    return Samples((trained - plain).mean(1))


def _build_overview(comparisons: list[Comparison]) -> Table:
    header = ["Task", "Method", "Images", "Steps", "Training accuracy", "Rate", "Raw, prior removed"]
    header += ["With α: α, rate", "With α: raw, prior removed", "Trials without, with α", "Seeds"]
    rows = []
    for multiplied, _, tuned in comparisons:
        run = tuned.first_run
        train_accuracy = "" if tuned.has_diverged else f"{100 * tuned.stack_field('train_accuracy').mean():.1f}"
        rows.append(
            [
                *(run.data, run.method, f"{run.train_images:,}", f"{run.steps:,}", train_accuracy),
                *(_format_rate(tuned), ", ".join(_format_scores(tuned))),
                *(f"{multiplied.first_run.alpha:g}, {_format_rate(multiplied)}", ", ".join(_format_scores(multiplied))),
                *(f"{len(tuned.trials)}, {len(multiplied.trials)}", str(len(tuned.runs))),
            ]
        )
    return Table("Without and with α", header, rows)


def _build_differences(title: str, comparisons: list[Comparison], columns: list[Column]) -> Table:
    """Build one row per comparison, and one for the mean over the tasks that share a data set and a method."""
    row_groups: list[tuple[str, list[Comparison]]] = []
    pooled: defaultdict[tuple[object, ...], list[Comparison]] = defaultdict(list)
    for comparison in comparisons:
        run = comparison.multiplied.first_run
        row_groups.append((run.data + _format_marks(*comparison[:2]), [comparison]))
        seeds = tuple(item.seed for item in comparison.multiplied.runs)
        pooled[run.task, run.method, seeds, len(run.test_raw_blocks)].append(comparison)
    row_groups += [(f"Mean of {len(group)} on {key[0]}", group) for key, group in pooled.items() if len(group) > 1]
    rows = []
    for name, group in row_groups:
        cells = [name, group[0].multiplied.first_run.method]
        for column in columns:
            differences = [samples for item in group if (samples := column.compute_differences(item))]
            is_complete = len(differences) == len(group)
            cells.append(
                format_difference(average_samples(differences), len(row_groups), column.verdicts) if is_complete else ""
            )
        rows.append(cells)
    return Table(title, ["Task", "Method", *(column.title for column in columns)], rows)


def _build_ranking(arms: list[ArmResult], comparison_count: int) -> Table:
    control, rows = arms[0], []
    control_scores = control.get_test_scores("test_prior_removed")
    for arm in sorted(arms, key=lambda arm: -arm.stack_field("test_prior_removed").mean()):
        differences = subtract_samples(arm.get_test_scores("test_prior_removed"), control_scores)
        rows.append(
            [
                *(arm.first_run.arm, f"{arm.first_run.alpha:g}", _format_rate(arm), str(len(arm.trials))),
                *_format_scores(arm),
                "" if arm is control else format_difference(differences, comparison_count, ("better", "worse")),
            ]
        )
    run = control.first_run
    header = ["Arm", "α", "Rate", "Trials", "Raw", "Prior removed", f"Against {run.arm}, prior removed"]
    return Table(f"{run.data}: training images {run.train_images:,}, seeds {len(control.runs)}", header, rows)


def _format_scores(arm: ArmResult) -> list[str]:
    return [f"{100 * arm.stack_field(name).mean():.1f}" for name in ("test_raw", "test_prior_removed")]


def _format_rate(arm: ArmResult) -> str:
    run = arm.first_run
    return f"{run.learning_rate:g}" + (f", last layer x{run.head_rate:g}") * (run.head_rate != 1) + _format_marks(arm)


def _format_marks(*arms: ArmResult) -> str:
    is_bracketed, has_diverged = all(arm.first_run.bracketed for arm in arms), any(arm.has_diverged for arm in arms)
    return " †" * (not is_bracketed) + " (diverged)" * has_diverged


def format_difference(differences: Samples, comparison_count: int, verdicts: tuple[str, str]) -> str:
    """Format a paired difference in percentage points, with its interval and, if it is significant, a verdict."""
    interval = compute_interval(differences, comparison_count)
    if np.isinf(interval.half_width):
        return f"{100 * interval.mean:+.1f}, one seed"
    digits = 2 if interval.half_width < 0.001 else 1
    verdict = f", {verdicts[interval.mean < 0]}" if interval.excludes_zero else ""
    return f"{100 * interval.mean:+.{digits}f} ± {100 * interval.half_width:.{digits}f}{verdict}"
