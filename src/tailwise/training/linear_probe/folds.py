"""The cross-validation folds of the linear probe."""

from dataclasses import dataclass

import numpy as np

from tailwise.config.methods import Method
from tailwise.data.splits import ALWAYS_TRAIN, assign_folds
from tailwise.training.examples import Examples, sample_capped_classes

FOLD_COUNT = 5
HEAD_COUNT = FOLD_COUNT + 1
"""One head for each fold, and the final one."""
MAX_SEARCH_CLASS_COUNT = 128
_SAMPLED_CLASS_COUNT = 64
_MAX_EXAMPLE_COUNT = 20_000


@dataclass(frozen=True)
class Folds:
    """The examples that cross-validation uses (all, or a sample of a large set), and the fold of each."""

    indices: np.ndarray
    """Into the training examples."""
    assignments: np.ndarray
    """The fold of each of `indices`, or `ALWAYS_TRAIN`."""
    sample_weights: np.ndarray
    """(indices, FOLD_COUNT): the number of training examples that each represents in a fold's fit; 0 in its own."""

    @property
    def is_validated(self) -> np.ndarray:
        """The mask of the `indices` that belong to a fold."""
        return self.assignments != ALWAYS_TRAIN

    @property
    def validated_indices(self) -> np.ndarray:
        """The indices of the training examples that have out-of-fold outputs."""
        return self.indices[self.is_validated]

    def extend_assignments(self, groups: np.ndarray) -> np.ndarray:
        """Return the fold of every training example: that of its group, or any for a group outside the sample."""
        fold_by_group = np.arange(groups.max() + 1) % FOLD_COUNT
        fold_by_group[groups[self.indices]] = self.assignments
        return fold_by_group[groups]

    def compute_out_of_fold_outputs(self, inputs: np.ndarray, heads: np.ndarray) -> np.ndarray:
        """Return each validated example's outputs from its fold's head. `heads` is as `LinearHeadSolver` gives it."""
        outputs = np.zeros((len(inputs), heads.shape[2]), np.float32)
        for fold in range(FOLD_COUNT):
            in_fold = self.assignments == fold
            outputs[in_fold] = inputs[in_fold] @ heads[:-1, fold] + heads[-1, fold]
        return outputs[self.is_validated]


def create_folds(train: Examples, seed: int) -> Folds:
    """Assign stratified folds that keep each group together."""
    indices = sample_capped_classes(strata := train.strata, _MAX_EXAMPLE_COUNT, seed)
    sample = train[indices]
    assignments = assign_folds(sample.labels, sample.groups, FOLD_COUNT, seed)
    weights = np.bincount(strata)[strata[indices]] / np.bincount(strata[indices])[strata[indices]]
    return Folds(indices, assignments, (assignments[:, None] != np.arange(FOLD_COUNT)) * weights[:, None])


def select_search_sample(train: Examples, folds: Folds) -> tuple[Examples, Folds, np.ndarray]:
    """Return the task on which hyperparameters are compared, its folds, and their positions in `folds.indices`.

    The cost of a head grows with the square of the class count, so of many classes an even sample by size is taken.
    """
    if train.class_count <= MAX_SEARCH_CLASS_COUNT:
        return train, folds, np.arange(len(folds.indices))
    ranks = np.linspace(0, train.class_count - 1, _SAMPLED_CLASS_COUNT).round().astype(int)
    classes = np.sort(train.class_counts.argsort(kind="stable")[ranks])
    indices = train.task.select_classes(train.labels, classes)[0]
    positions = np.flatnonzero(np.isin(folds.indices, indices))
    sample_folds = Folds(
        indices.searchsorted(folds.indices[positions]), folds.assignments[positions], folds.sample_weights[positions]
    )
    return train.select_classes(classes), sample_folds, positions


def fit_stacking_weights(train: Examples, folds: Folds, member_logits: list[np.ndarray]) -> np.ndarray:
    """Return the weights (members, heads) of several models' out-of-fold logits. A fold's are fitted without it."""
    labels, assignments = train.labels[folds.validated_indices], folds.assignments[folds.is_validated]
    weights = np.ones((len(member_logits), HEAD_COUNT))
    for head in range(HEAD_COUNT):
        if (mask := assignments != head).any():
            members = [logits[mask] for logits in member_logits]
            weights[:, head] = train.task.fit_stacking_weights(members, labels[mask], train.class_counts)[0]
    return weights


def compute_sampling_weights(method: Method, train: Examples) -> np.ndarray:
    """Return how often per epoch the method's sampler draws each example, for use as a loss weight (examples, 1)."""
    return train.task.compute_sampling_weights(train.labels, train.class_count, method.sampling_power)[:, None]
