"""The loss of a long-tail method for multi-label targets."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tailwise.config.methods import Method
from tailwise.losses.long_tail import compute_training_progress
from tailwise.losses.olm import compute_olm_logits


class BinaryLongTailLoss(nn.Module):
    """Maps outputs o (N, labels) and targets of 1, 0 or −1 (uncertain) to each example's summed loss (N,).

    For a label with the prior odds r, the loss is the binary cross-entropy of α·o + τ·log r. Drawing an image more
    often would raise all of its labels, so resampling is a weight here: a positive has the weight r ** −p, where
    p = 1 − sampling_power + weight_power.
    """

    offset: Tensor
    positive_weight: Tensor

    def __init__(self, method: Method, frequencies: np.ndarray, alpha: float) -> None:
        super().__init__()
        self.method, self.alpha, self.progress = method, alpha, 0.0
        odds = torch.tensor(frequencies / (1 - frequencies), dtype=torch.float32)
        self.register_buffer("offset", method.tau * odds.log(), persistent=False)
        power = 1 - method.sampling_power + method.weight_power
        self.register_buffer("positive_weight", odds**-power, persistent=False)

    def set_epoch(self, epoch: int, epochs: int) -> None:
        """Set the training progress, which activates a deferred method's weights."""
        self.progress = compute_training_progress(epoch, epochs)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """Return the losses (N,)."""
        logits, is_positive = compute_olm_logits(input, self.alpha, self.offset), target > 0
        losses = F.binary_cross_entropy_with_logits(logits, is_positive.to(logits.dtype), reduction="none")
        if self.method.focal_gamma:
            losses = losses * (-torch.expm1(-losses)).clamp_min(1e-12) ** self.method.focal_gamma
        if self.progress >= self.method.defer:
            losses = losses * torch.where(is_positive, self.positive_weight, 1)
        return (losses * (target >= 0)).sum(1)
