"""Labelled examples as indices into a shared array."""

from dataclasses import dataclass, replace

import numpy as np

from tailwise.data.decoding import Size
from tailwise.data.splits import select_holdout
from tailwise.tasks.base import Task
from tailwise.tasks.registry import MULTICLASS


@dataclass(frozen=True)
class Examples:
    """Labelled rows of `inputs`. Indexing selects examples without copying `inputs`."""

    inputs: np.ndarray
    """uint8 pixels (rows, height, width, 3), or float features (rows, width)."""
    row_indices: np.ndarray
    labels: np.ndarray
    """The targets, in the encoding of `task`."""
    groups: np.ndarray
    """Examples with the same group index stay on the same side of every split."""
    class_count: int
    task: Task = MULTICLASS

    def __len__(self) -> int:
        return len(self.row_indices)

    def __getitem__(self, indices: np.ndarray | slice) -> "Examples":
        return replace(
            self, row_indices=self.row_indices[indices], labels=self.labels[indices], groups=self.groups[indices]
        )

    @property
    def class_counts(self) -> np.ndarray:
        """The number of examples of each class."""
        return self.task.count_classes(self.labels, self.class_count)

    @property
    def frequencies(self) -> np.ndarray:
        """The fraction of the examples that have each class."""
        return self.task.compute_frequencies(self.labels, self.class_count)

    @property
    def prior_logits(self) -> np.ndarray:
        """The float32 term of the logits that `frequencies` account for. An empty class counts as one example."""
        frequencies = np.where(self.class_counts > 0, self.frequencies, 1 / (len(self) + 1))
        return self.task.compute_prior_logits(np.log(frequencies)).astype(np.float32)

    @property
    def strata(self) -> np.ndarray:
        """Each example's rarest class, by which examples are sampled."""
        return self.task.compute_strata(self.labels)

    @property
    def image_size(self) -> Size:
        """The (height, width) of the stored pixels."""
        return self.inputs.shape[1], self.inputs.shape[2]

    def gather_inputs(self, indices: np.ndarray | slice) -> np.ndarray:
        """Return a copy of the inputs of the examples at `indices`."""
        return self.inputs[self.row_indices[indices]]

    def replace_inputs(self, inputs: np.ndarray) -> "Examples":
        """Return the same examples with new `inputs`, which has one row per example."""
        return replace(self, inputs=inputs, row_indices=np.arange(len(self)))

    def select_classes(self, classes: np.ndarray) -> "Examples":
        """Return the examples of the task that has only the sorted `classes`, which are renumbered."""
        indices, labels = self.task.select_classes(self.labels, classes)
        return replace(self[indices], labels=labels, class_count=len(classes))

    def select_none(self) -> "Examples":
        """Return an empty selection."""
        return self[:0]

    def split_holdout(self, fraction: float, seed: int) -> tuple["Examples", "Examples"]:
        """Return the remaining examples, and a holdout of about `fraction` of each class."""
        is_holdout = select_holdout(self.labels, self.groups, fraction, seed) & (fraction > 0)
        return self[~is_holdout], self[is_holdout]


def sample_capped_classes(labels: np.ndarray, max_count: int, seed: int) -> np.ndarray:
    """Return the sorted indices of about `max_count` examples. Only the largest classes are subsampled."""
    order = np.random.default_rng(seed).permutation(len(labels))
    order = order[labels[order].argsort(kind="stable")]
    rank_in_class = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    count = max(max_count, 2 * (labels.max() + 1))
    return np.sort(order[rank_in_class.argsort(kind="stable")[:count]])
