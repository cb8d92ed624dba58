"""The view of a run in which an image has any number of labels."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tailwise.report import text
from tailwise.report.text import Scores, format_estimate, format_interval
from tailwise.report.views.base import NO_CLASS, Outcomes
from tailwise.utils.errors import format_truncated_list

if TYPE_CHECKING:
    from tailwise.artifacts.evaluator import Evaluator

_MAX_LABEL_SECTIONS = 40


class MultilabelView:
    """Each label's average precision, curve, misses and false alarms. See `TaskView` for each member's contract."""

    template = "multilabel.html"
    noun, plural_noun = "label", "labels"
    task_statement: tuple[str, ...] = ("Task: multi-label. An image may have several labels, or none.",)
    score_titles: Mapping[str, str] = {
        "mean_average_precision": "Mean average precision",
        "macro_f1": "Macro F1",
        "micro_f1": "Micro F1",
    }
    class_score_titles: Mapping[str, str] = {
        "average_precision": "average precision",
        "recall": "recall",
        "precision": "precision",
    }
    class_setting_titles: Mapping[str, str] = {"threshold": "threshold"}
    goal_descriptions: Mapping[str, str] = {
        "balanced": "a label's positives and negatives count the same (balanced accuracy)",
        "f1": "recall is weighed against precision for each label (macro F1)",
        "accuracy": "a miss and a false alarm count the same (accuracy)",
    }
    prior_descriptions: Mapping[str, str] = {
        "train": "that of the training images",
        "uniform": "each label on half of the images",
    }
    false_alarm_definition = "A false alarm is an image that is given this label and does not have it."

    def format_table_cell(self, entry: Scores, key: str) -> str:
        """Return "80% (75-85)"."""
        if entry[key] is None:
            return "-"
        low, high = entry[f"{key}_interval"]
        return f"{entry[key]:.0%} ({100 * low:.0f}-{100 * high:.0f})"

    def describe_performance(self, scores: Scores) -> list[str]:
        """Summarise the average precisions."""
        labels, mean = scores["classes"], scores["mean_average_precision"]
        if mean is None:
            return ["No scored image has a label, so nothing is known about how well the model finds them."]
        weak_names, threshold = text.find_weak_classes(labels, "average_precision", mean)
        weak_labels = (f"{name} ({labels[name]['average_precision']:.0%})" for name in weak_names)
        recall, precision = (
            np.mean([entry[key] or 0 for entry in labels.values() if entry["support"]])
            for key in ("recall", "precision")
        )
        return [
            f"For the average label, the model finds {recall:.0%} of its images, and {precision:.0%} of the images "
            f"that get the label have it. Mean average precision is {mean:.0%} (very likely "
            f"{format_interval(scores['mean_average_precision_interval'])}).",
            f"Weak labels, by average precision: {format_truncated_list(weak_labels, 6)}."
            if weak_names
            else f"No label is weak: each that could be scored has an average precision of at least {threshold:.0%}.",
            *text.describe_imprecise_classes(labels),
            text.describe_scarce_classes(labels, "average_precision", weak_names, self.noun),
        ]

    def describe_details(self, scores: Scores) -> list[str]:
        """Give the fraction of exact matches, and the number of uncertain entries."""
        lines = [
            "A label is given where its probability is above its threshold.",
            f"Images with every label right: {format_estimate(scores, 'accuracy')}.",
        ]
        if uncertain_count := sum(entry["uncertain"] for entry in scores["classes"].values()):
            lines.append(f"Uncertain entries, which count in no score: {uncertain_count:,}.")
        return lines

    def count_false_alarms(self, scores: Scores, name: str) -> int:
        """Read the label's own count."""
        return scores["classes"][name]["false_alarms"]

    def list_outcomes(self, evaluator: "Evaluator") -> Outcomes:
        """Return each certain entry that is positive or predicted. A miss predicts `NO_CLASS`."""
        targets, predicted = evaluator.stored.labels, evaluator.predicted
        images, labels = np.nonzero((targets[:, : predicted.shape[1]] == 1) | (predicted == 1))
        is_certain = targets[images, labels] >= 0
        entries = images, labels = images[is_certain], labels[is_certain]
        is_predicted, probabilities = predicted[entries] == 1, evaluator.probabilities[entries]
        return (
            images,
            np.where(targets[entries] == 1, labels, NO_CLASS),
            np.where(is_predicted, labels, NO_CLASS),
            np.where(is_predicted, probabilities, 1 - probabilities),
        )

    def create_page_context(self, evaluator: "Evaluator", scores: Scores) -> dict[str, Any]:
        """Select the weakest labels of the model that have a positive, for a section each."""
        labels = [
            (name, entry)
            for name, entry in text.sort_classes(scores, "average_precision")
            if entry["support"] and entry["train_images"]
        ]
        return {"labels": labels[:_MAX_LABEL_SECTIONS], "omitted_count": max(0, len(labels) - _MAX_LABEL_SECTIONS)}
