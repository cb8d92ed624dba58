"""The arms of a task, and the search over their hyperparameters. It is a pure function of the finished runs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from tailwise.config.methods import LDAM_SCALE, get_method
from tailwise.study.spec import MethodConfig, TaskConfig

type ArmKind = Literal["tuned", "alpha", "last layer", "same rate"]

_ARM_SUFFIXES = {"tuned": "", "alpha": " + α", "last layer": ", faster last layer", "same rate": ", at α's rate"}
_LEARNING_RATE_STEP = 3.0
_LDAM_SCALE_STEP = 1.6


class GridPoint(NamedTuple):
    """The hyperparameters that a study tunes."""

    alpha: float
    learning_rate: float
    head_rate: float = 1.0


class RunSpec(NamedTuple):
    """One training run of a task."""

    method: MethodConfig
    point: GridPoint
    seed: int


@dataclass(frozen=True)
class Arm:
    """A method with a search space."""

    method: MethodConfig
    kind: ArmKind
    """"tuned" and "alpha" are the method without and with α. "last layer" and "same rate" are further controls."""
    initial_points: list[GridPoint]
    axes: dict[str, list[float]]
    """For each searched field of `GridPoint`, every value that the search may reach, in ascending order."""

    @property
    def name(self) -> str:
        """The arm's name in tables."""
        return self.method.name + _ARM_SUFFIXES[self.kind]


@dataclass(frozen=True)
class ArmState:
    """The runs that an arm needs, given those that are finished."""

    arm: Arm
    trials: list[RunSpec]
    selected_runs: list[RunSpec]
    """One run per seed at the best point. Empty until all trials are finished."""
    is_bracketed: bool = True
    """Whether the best point has a worse trial on both sides along every searched axis."""


