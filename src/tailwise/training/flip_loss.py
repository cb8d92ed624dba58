"""Predicting an image's flip as a second task, which delays the memorization of a small training set."""

import torch
import torch.nn.functional as F
from torch import Tensor


def invert_last_flip(flip_mask: Tensor) -> Tensor:
    """Return the 0/1 `flip_mask` (N, directions) with its last direction inverted."""
    return torch.cat([flip_mask[:, :-1], 1 - flip_mask[:, -1:]], 1)


def compute_flip_losses(outputs: Tensor, opposite_outputs: Tensor, alpha: float, offset: Tensor) -> Tensor:
    """Return −log P(true flip) (N,), from the outputs o (N, classes) under the true flip and under the opposite one.

    Its sum with the class's cross-entropy is the cross-entropy over all pairs of a class and a flip (Lee et al., 2020).
    """
    true_score, opposite_score = ((alpha * values + offset).logsumexp(1) for values in (outputs, opposite_outputs))
    return F.softplus(opposite_score - true_score)
