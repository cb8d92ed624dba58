"""The three inputs of every trainer: the data, the hyperparameters, and the runtime options."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from tailwise.config.methods import Method
from tailwise.config.recipe import Recipe
from tailwise.data.decoding import Size
from tailwise.losses.long_tail import LongTailLoss
from tailwise.losses.olm import compute_olm_logits
from tailwise.models.devices import DistributedContext
from tailwise.models.network import ModelFactory
from tailwise.tasks.base import Task
from tailwise.training.binary_loss import BinaryLongTailLoss
from tailwise.training.examples import Examples

type Criterion = LongTailLoss | BinaryLongTailLoss

_LOSSES: dict[str, Callable[[Method, np.ndarray, Any, float], Criterion]] = {
    "cross_entropy": lambda method, counts, _, alpha: LongTailLoss(method, counts, alpha=alpha, reduction="none"),
    "binary_cross_entropy": lambda method, _, frequencies, alpha: BinaryLongTailLoss(method, frequencies, alpha),
}
"""By `Task.loss_name`. Each takes the method, the class counts, the class frequencies and α."""


def create_method_criterion(method: Method, train: Examples, alpha: float) -> Criterion:
    """Return the loss of `method` for the task and the class sizes of `train`."""
    return _LOSSES[train.task.loss_name](method, train.class_counts, train.frequencies, alpha)


@dataclass(frozen=True, kw_only=True)
class TrainingData:
    """The examples to train and validate on."""

    train: Examples
    validation: Examples | None = None
    """Without it, the trainer cross-validates or holds out a fraction of `train`."""
    task: Task
    typical_size: Size | None = None
    """The median (height, width) of the original images. None if the inputs are features."""
    seed: int = 0
    """Seeds the folds, the holdout and the feature transform, which are shared by all plans."""


@dataclass(frozen=True, kw_only=True)
class TrainingPlan:
    """The model and its hyperparameters, with every default resolved."""

    mode: str
    model: str | ModelFactory
    input_size: Size
    method: Method
    recipe: Recipe
    alphas: tuple[float, ...]
    """The candidate values of α."""
    is_alpha_given: bool
    loss_name: str
    loss_factory: Callable[..., Any] | None
    """The user's function from the class counts to a loss, which replaces the method's loss."""
    validation_share: float | None
    effort: str
    seed: int
    allows_patch_head: bool = True

    def create_criterion(
        self, class_counts: np.ndarray, alpha: float, frequencies: np.ndarray | None = None
    ) -> Criterion:
        """Return the loss module, which maps outputs o (N, classes) and targets to losses (N,).

        A multi-label loss needs `frequencies`.
        """
        if self.loss_factory is not None:
            return _CustomLoss(self.loss_factory(class_counts.tolist()), alpha)
        return _LOSSES[self.loss_name](self.method, class_counts, frequencies, alpha)


@dataclass(frozen=True, kw_only=True)
class RuntimeOptions:
    """Where and how a trainer computes."""

    context: DistributedContext
    exact_features: bool = False
    """Compute frozen features in float32, as the float32 graph does, and not in int8 or half precision."""
    allows_second_pass: bool = True
    """Whether the frozen mode may run the backbone over the images again, to try a patch head."""
    checkpoint_directory: Path | None = None
    epoch_callback: Callable[[Tensor, Tensor, LongTailLoss], dict[str, Any]] | None = None
    """Called with an epoch's training outputs o, their labels and the criterion. The result is added to the epoch's
    history record. With a callback, every epoch is validated."""


class _CustomLoss(LongTailLoss):
    """Applies a user's loss function to α·o."""

    def __init__(self, loss: Callable[[Tensor, Tensor], Tensor], alpha: float) -> None:
        super().__init__("plain", alpha=alpha)
        self.loss = loss

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return self.loss(compute_olm_logits(input, self.alpha), target).expand(len(target))