def create_arms(task: TaskConfig, default_learning_rate: float) -> list[Arm]:
    """Create the arms of a task. Each starts with `task.trial_count` points."""
    trial_count, listed_rates = task.trial_count, sorted(task.learning_rates) or [default_learning_rate]
    rates = _create_geometric_grid(listed_rates, trial_count, _LEARNING_RATE_STEP)

    def create_arm(method: MethodConfig, kind: ArmKind, points: list[GridPoint]) -> Arm:
        values = {name: sorted({getattr(point, name) for point in points}) for name in GridPoint._fields}
        axes = {name: _extend_axis(name, axis, task.max_widening) for name, axis in values.items() if len(axis) > 1}
        return Arm(method, kind, points, axes)

    def pair_with_rates(multipliers: list[float]) -> list[tuple[float, float]]:
        """Pair the largest multiplier with the lowest rate, since both scale the last layer's updates."""
        multipliers = sorted(multipliers, reverse=True)
        is_rate_fixed = len(listed_rates) == 1 and len(multipliers) == trial_count
        paired_rates = listed_rates * trial_count if is_rate_fixed else rates
        return [(multipliers[index * len(multipliers) // trial_count], rate) for index, rate in enumerate(paired_rates)]

    arms = []
    for method in task.methods:
        alphas, base_alpha = sorted(set(method.alphas or task.alphas) - {1.0}), 1.0
        if get_method(method.method, **method.options).margin:
            # LDAM's scale is an α, so the searched values replace it and are centred on it.
            base_alpha = LDAM_SCALE
            alphas = method.alphas or (alphas and _create_geometric_grid([LDAM_SCALE], len(alphas), _LDAM_SCALE_STEP))
        arms.append(create_arm(method, "tuned", [GridPoint(base_alpha, rate) for rate in rates]))
        if alphas:
            arms.append(create_arm(method, "alpha", [GridPoint(*pair) for pair in pair_with_rates(alphas)]))
            if task.same_rate_control:
                arms.append(create_arm(method, "same rate", []))
        if head_rates := task.head_rates if method.head_rates is None else method.head_rates:
            points = [GridPoint(base_alpha, rate, head_rate) for head_rate, rate in pair_with_rates(head_rates)]
            arms.append(create_arm(method, "last layer", points))
    return arms


def compute_arm_states(
    task: TaskConfig, arms: list[Arm], get_validation_loss: Callable[[RunSpec], float | None]
) -> list[ArmState]:
    """Advance each arm's search as far as the finished runs allow. An unfinished run has the loss None."""
    states: list[ArmState] = []
    for arm in arms:
        if arm.kind != "same rate":
            states.append(_search_arm(task, arm, get_validation_loss))
            continue
        tuned, multiplied = states[-2:]
        base_alpha = tuned.arm.initial_points[0].alpha
        runs = [run._replace(point=run.point._replace(alpha=base_alpha)) for run in multiplied.selected_runs]
        states.append(ArmState(arm, [], runs))
    return states


def _search_arm(task: TaskConfig, arm: Arm, get_validation_loss: Callable[[RunSpec], float | None]) -> ArmState:
    """Run a pattern search with the first seed: add the best point's neighbours until none of them is better."""
    points = list(dict.fromkeys(arm.initial_points))
    while True:
        trials = [RunSpec(arm.method, point, task.seeds[0]) for point in points]
        losses = [loss for trial in trials if (loss := get_validation_loss(trial)) is not None]
        if len(losses) < len(trials):
            return ArmState(arm, trials, [])
        # If every trial diverged, the tie goes to the lowest learning rate.
        best = min(zip(losses, points, strict=True), key=lambda trial: (trial[0], trial[1].learning_rate))[1]
        new_points = [point for point in _list_neighbours(arm, best) if point not in points]
        if not new_points or not task.max_widening:
            selected_runs = [RunSpec(arm.method, best, seed) for seed in task.seeds]
            return ArmState(arm, trials, selected_runs, _is_bracketed(arm, best, points))
        points += new_points


def _list_neighbours(arm: Arm, point: GridPoint) -> list[GridPoint]:
    """List the adjacent points along each axis, and along the diagonal on which a multiplier offsets the rate."""
    moves = [{name: step} for name in arm.axes for step in (-1, 1)]
    if len(arm.axes) == 2:
        moves += [dict(zip(arm.axes, (step, -step), strict=True)) for step in (-1, 1)]
    return [neighbour for move in moves if (neighbour := _move_point(arm, point, move))]


def _move_point(arm: Arm, point: GridPoint, steps: dict[str, int]) -> GridPoint | None:
    """Move a point by a number of grid steps per axis. Return None if it leaves the grid."""
    for name, step in steps.items():
        index = arm.axes[name].index(getattr(point, name)) + step
        if not 0 <= index < len(arm.axes[name]):
            return None
        point = point._replace(**{name: arm.axes[name][index]})
    return point


def _is_bracketed(arm: Arm, best: GridPoint, points: list[GridPoint]) -> bool:
    for name, axis in arm.axes.items():
        # The next lower multiplier would be 1 or less, and the tuned control covers 1.
        is_above_control = name != "learning_rate" and getattr(best, name) == axis[0] and axis[0] ** 2 <= axis[1]
        if any(_move_point(arm, best, {name: step}) not in points for step in ((1,) if is_above_control else (-1, 1))):
            return False
    return True


def _extend_axis(name: str, values: list[float], step_count: int) -> list[float]:
    """Extend an axis geometrically by `step_count` values on each side. A multiplier stays above 1."""
    steps = range(1, step_count + 1)
    lower = [_round_value(values[0] * (values[0] / values[1]) ** step) for step in steps]
    with np.errstate(over="ignore"):
        upper = [_round_value(values[-1] * np.float64(values[-1] / values[-2]) ** step) for step in steps]
    minimum = 0 if name == "learning_rate" else 1
    return sorted({*values, *(value for value in lower + upper if minimum < value < math.inf)})


def _create_geometric_grid(values: list[float], count: int, step: float) -> list[float]:
    """Create `count` values that span `values`, or that surround a single value with the ratio `step`."""
    if len(values) == count:
        return values
    factor = step ** ((count - 1) / 2) if len(values) == 1 else 1
    return [_round_value(value) for value in np.geomspace(values[0] / factor, values[-1] * factor, count)]


def _round_value(value: float) -> float:
    return float(f"{value:.3g}")
