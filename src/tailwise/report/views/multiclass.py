"""The view of a run in which each image has one class."""

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tailwise.report import text
from tailwise.report.text import Scores, format_estimate, format_interval
from tailwise.report.views.base import Outcomes
from tailwise.utils.errors import format_truncated_list

if TYPE_CHECKING:
    from tailwise.artifacts.evaluator import Evaluator

_MAX_MATRIX_CLASSES = 30
_MAX_CONFUSED_PAIRS = 30


class MulticlassView:
    """Recalls and a confusion matrix. See `TaskView` for each member's contract."""

    template = "multiclass.html"
    noun, plural_noun = "class", "classes"
    task_statement: tuple[str, ...] = ()
    score_titles: Mapping[str, str] = {
        "balanced_accuracy": "Balanced accuracy",
        "macro_f1": "Macro F1",
        "accuracy": "Accuracy",
    }
    class_score_titles: Mapping[str, str] = {"recall": "recall", "precision": "precision"}
    class_setting_titles: Mapping[str, str] = {}
    goal_descriptions: Mapping[str, str] = {
        "balanced": "every class counts the same (balanced accuracy)",
        "f1": "recall is weighed against precision in each class (macro F1)",
        "accuracy": "every image counts the same (accuracy)",
    }
    prior_descriptions: Mapping[str, str] = {
        "train": "that of the training images",
        "uniform": "all classes equally common",
    }
    false_alarm_definition = "A false alarm is an image of another class given this label."

    def format_table_cell(self, entry: Scores, key: str) -> str:
        """Return "80.0% (75% to 85%)"."""
        return format_estimate(entry, key)

    def describe_performance(self, scores: Scores) -> list[str]:
        """Summarise the recalls."""
        classes = text.select_actual_classes(scores)
        weak_names, threshold = text.find_weak_classes(classes, "recall", scores["balanced_accuracy"])
        return [
            f"For the average class, the model finds {scores['balanced_accuracy']:.0%} of its images (very likely "
            f"{format_interval(scores['balanced_accuracy_interval'])}). Guessing would find {1 / len(classes):.0%}.",
            f"Weak classes: {format_truncated_list((_describe_weak_class(name, scores) for name in weak_names), 6)}."
            if weak_names
            else f"No class is weak: each that could be scored has a recall of at least {threshold:.0%}.",
            *text.describe_imprecise_classes(classes),
            text.describe_scarce_classes(classes, "recall", weak_names, self.noun),
        ]

    def describe_details(self, scores: Scores) -> list[str]:
        """Give the balanced accuracy by class size."""
        groups = (
            f"{name} {format_estimate(entry, 'balanced_accuracy')}" for name, entry in scores["groups"].items() if entry
        )
        return [f"By class size: {', '.join(groups)}."]

    def count_false_alarms(self, scores: Scores, name: str) -> int:
        """Sum a column of the confusion matrix, without its diagonal."""
        return sum(row.get(name, 0) for label, row in scores["confusion"].items() if label != name)

    def list_outcomes(self, evaluator: "Evaluator") -> Outcomes:
        """Return one decision for each image."""
        predicted = evaluator.predicted
        return np.arange(len(predicted)), evaluator.stored.labels, predicted, evaluator.get_confidence(predicted)

    def create_page_context(self, evaluator: "Evaluator", scores: Scores) -> dict[str, Any]:
        """Select up to 30 classes for the confusion matrix: those of the most frequent confusions, in class order."""
        rows = scores["confusion"].items()
        pairs = Counter(
            {(label, other): count for label, row in rows for other, count in row.items() if label != other}
        ).most_common()
        names = dict.fromkeys(name for pair, _ in pairs for name in pair)
        selected = set(list(names | scores["classes"])[:_MAX_MATRIX_CLASSES])
        return {
            "matrix_classes": [name for name in scores["classes"] if name in selected],
            "pairs": pairs[:_MAX_CONFUSED_PAIRS] if len(evaluator.classes) > _MAX_MATRIX_CLASSES else [],
        }


def _describe_weak_class(name: str, scores: Scores) -> str:
    errors = {other: count for other, count in scores["confusion"][name].items() if other != name}
    recall, commonest_error = scores["classes"][name]["recall"], max(errors, key=errors.__getitem__)
    return f"{name} ({recall:.0%} found, most often labelled {commonest_error})"
