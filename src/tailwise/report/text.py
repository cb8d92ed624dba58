"""Scores and decisions as sentences, for the report and the terminal."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tailwise.config.decision import DecisionConfig
from tailwise.data.findings import UNVALIDATED_CLASSES
from tailwise.utils.errors import format_truncated_list

if TYPE_CHECKING:
    from tailwise.report.views.base import TaskView

type Scores = Mapping[str, Any]

_WEAK_SCORE = 0.7
_WEAK_SCORE_GAP = 0.1
_WIDE_INTERVAL = 0.25


def format_percent(value: float | None, digits: int = 1) -> str:
    """Format a fraction as a percentage, or None as a dash."""
    return "-" if value is None else f"{value:.{digits}%}"


def format_interval(interval: Sequence[float] | None) -> str:
    """Format an interval of fractions as "80% to 95%"."""
    return "" if interval is None else f"{interval[0]:.0%} to {interval[1]:.0%}"


def format_estimate(scores: Scores, name: str) -> str:
    """Format `scores[name]` with its interval in parentheses."""
    interval = "" if scores[name] is None else f" ({format_interval(scores[f'{name}_interval'])})"
    return format_percent(scores[name]) + interval


def select_actual_classes(scores: Scores) -> dict[str, Scores]:
    """Return the per-class scores without the label of `decide --unknown`, which no image has."""
    return {name: entry for name, entry in scores["classes"].items() if entry["support"] or entry["train_images"]}


def sort_classes(scores: Scores, key: str) -> list[tuple[str, Scores]]:
    """Return each class's name and scores, in ascending order of the score `key`."""
    return sorted(select_actual_classes(scores).items(), key=lambda pair: pair[1][key] or 0)


def find_weak_classes(classes: Scores, key: str, mean: float) -> tuple[list[str], float]:
    """Return the classes whose score `key` is low or far below `mean`, the weakest first, and the threshold."""
    threshold = max(_WEAK_SCORE, mean - _WEAK_SCORE_GAP)
    values = {name: entry[key] for name, entry in classes.items() if entry["support"] and entry[key] < threshold}
    return sorted(values, key=values.__getitem__), threshold


def describe_imprecise_classes(classes: Scores) -> list[str]:
    """Return a sentence if any class has a precision under one half."""
    names = [name for name, entry in classes.items() if entry["precision"] is not None and entry["precision"] < 0.5]
    return [f"These labels are wrong more often than right: {format_truncated_list(names, 8)}."] if names else []


