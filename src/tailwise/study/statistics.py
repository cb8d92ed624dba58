"""Differences between arms, paired by seed and by test block, with simultaneous confidence intervals."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from tailwise.study.measurements import EXAMPLE_GROUPS
from tailwise.study.results import RunRow

CONFIDENCE_LEVEL = 0.95
TARGET_FRACTION = 0.95
"""A run has converged when its validation score reaches this fraction of the tuned control's final score."""


class Samples(NamedTuple):
    """A measure per seed and, for a test score, per test block (averaged over the seeds)."""

    by_seed: np.ndarray
    by_block: np.ndarray | None = None


class Interval(NamedTuple):
    """A mean and the half width of its confidence interval, which is infinite for one seed."""

    mean: float
    half_width: float

    @property
    def excludes_zero(self) -> bool:
        """Whether the difference is significant."""
        return abs(self.mean) > self.half_width


@dataclass
class ArmResult:
    """The rows of a finished arm."""

    trials: list[RunRow]
    runs: list[RunRow]
    """At the selected point, one per seed."""

    @property
    def first_run(self) -> RunRow:
        """The first seed's run, whose description holds for all seeds."""
        return self.runs[0]

    @property
    def has_diverged(self) -> bool:
        """Whether any seed diverged at the selected point."""
        return any(run.diverged for run in self.runs)

    def stack_field(self, name: str) -> np.ndarray:
        """Stack a field of `RunRow` over the seeds, shape (seeds, ...)."""
        return np.array([getattr(run, name) for run in self.runs], float)

    def get_test_scores(self, name: str) -> Samples:
        """Return the balanced accuracy "test_raw" or "test_prior_removed"."""
        return Samples(self.stack_field(name), self.stack_field(f"{name}_blocks").mean(0))

    def get_group_sums(self, quantity: str) -> np.ndarray:
        """Return one of `QUANTITIES`, shape (seeds, phases, EXAMPLE_GROUPS)."""
        return self.stack_field(quantity).reshape(len(self.runs), -1, len(EXAMPLE_GROUPS))

    def compute_group_fractions(self, quantity: str, group: str) -> np.ndarray:
        """Compute a group's fraction of one of `QUANTITIES`, shape (seeds, phases)."""
        sums = self.get_group_sums(quantity)
        return sums[..., EXAMPLE_GROUPS.index(group)] / np.maximum(sums[..., :3].sum(2), 1e-30)

    def compute_convergence_times(self, target: float) -> np.ndarray:
        """Compute, per seed, the fraction of the steps at which validation first reaches `target`, or else 1."""
        times = []
        for scores in self.stack_field("validation_curve"):
            curve = np.concatenate([[0], scores])
            epoch = int((curve >= target).argmax())
            interpolated = np.interp(target, curve[epoch - 1 : epoch + 1], [epoch - 1, epoch]) if epoch else len(scores)
            times.append(interpolated / len(scores))
        return np.array(times)


def group_rows(rows: list[RunRow]) -> list[list[ArmResult]]:
    """Group rows by task and by arm, in their order. Unfinished arms are omitted."""
    tasks: defaultdict[str, dict[str, ArmResult]] = defaultdict(dict)
    for row in rows:
        arm = tasks[row.data].setdefault(row.arm, ArmResult([], []))
        arm.trials += [row] * row.trial
        arm.runs += [row] * row.chosen
    return [finished for arms in tasks.values() if (finished := [arm for arm in arms.values() if arm.runs])]


def subtract_samples(first: Samples, second: Samples) -> Samples:
    """Compute paired differences."""
    by_block = None if first.by_block is None or second.by_block is None else first.by_block - second.by_block
    return Samples(first.by_seed - second.by_seed, by_block)


def average_samples(samples: list[Samples]) -> Samples:
    """Average over tasks, per seed and per block, which preserves the correlation between tasks that share data."""
    by_block = [item.by_block for item in samples if item.by_block is not None]
    return Samples(np.mean([item.by_seed for item in samples], axis=0), np.mean(by_block, axis=0) if by_block else None)


def compute_interval(differences: Samples, comparison_count: int = 1) -> Interval:
    """Compute a t interval of the mean difference, with a Bonferroni correction for `comparison_count`.

    All seeds share one test set, so its sampling variance is added to the variance over seeds. The degrees of
    freedom are Welch–Satterthwaite's.
    """
    mean = float(differences.by_seed.mean())
    if len(differences.by_seed) < 2:
        return Interval(mean, np.inf)
    components = [values for values in differences if values is not None and len(values) > 1]
    variances = np.array([values.var(ddof=1) / len(values) for values in components])
    if not variances.any():
        return Interval(mean, 0.0)
    degrees_of_freedom = 1 / ((variances / variances.sum()) ** 2 / [len(values) - 1 for values in components]).sum()
    quantile = stdtrit(degrees_of_freedom, 1 - (1 - CONFIDENCE_LEVEL) / 2 / comparison_count)
    return Interval(mean, float(quantile * np.sqrt(variances.sum())))
