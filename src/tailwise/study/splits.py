"""The training, validation and test splits of a task. All its arms and seeds share them."""

import hashlib
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tailwise.config.options import build_config
from tailwise.config.reader import ReaderOptions
from tailwise.config.train import TrainConfig
from tailwise.data.audit import AuditedDataset, audit_dataset
from tailwise.data.decoding import Size
from tailwise.data.findings import format_findings
from tailwise.data.readers.registry import read_source
from tailwise.data.splits import sample_long_tail
from tailwise.study.spec import TaskConfig
from tailwise.tasks.registry import MULTICLASS
from tailwise.training.dataset import list_training_classes, select_examples
from tailwise.training.examples import Examples
from tailwise.training.registry import select_stored_size
from tailwise.utils.errors import InputError
from tailwise.utils.terminal import log_message

_TEST_FRACTION = 0.25


@dataclass(frozen=True)
class TaskSplits:
    """Three splits of one pixel array."""

    train: Examples
    validation: Examples
    test: Examples
    typical_size: Size
    digest: str
    """Of the image files and labels in each split."""

    def replace_pixels(self, pixels: np.ndarray) -> "TaskSplits":
        """Return the same splits of another pixel array."""
        train, validation, test = (replace(item, inputs=pixels) for item in (self.train, self.validation, self.test))
        return replace(self, train=train, validation=validation, test=test)


def load_splits(task: TaskConfig, config: TrainConfig, datasets: dict[str, AuditedDataset]) -> TaskSplits:
    """Read and split a task's data. `datasets` caches the audit for tasks that read the same images."""
    key = repr((task.path, task.reading, task.mode, task.model, task.image_size))
    if key not in datasets:
        image_set = read_source(task.path, build_config(ReaderOptions, task.reading))
        datasets[key] = audit_dataset(image_set, partial(select_stored_size, config))
        for line in format_findings(datasets[key].findings):
            log_message(f"{task.name}: {line}")
    dataset = datasets[key]
    if dataset.task != MULTICLASS.name:
        raise InputError(
            f"{task.name}: a study needs one label for each image, but the data is {dataset.task}. To make each "
            'combination of labels a class, set reading = { task = "multiclass" }.'
        )
    classes = list_training_classes(dataset)
    source, validation, test = (select_examples(dataset, split, classes) for split in ("train", "validation", "test"))
    assert source is not None
    if test is None:
        source, test = source.split_holdout(_TEST_FRACTION, 0)
    train = source
    if task.cut or task.largest:
        train = source[
            sample_long_tail(source.labels, task.cut or "step", task.ratio if task.cut else 1, task.largest, 0)
        ]
    if validation is None and task.validation_per_class:
        unused = source[~np.isin(source.groups, train.groups)]
        if not unused.class_counts.all():
            raise InputError(
                f"{task.name}: validation_per_class = {task.validation_per_class} needs images of every class that "
                f"`cut` or `largest` leaves unused, but {classes[unused.class_counts.argmin()]!r} has none."
            )
        validation = _cap_classes(unused, task.validation_per_class)
    if validation is None:
        train, validation = train.split_holdout(task.validation_share, 0)
    if not len(test) or (task.trial_count > 1 and not len(validation)):
        raise InputError(
            f"{task.name} has too few unrelated images: {len(validation)} are left to tune on, and {len(test)} to test."
        )
    if task.test_per_class:
        test = _cap_classes(test, task.test_per_class)
    headers, digest = dict(zip(dataset.pixel_indices.tolist(), dataset.headers, strict=True)), hashlib.sha256()
    for examples in (train, validation, test):
        digest.update(b"".join(headers[index].digest for index in examples.row_indices.tolist()))
        digest.update(repr(examples.labels.tolist()).encode())
    return TaskSplits(train, validation, test, dataset.typical_size, digest.hexdigest())


def _cap_classes(examples: Examples, max_count: int) -> Examples:
    return examples[sample_long_tail(examples.labels, "step", 1, max_count, 0)]
