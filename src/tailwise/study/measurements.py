"""Per-run measurements: the distribution of loss and gradient over examples, and test scores."""

from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tailwise.losses.stages import Criterion

QUANTITIES = ("loss", "gradient", "plain_loss", "plain_gradient")
"""The loss and the norm of its gradient at the outputs: as trained, and under cross-entropy of the same outputs."""
EXAMPLE_GROUPS = ("largest third", "middle third", "smallest third", "misclassified")
"""The first three partition the examples by class size. The fourth overlaps them."""
TEST_BLOCK_COUNT = 20
MAX_PHASE_COUNT = 10
MAX_SIZE_BIN_COUNT = 10


def assign_class_thirds(class_counts: np.ndarray) -> np.ndarray:
    """Assign each class 0 (largest third of the classes), 1 or 2 (smallest third). Shape (C,)."""
    rank = (-class_counts).argsort(kind="stable").argsort()
    return np.rint(np.clip(3 * rank / (len(rank) - 1) - 0.5, 0, 2)).astype(int)


def measure_epoch(class_thirds: Tensor, outputs: Tensor, labels: Tensor, criterion: Criterion) -> dict[str, Tensor]:
    """Measure an epoch's training outputs (N, C), without α and without a device synchronization.

    Returns "train_accuracy", and "group_sums" (QUANTITIES, EXAMPLE_GROUPS): sums over each group, divided by N.
    """
    outputs = outputs.detach().float().requires_grad_()
    values = []
    with torch.enable_grad():
        for losses in (criterion(outputs, labels), F.cross_entropy(outputs, labels, reduction="none")):
            values += [losses.detach(), torch.autograd.grad(losses.sum(), outputs)[0].norm(dim=1)]
    thirds, is_misclassified = class_thirds.to(labels.device)[labels], outputs.argmax(1) != labels
    membership = torch.stack([thirds == 0, thirds == 1, thirds == 2, is_misclassified])
    return {
        "group_sums": (torch.stack(values)[:, None] * membership).mean(2),
        "train_accuracy": 1 - is_misclassified.float().mean(),
    }


def summarize_phases(group_sums: np.ndarray) -> dict[str, list[float]]:
    """Average (epochs, QUANTITIES, EXAMPLE_GROUPS) within phases of training, and flatten it per quantity."""
    phases = np.array_split(group_sums, min(MAX_PHASE_COUNT, len(group_sums)))
    means = np.stack([phase.mean(0) for phase in phases], axis=1)
    return {name: round_values(values.ravel(), 3) for name, values in zip(QUANTITIES, means, strict=True)}


def compute_block_scores(labels: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """Split balanced accuracy into the scores of stratified test blocks, whose mean it is.

    The variation of two runs' differences over the blocks estimates the sampling error of the test set.
    """
    block_count, class_counts = min(TEST_BLOCK_COUNT, len(labels)), np.bincount(labels)
    blocks = labels.argsort(kind="stable").argsort() % block_count
    contributions = (predictions == labels) / class_counts[labels] / np.count_nonzero(class_counts)
    return block_count * np.bincount(blocks, contributions)


def bin_classes_by_size(class_counts: np.ndarray, test_labels: np.ndarray) -> list[np.ndarray]:
    """Group the classes that have test images into bins of ascending training set size."""
    classes = np.unique(test_labels)
    return np.array_split(classes[class_counts[classes].argsort(kind="stable")], min(MAX_SIZE_BIN_COUNT, len(classes)))


def round_values(values: Iterable[float], digits: int = 4) -> list[float]:
    """Round to significant digits, which keeps runs.csv small."""
    return [float(f"{value:.{digits}g}") for value in values]
