"""The table of views, by task name."""

from tailwise.report.text import Scores
from tailwise.report.views.base import TaskView
from tailwise.report.views.multiclass import MulticlassView
from tailwise.report.views.multilabel import MultilabelView

VIEWS: dict[str, TaskView] = {"multiclass": MulticlassView(), "multilabel": MultilabelView()}


def get_scores_view(scores: Scores) -> TaskView:
    """Return the view for `scores`. Those of run formats 1 and 2 name no task."""
    return VIEWS[scores.get("task", "multiclass")]
