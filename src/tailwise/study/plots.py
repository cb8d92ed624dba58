"""The plots of a study, computed from its rows: one image per kind of plot, with one panel per task."""

import io
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tailwise.study.measurements import EXAMPLE_GROUPS
from tailwise.study.statistics import ArmResult

_MAX_ARM_COUNT = 6
_MAX_COLUMN_COUNT = 3
_LINE_STYLES = dict(zip(EXAMPLE_GROUPS, (":", "--", "-", "-."), strict=True))
_STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}


def render_plot(name: str, tasks: list[list[ArmResult]]) -> bytes:
    """Render one of `PLOTS` as a PNG image."""
    column_count = min(_MAX_COLUMN_COUNT, len(tasks))
    row_count = math.ceil(len(tasks) / column_count)
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(4.4 * column_count, 3.4 * row_count), layout="constrained")
        for index, arms in enumerate(tasks, 1):
            axes = figure.add_subplot(row_count, column_count, index, title=arms[0].first_run.data)
            PLOTS[name](axes, arms)
            # Explicit labels, because matplotlib omits a user's name that starts with an underscore.
            if lines := [line for line in axes.lines if not str(line.get_label()).startswith("_child")]:
                axes.legend(lines, [str(line.get_label()) for line in lines], fontsize=7, frameon=False)
        figure.savefig(buffer := io.BytesIO(), format="png", dpi=90)
    return buffer.getvalue()


def _select_arms(arms: list[ArmResult]) -> list[ArmResult]:
    """Select the first method's arms, then the best of the others."""
    first_method = arms[0].first_run.method
    ranked = sorted(
        arms,
        key=lambda arm: (
            -math.inf if arm.first_run.method == first_method else -arm.stack_field("test_prior_removed").mean()
        ),
    )
    return [arm for arm in ranked if not arm.has_diverged][:_MAX_ARM_COUNT]


def _draw_learning_curves(axes: Axes, arms: list[ArmResult]) -> None:
    for arm in _select_arms(arms):
        scores = 100 * arm.stack_field("validation_curve").mean(0)
        axes.plot(np.linspace(0, arm.first_run.steps, len(scores) + 1)[1:], scores, label=arm.first_run.arm)
    axes.set(xlabel="Steps", ylabel="Balanced validation accuracy")


def _draw_trials(axes: Axes, arms: list[ArmResult]) -> None:
    """Draw the first method's trials without and with α. The selected ones are bold."""
    trials = [
        trial
        for arm in arms
        for trial in arm.trials
        if trial.method == arms[0].first_run.method and trial.arm_kind in ("tuned", "alpha")
    ]
    rates, alphas = [trial.learning_rate for trial in trials], [trial.alpha for trial in trials]
    scores = [100 * (trial.validation_balanced_accuracy or 0) for trial in trials]
    axes.scatter(rates, alphas, s=500, c=scores, cmap="Blues", alpha=0.45, edgecolors="grey")
    for trial, score in zip(trials, scores, strict=True):
        text = f"{score:.1f}" if score else "div." if trial.diverged else "-"
        weight = "bold" if trial.chosen else "normal"
        axes.text(trial.learning_rate, trial.alpha, text, ha="center", va="center", size=7, weight=weight)
    axes.set(xscale="log", yscale="log", xlabel="Learning rate (circles: balanced validation accuracy)", ylabel="α")
    axes.margins(0.15)
    axes.minorticks_off()
    for axis, values in ((axes.xaxis, sorted(set(rates))), (axes.yaxis, sorted(set(alphas)))):
        axis.set_ticks(values, [f"{value:g}" for value in values], size=7)


def _draw_recall_by_size(axes: Axes, arms: list[ArmResult]) -> None:
    for arm in _select_arms(arms):
        recalls = 100 * arm.stack_field("test_recall_by_size").mean(0)
        axes.plot(arm.first_run.class_sizes, recalls, ".-", label=arm.first_run.arm)
    axes.set(xscale="log", xlabel="Training images in the class", ylabel="Test recall of the raw outputs")
    axes.minorticks_off()
    axes.xaxis.set_major_formatter("{x:g}")


def _draw_shares(quantity: str, axes: Axes, arms: list[ArmResult]) -> None:
    for index, arm in enumerate(_select_arms(arms)[:3]):
        for group in EXAMPLE_GROUPS[:3]:
            shares = 100 * arm.compute_group_fractions(quantity, group).mean(0)
            label = f"{arm.first_run.arm}: {group}" if not index or group == "smallest third" else None
            axes.plot(_get_phase_centres(shares), shares, _LINE_STYLES[group], color=f"C{index}", label=label)
    axes.set(xlabel="Training progress in %", ylabel=f"Share of the {quantity}, in %", ylim=(0, 100))


def _draw_ratios(axes: Axes, arms: list[ArmResult]) -> None:
    """Draw each group's loss and gradient under α, divided by those under cross-entropy of the same outputs."""
    for arm in [arm for arm in _select_arms(arms) if arm.first_run.arm_kind == "alpha"][:1]:
        for index, quantity in enumerate(("loss", "gradient")):
            trained, plain = (arm.get_group_sums(name).mean(0) for name in (quantity, f"plain_{quantity}"))
            ratios = np.divide(trained, plain, out=np.full_like(plain, np.nan), where=plain > 0)
            for group, values in zip(EXAMPLE_GROUPS, ratios.T, strict=True):
                label = f"{quantity}: {group}" if not index or group == "smallest third" else None
                axes.plot(_get_phase_centres(values), values, _LINE_STYLES[group], color=f"C{index}", label=label)
        axes.set(xlabel="Training progress in %", ylabel=f"Under α = {arm.first_run.alpha:g} / under α = 1")


def _get_phase_centres(values: np.ndarray) -> np.ndarray:
    return 100 * (np.arange(len(values)) + 0.5) / len(values)


PLOTS: dict[str, Callable[[Axes, list[ArmResult]], None]] = {
    "learning-curves": _draw_learning_curves,
    "alpha-and-rate": _draw_trials,
    "recall-by-size": _draw_recall_by_size,
    "loss-shares": partial(_draw_shares, "loss"),
    "gradient-shares": partial(_draw_shares, "gradient"),
    "loss-and-gradient-ratios": _draw_ratios,
}
