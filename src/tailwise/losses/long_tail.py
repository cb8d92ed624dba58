"""One parameterized loss that implements every method in `METHODS`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tailwise.config.methods import LDAM_SCALE, Method, get_method
from tailwise.losses.olm import REDUCTIONS, compute_olm_logits
from tailwise.losses.per_class import (
    PerClassValues,
    broadcast_to_outputs,
    compute_log_prior,
    convert_per_class_values,
    replace_zero_counts,
    upcast_half_precision,
)
from tailwise.utils.errors import InputError, check_alpha, check_choice


class LongTailLoss(nn.Module):
    """The loss of a long-tail method, composed with α.

    For outputs o, true class k and class frequencies π:

        z_j = α·(scale_j·o_j − margin_k·[j = k]) + τ·log π_j
        loss = weight_k · (1 − softmax(z)_k)^γ · cross_entropy(z, k)

    Call it with outputs (N, C, ...) and class indices (N, ...). It returns a scalar, or with reduction="none" shape
    (N, ...). An example is weighted by its true class alone, and "mean" divides by the number of examples, not by
    the sum of the weights. So weights apply at batch size 1, and accumulated gradients equal those of one batch.

    Args:
        method: A name in `METHODS`, or a `Method`.
        class_counts: Training examples per class, shape (C,), or a mapping or pandas Series keyed by class index.
            Required by every method that depends on the class sizes.
        alpha: The multiplier α. The default is 1, or with a margin LDAM's scale of 30, which α replaces.
        weight: Loss weight per class, in the same forms as `class_counts`. It replaces the method's own weights,
            which average 1 over the training set.
        ignore_index: The target value that contributes no loss.
        reduction: "mean", "sum" or "none".
        label_smoothing: The probability mass, from 0 to 1, that is spread uniformly over the classes.
        **options: Fields of `Method` to override, such as `focal_gamma=1`.

    Examples:
        >>> criterion = LongTailLoss("focal", weight=[1, 3])
        >>> round(criterion(torch.zeros(1, 2), torch.tensor([1])).item(), 4)
        0.5199
    """

    weight: Tensor | None
    offset: Tensor | None
    margin: Tensor | None
    scale: Tensor | None

    def __init__(
        self,
        method: str | Method,
        class_counts: PerClassValues | None = None,
        *,
        alpha: float | None = None,
        weight: PerClassValues | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__()
        check_choice("reduction", reduction, REDUCTIONS)
        self.method = config = get_method(method, **options)
        self.alpha = check_alpha((LDAM_SCALE if config.margin else 1.0) if alpha is None else alpha)
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.label_smoothing = label_smoothing
        self.progress = 0.0

        def require_counts() -> Tensor:
            if class_counts is None:
                raise InputError(f"method={method!r} needs class_counts, the number of examples per class, got None.")
            return convert_per_class_values(class_counts, "class_counts")

        buffers = dict.fromkeys(("weight", "offset", "margin", "scale"))
        if weight is not None:
            buffers["weight"] = convert_per_class_values(weight, "weight")
        elif config.weight_power:
            buffers["weight"] = _compute_class_weights(require_counts(), config)
        if config.tau:
            buffers["offset"] = config.tau * compute_log_prior(require_counts())
        if config.margin:
            counts = replace_zero_counts(require_counts())
            buffers["margin"] = config.margin * (counts.min() / counts) ** 0.25
        if config.scale_gamma:
            counts = replace_zero_counts(require_counts())
            buffers["scale"] = (counts / counts.max()) ** config.scale_gamma
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)

    def set_epoch(self, epoch: int, epochs: int) -> None:
        """Set the training progress, which activates a deferred method's weights. `epoch` counts from 0."""
        self.progress = compute_training_progress(epoch, epochs)

    def compute_logits(self, outputs: Tensor, target: Tensor) -> Tensor:
        """Compute the formula's z, shape (N, C, ...), from outputs (N, C, ...) and class indices (N, ...)."""
        outputs = upcast_half_precision(outputs)
        if self.scale is not None:
            outputs = outputs * broadcast_to_outputs(self.scale, outputs)
        if self.margin is not None:
            one_hot = torch.zeros_like(outputs).scatter_(1, target.unsqueeze(1), 1.0)
            outputs = outputs - one_hot * broadcast_to_outputs(self.margin, outputs)
        return compute_olm_logits(outputs, self.alpha, self.offset)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """Compute the loss of outputs (N, C, ...) for class indices (N, ...)."""
        if target.is_floating_point():
            raise InputError(
                f"target must be class indices, got dtype {target.dtype}. For soft targets use OLMLoss or mixup()."
            )
        is_labelled = target != self.ignore_index
        target = target * is_labelled
        logits = self.compute_logits(input, target)
        losses = F.cross_entropy(logits, target, reduction="none", label_smoothing=self.label_smoothing)
        if self.method.focal_gamma:
            error_probability = -torch.expm1(-F.cross_entropy(logits, target, reduction="none"))
            # The clamp keeps the gradient finite at error_probability = 0 when focal_gamma < 1.
            losses = losses * error_probability.clamp_min(1e-12) ** self.method.focal_gamma
        if self.weight is not None and self.progress >= self.method.defer:
            losses = losses * broadcast_to_outputs(self.weight, logits).flatten()[target]
        losses = losses * is_labelled
        if self.reduction == "none":
            return losses
        return losses.sum() if self.reduction == "sum" else losses.sum() / is_labelled.sum().clamp_min(1)


def compute_training_progress(epoch: int, epochs: int) -> float:
    """Compute epoch / epochs. The last epoch gives 1, so that a deferred method activates in every run."""
    return 1.0 if epoch >= epochs - 1 else epoch / epochs


def _compute_class_weights(counts: Tensor, method: Method) -> Tensor:
    """Compute inverse (effective) class sizes, shape (C,), normalized to mean 1 over the training examples."""
    sizes = replace_zero_counts(counts).double()
    beta = 1 - 1 / max(counts.sum().item(), 1) if method.beta == "auto" else method.beta
    if beta < 1:
        sizes = (1 - beta**sizes) / (1 - beta)
    weights = sizes**-method.weight_power
    return (weights * counts.sum() / (weights * counts).sum()).float()
