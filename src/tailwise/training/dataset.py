"""From an audited data set to the classes and the examples of each split."""

import numpy as np

from tailwise.data.audit import AuditedDataset
from tailwise.data.findings import EMPTY_CLASSES
from tailwise.tasks.registry import TASKS
from tailwise.training.examples import Examples
from tailwise.training.inputs import TrainingData
from tailwise.utils.errors import InputError, format_truncated_list
from tailwise.utils.terminal import log_message


def list_training_classes(data: AuditedDataset) -> list[str]:
    """Return the class names of the training split. Raise an `InputError` if they cannot train a classifier."""
    classes = list(data.count_classes("train"))
    if not classes:
        raise InputError("The data has no training images: only a validation or a test split was found.")
    if empty := data.findings.get(EMPTY_CLASSES):
        raise InputError(
            f"The class {format_truncated_list(empty)} is empty: it has no readable training image. Add images, "
            "remove it, or exclude it with --ignore."
        )
    if len(classes) == 1:
        raise InputError(
            f"There is only one class, {classes[0]!r}, and a classifier needs at least two. If its subdirectories are "
            "the classes, pass that directory itself. In a table, give the other images a label such as `none`."
        )
    return classes


def select_examples(data: AuditedDataset, split: str, classes: list[str]) -> Examples | None:
    """Return the examples of `split` that belong to `classes`, or None. Leaked held-out images are skipped."""
    task, known_classes = TASKS[data.task], set(classes)
    is_known = [task.can_encode(sample, known_classes) for sample in data.samples]
    is_selected = data.select_split_mask(split) & is_known
    indices = np.flatnonzero(is_selected if split == "train" else is_selected & ~data.is_leaked)
    if not len(indices):
        return None
    labels = task.encode_targets([data.samples[index] for index in indices], classes)
    # Groups are renumbered, so that the other splits cannot influence fold assignment.
    groups = np.unique(data.groups[indices], return_inverse=True)[1]
    return Examples(data.pixels, data.pixel_indices[indices], labels, groups, len(classes), task)


def select_training_data(dataset: AuditedDataset, classes: list[str], seed: int) -> TrainingData:
    """Return the training split, with the validation split if that is usable."""
    task = TASKS[dataset.task]
    train_examples, validation = (select_examples(dataset, split, classes) for split in ("train", "validation"))
    assert train_examples is not None
    is_usable = validation is not None and len(np.unique(validation.labels, axis=0)) > 1
    if dataset.select_split_mask("validation").any() and not is_usable:
        log_message("Too few validation images are new and of known classes, so training images are held out instead.")
        validation = None
    return TrainingData(
        train=train_examples, validation=validation, task=task, typical_size=dataset.typical_size, seed=seed
    )