def describe_scarce_classes(classes: Scores, key: str, weak_names: Sequence[str], noun: str) -> str:
    """Name the classes that are weak and small, or whose score `key` has a wide interval."""
    sizes, weak_set = {name: entry["train_images"] for name, entry in classes.items()}, set(weak_names)
    median_size = sorted(sizes.values())[len(sizes) // 2]

    def needs_more_images(name: str) -> bool:
        low, high = classes[name][f"{key}_interval"] or (0, 1)
        return high - low > _WIDE_INTERVAL or (name in weak_set and sizes[name] <= median_size)

    if scarce := sorted(filter(needs_more_images, classes), key=sizes.__getitem__):
        names = format_truncated_list((f"{name} (has {sizes[name]:,})" for name in scarce), 8)
        return f"More images are needed, to learn them or to score them reliably, for: {names}."
    return f"No {noun} stands out as needing more images."


def describe_unvalidated_classes(metrics: Scores) -> list[str]:
    """Return a sentence if any class has too few held-out images for a score."""
    names = metrics["findings"].get(UNVALIDATED_CLASSES)
    return [f"Could not be validated: {format_truncated_list(names, 50)}."] if names else []


def describe_main_score(scores: Scores, view: "TaskView") -> str:
    """Return a clause such as "balanced accuracy is 80.0% (75% to 85%)"."""
    key, title = next(iter(view.score_titles.items()))
    return f"{title.lower()} is {format_estimate(scores, key)}"


def describe_excluded_images(scores: Scores, view: "TaskView") -> list[str]:
    """Return what must stand beside a score: images that leak from training, and classes that the model lacks."""
    lines = []
    if leaked_count := scores.get("leaked_images"):
        lines.append(
            f"{leaked_count:,} leaked images are left out: each shares its source or group with a training image."
        )
    if overlap_count := scores.get("overlap_images"):
        line = f"Overlap: {overlap_count:,} of these {scores['images']:,} images are training images or copies of them"
        if unseen := scores["without_overlap"]:
            lines.append(f"{line}. On the rest, {describe_main_score(unseen, view)}.")
        else:
            lines.append(f"{line}, so these scores say nothing about new images.")
    elif "overlap_images" in scores and overlap_count is None:
        lines.append("Overlap with the training images is unknown: this run was saved without their fingerprints.")
    if unknown_classes := scores.get("unknown_classes"):
        names = format_truncated_list(unknown_classes)
        lines.append(f"Not among the training {view.plural_noun}, and counted as errors: {names}.")
    return lines


def describe_test_leakage(metrics: Scores) -> list[str]:
    """Return a sentence if there are no test scores because every test image leaks from training."""
    if metrics["test"] or not (leaked_count := metrics.get("leaked_test_images")):
        return []
    return [f"There is no test score: all {leaked_count:,} test images share a source or group with a training image."]


def describe_decision(config: DecisionConfig, scores: Scores | None, view: "TaskView") -> list[str]:
    """Return the goal, the class mix, and the fraction of images that the validation `scores` mark for review."""
    prior = view.prior_descriptions[config.prior] if isinstance(config.prior, str) else "the one that you gave"
    review = f"Review: the target is {config.review_share:.0%} of ordinary images."
    if config.review_share and scores and "review_share_interval" in scores:
        review += f" Of {scores['images']:,} held-out images, {scores['review_share']:.1%} are marked; on new images"
        review += f" expect {format_interval(scores['review_share_interval'])}."
    lines = [f"Goal: {view.goal_descriptions[config.goal]}. Expected {view.noun} mix: {prior}.", review]
    if config.unknown:
        lines.append(f"An image that is unlike every training image is labelled {config.unknown}.")
    return lines


def describe_limits(limits: Sequence[Scores], confidence: float) -> list[str]:
    """Return one statement for each entry of `limits`: that it is met, or what the images support instead."""
    lines = []
    for limit in limits:
        # The supported bound is rounded towards the weaker claim.
        rounding = math.floor if limit["option"] == "min_recall" else math.ceil
        requested, supported = (
            _describe_rate(limit, rate) for rate in (limit["requested"], rounding(1000 * limit["supported"]) / 1000)
        )
        if limit["is_met"]:
            lines.append(f"Limit met at {100 * confidence:g}% confidence: {requested}.")
            continue
        line = f"Limit NOT met: {100 * limit['requested']:g}% was asked for. At {100 * confidence:g}% confidence, "
        line += f"{limit['images']:,} held-out images"
        if limit["independent_images"] < limit["images"]:
            line += f" ({limit['independent_images']:,g} independent ones, given their groups and weights)"
        line += f" support only this: {supported}."
        if limit["missing_images"]:
            line += (
                f" It takes {limit['required_images']:,} independent held-out images: {limit['missing_images']:,} more."
            )
        if limit["unvalidated_share"]:
            line += f" {limit['unvalidated_share']:.1%} of the faults are in classes with no held-out image."
        lines.append(line)
    return lines


def describe_fault_rates(scores: Scores) -> list[str]:
    """Return the rates of missed faults and false alarms, if there is a normal class."""
    if not (rates := scores["faults"]):
        return []
    missed, false_alarms = format_estimate(rates, "missed"), format_estimate(rates, "false_alarms")
    return [f"Missed faults: {missed}. False alarms: {false_alarms}."]


def _describe_rate(limit: Scores, rate: float) -> str:
    return {
        "min_recall": f"the recall of {limit['class']} is at least {rate:.1%}",
        "max_missed": f"at most {rate:.1%} of the faults pass as {limit['class']}",
        "max_false_alarms": f"at most {rate:.1%} of {limit['class']} is labelled as a fault",
    }[limit["option"]]
