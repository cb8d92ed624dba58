"""Results, formatted for the terminal."""

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from rich.table import Table
from rich.text import Text

from tailwise.data.findings import format_findings
from tailwise.report import text
from tailwise.report.text import Scores, format_estimate, format_percent
from tailwise.report.views.base import TaskView
from tailwise.report.views.registry import VIEWS, get_scores_view
from tailwise.utils.terminal import create_console, escape_control_characters, is_main_process

if TYPE_CHECKING:
    from tailwise.api.classifier import Classifier

_BAR_WIDTH = 30


def print_lines(*lines: str) -> None:
    """Print lines to standard output, with control characters escaped."""
    for line in lines:
        create_console().print(escape_control_characters(line), soft_wrap=True)


def print_json(value: Any) -> None:
    """Print one line of standard JSON."""
    print(json.dumps(value, allow_nan=False))


def print_audit(summary: Scores) -> None:
    """Print the result of `inspect`: class sizes by split, image sizes and modes, and the findings."""
    classes, splits, view = summary["classes"], summary["parts"], get_scores_view(summary)
    block, max_count = "█" if create_console().encoding.startswith("utf") else "#", max(classes.values())
    sizes = {name: classes.get(name, 0) for counts in splits.values() for name in counts}
    rows = (
        [
            name,
            *(f"{counts.get(name, 0):,}" for counts in splits.values()),
            block * -(-_BAR_WIDTH * sizes[name] // max_count),
        ]
        for name in sorted(sizes, key=lambda name: (-sizes[name], name))
    )
    print_table([view.noun, *splits, ""], rows)
    print_lines(
        "",
        *view.task_statement,
        f"{summary['images']:,} images in {len(sizes):,} {view.plural_noun}. "
        f"Imbalance ratio: {summary['imbalance_ratio']:,.1f}.",
    )
    for title, key in (("Sizes", "sizes"), ("Modes", "modes")):
        print_lines(f"{title}: " + ", ".join(f"{name} ({count:,})" for name, count in summary[key].items()))
    print_lines("", *format_findings(summary["findings"]) or ["Nothing looks wrong."])


def print_scores(scores: Scores) -> None:
    """Print the headline scores, the table of classes, and any findings."""
    view = get_scores_view(scores)
    _print_headline(view, [format_estimate(scores, key) for key in view.score_titles])
    print_lines(*text.describe_excluded_images(scores, view), "")
    rows = (
        [
            name,
            *(view.format_table_cell(entry, key) for key in view.class_score_titles),
            *(format_percent(entry[key]) for key in view.class_setting_titles),
            f"{entry['support']:,}",
        ]
        for name, entry in text.select_actual_classes(scores).items()
    )
    print_table([view.noun, *view.class_score_titles.values(), *view.class_setting_titles.values(), "support"], rows)
    print_lines(
        "",
        *view.describe_details(scores),
        f"Calibration error: {scores['ece']:.3f}. Brackets hold 95% intervals.",
        *text.describe_fault_rates(scores),
        *format_findings(scores.get("findings", {})),
    )


def print_training_result(classifier: "Classifier") -> None:
    """Print a run's settings, its validation and test scores, and the state of its limits."""
    if not is_main_process():
        return
    manifest, metrics = classifier.manifest, classifier.metrics
    settings, validation, view = manifest.settings, metrics["validation"], VIEWS[manifest.task]
    print_lines(*view.task_statement)
    print_lines(f"Mode {settings['mode']}, model {settings['model']}, method {settings['method']}.")
    print_lines(f"alpha = {manifest.alpha:g}: {manifest.alpha_chosen_by}.", *metrics["notes"], "")
    if validation:
        print_lines(f"Estimate, from {metrics['held_out_by']}:")
        print_scores(validation)
        print_lines(*text.describe_unvalidated_classes(metrics))
    else:
        print_lines("No image could be held out, so there is no estimate of how good the model is.")
    if metrics["test"]:
        print_lines("", "On the test images:")
        print_scores(metrics["test"])
    print_lines(
        *text.describe_test_leakage(metrics),
        "",
        *text.describe_decision(manifest.decision, validation, view),
        *text.describe_limits(metrics["limits"], manifest.decision.confidence),
        f"Report: {classifier.directory.path / 'report.html'}",
    )


def print_decision(previous: Scores | None, classifier: "Classifier") -> None:
    """Print the decision options, and the validation scores before and after they changed."""
    metrics, config = classifier.metrics, classifier.manifest.decision
    current, view = metrics["validation"], VIEWS[classifier.manifest.task]
    print_lines(
        *text.describe_decision(config, current, view),
        *text.describe_limits(metrics.get("limits", []), config.confidence),
    )
    if config.has_limits and "limits" not in metrics:
        print_lines("An earlier release set this run's limits, at 75% confidence. --confidence 0.95 sets them again.")
    if not (previous and current):
        return

    def format_change(before: Scores, after: Scores, key: str) -> str:
        return f"{format_percent(before[key])} -> {format_percent(after[key])}"

    print_lines("")
    _print_headline(view, [format_change(previous, current, key) for key in view.score_titles])
    print_lines("")
    titles = {**view.class_setting_titles, "recall": "recall", "precision": "precision"}
    rows = (
        [
            name,
            *(format_change(previous["classes"][name], entry, key) for key in titles),
            f"{view.count_false_alarms(previous, name):,} -> {view.count_false_alarms(current, name):,}",
        ]
        for name, entry in text.select_actual_classes(current).items()
    )
    print_table([view.noun, *titles.values(), "false alarms"], rows)
    print_lines(
        "",
        f"On {current['images']:,} held-out images. {view.false_alarm_definition}",
        *text.describe_fault_rates(current),
    )
    if test := metrics.get("test"):
        print_lines(f"On the test images, {text.describe_main_score(test, view)}.")


def print_demo(control: Scores, multiplied: Scores, classifier: "Classifier") -> None:
    """Print the demo's test recalls at α = 1 and at the default α."""
    both = (control, multiplied)
    rows = [
        [name, str(entry["train_images"]), *(format_percent(scores["classes"][name]["recall"], 0) for scores in both)]
        for name, entry in control["classes"].items()
    ]
    rows.append(["balanced accuracy", "", *(format_percent(scores["balanced_accuracy"]) for scores in both)])
    print_table(["digit", "training images", "recall, alpha = 1", f"recall, alpha = {classifier.alpha:g}"], rows)
    run = classifier.directory.path
    print_lines(
        f"\nScored on {control['images']} unseen digits, with one seed and one learning rate. A point or two may be",
        "chance: `tailwise study` tests alpha against a tuned control, with intervals.\n",
        f"Report: {run / 'report.html'}",
        f'Try: tailwise predict "{run}" "{run / "samples"}"',
    )


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table whose first column is aligned left and the others right, with control characters escaped."""
    table = Table(box=None, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(title, justify="right" if index and title else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(escape_control_characters(cell)) for cell in row))
    create_console().print(table)


def _print_headline(view: TaskView, values: Sequence[str]) -> None:
    titles = view.score_titles.values()
    width = max(map(len, titles)) + 1
    print_lines(*(f"{title:{width}} {value}" for title, value in zip(titles, values, strict=True)))
