"""The tasks, by name."""

from tailwise.tasks.base import Task
from tailwise.tasks.multiclass import MulticlassTask
from tailwise.tasks.multilabel import MultilabelTask

MULTICLASS: Task = MulticlassTask()
MULTILABEL: Task = MultilabelTask()
TASKS = {task.name: task for task in (MULTICLASS, MULTILABEL)}
