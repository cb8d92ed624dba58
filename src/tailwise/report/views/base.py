"""The `TaskView` protocol."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from tailwise.report.text import Scores

if TYPE_CHECKING:
    from tailwise.artifacts.evaluator import Evaluator

NO_CLASS = -1
type Outcomes = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
"""For each decision: the image index, the given and the predicted class (or `NO_CLASS`), and the confidence."""


class TaskView(Protocol):
    """Everything in the report and the terminal that depends on the task."""

    template: str
    """The file with the macros `draw_overview`, `draw_class_table` and `draw_details`."""
    noun: str
    """What one of the model's outputs is called, and its plural below."""
    plural_noun: str
    task_statement: tuple[str, ...]
    """The lines that say which task a run has."""
    score_titles: Mapping[str, str]
    """The headline scores by key. The first is the main one."""
    class_score_titles: Mapping[str, str]
    """The per-class scores of the terminal's table. The first sorts the report's table."""
    class_setting_titles: Mapping[str, str]
    """The per-class fractions that have no interval."""
    goal_descriptions: Mapping[str, str]
    prior_descriptions: Mapping[str, str]
    false_alarm_definition: str

    def format_table_cell(self, entry: Scores, key: str) -> str:
        """Format a class's score with its interval, so that the terminal's table fits 80 columns."""

    def describe_performance(self, scores: Scores) -> list[str]:
        """Return the report's summary: the main score, the weak classes, and the classes that need more images."""

    def describe_details(self, scores: Scores) -> list[str]:
        """Return the lines that the terminal prints under the table of classes."""

    def count_false_alarms(self, scores: Scores, name: str) -> int:
        """Return the number of images that were wrongly given the class `name`."""

    def list_outcomes(self, evaluator: "Evaluator") -> Outcomes:
        """Return the decisions that the report may show an image for."""

    def create_page_context(self, evaluator: "Evaluator", scores: Scores) -> dict[str, Any]:
        """Return the further values that `draw_details` needs."""
