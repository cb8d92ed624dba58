"""Fitting the linear heads of all folds at once with preconditioned L-BFGS, warm-started along a path of α.

It saves 80% of `train` on clothing with cached features, against scikit-learn (benchmarks/optimizations.py).
"""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from tailwise.training.inputs import Criterion
from tailwise.training.linear_probe.lbfgs import minimize_lbfgs

DEFAULT_ITERATION_COUNT = 14
_MAX_BATCH_OUTPUT_COUNT = 2_000_000
_SGD_PASS_COUNT, _SGD_BATCH_COUNT = 5, 16
_SGD_RATE = 0.1
"""Relative to a Newton step with a diagonal Hessian. It decays linearly to zero."""
_SGD_DAMPING = 0.01
"""The fraction of the inputs' total variance that is added to each one's."""


class LinearHeadSolver:
    """Minimizes Σ sample_weight·loss(α·o) + ½‖W‖² for several heads that share their inputs.

    Under this fixed penalty, α is equivalent to dividing the penalty by α², so searching α tunes the regularization.
    """

    def __init__(
        self,
        inputs: np.ndarray,
        labels: np.ndarray,
        class_count: int,
        sample_weights: np.ndarray,
        gains: np.ndarray,
        device: torch.device,
    ) -> None:
        """`inputs` is (examples, width), `sample_weights` (examples, heads), and `gains` (width, heads)."""
        self.inputs, self.labels = torch.from_numpy(inputs).to(device), torch.tensor(labels, device=device)
        self.sample_weights = self.inputs.new_tensor(sample_weights)
        # The last row of the solution is the bias.
        self.gains = self.inputs.new_tensor(np.vstack([gains, np.ones(gains.shape[1])]))[..., None]
        squared_norms = self.inputs.new_tensor(np.append(np.einsum("ij,ij->j", inputs, inputs), len(inputs)))
        self.mean_squares = squared_norms[:, None, None] / len(inputs)
        self.curvature = 0.3 / class_count * self.sample_weights.mean() * squared_norms[:, None, None] * self.gains**2
        self.solution = self.inputs.new_zeros(len(squared_norms), sample_weights.shape[1], class_count)
        self.alpha = 1.0
        self.blocks = _find_nonzero_blocks(gains > 0, class_count)

    def solve_heads(self, criterion: Criterion, iteration_count: int = DEFAULT_ITERATION_COUNT) -> np.ndarray:
        """Return the heads (width + 1, heads, classes) at `criterion.alpha`, starting from the previous solution."""
        alpha, criterion = criterion.alpha, criterion.to(self.inputs.device)
        # A diagonal preconditioner, under which a dozen iterations are enough.
        scale = (1 + self.curvature * alpha**1.5).rsqrt()

        def compute_objective(point: Tensor) -> tuple[float, Tensor]:
            solution = point * scale
            loss, gradient = self._compute_loss_and_gradient(solution, criterion)
            gradient[:-1] += solution[:-1]
            return loss + solution[:-1].square().sum().item() / 2, gradient * scale

        start = self.solution * (self.alpha / alpha) / scale
        self.solution, self.alpha = minimize_lbfgs(compute_objective, start, iteration_count) * scale, alpha
        return (self.solution * self.gains).cpu().numpy()

    def approximate_heads(self, criterion: Criterion) -> np.ndarray:
        """As `solve_heads`, but from zero and by a few passes of preconditioned SGD. `labels` are class indices.

        With many classes this validates as well as the exact solution, for a tenth of the passes, provided that the
        loss expects each class as often as it is weighted. Otherwise the rare classes stay far from converged.
        """
        criterion, (_, head_count, class_count) = criterion.to(self.inputs.device), self.solution.shape
        class_weights = self.inputs.new_zeros(class_count, head_count).index_add_(0, self.labels, self.sample_weights)
        variances = self.mean_squares * self.gains**2
        variances[:-1] = 2 * variances[:-1] + _SGD_DAMPING * variances[:-1].sum(0)
        rates = _SGD_RATE / (1 + criterion.alpha**2 * class_weights.T * variances)
        solution, generator = torch.zeros_like(self.solution), torch.Generator().manual_seed(0)
        orders = [torch.randperm(len(self.inputs), generator=generator) for _ in range(_SGD_PASS_COUNT)]
        batches = [batch for order in orders for batch in order.tensor_split(_SGD_BATCH_COUNT)]
        for step, batch in enumerate(batches):
            gradient = self._compute_loss_and_gradient(solution, criterion, batch)[1].mul_(_SGD_BATCH_COUNT)
            gradient[:-1] += solution[:-1]
            solution.addcmul_(gradient, rates, value=step / len(batches) - 1)
        return (solution * self.gains).cpu().numpy()

    def _compute_loss_and_gradient(
        self, solution: Tensor, criterion: Criterion, indices: Tensor | slice = slice(None)
    ) -> tuple[float, Tensor]:
        """Return the weighted loss of the examples at `indices` and its gradient, without the penalty."""
        heads = solution * self.gains
        _, head_count, class_count = heads.shape
        weight = heads.flatten(1)
        total_loss, gradient = 0.0, torch.zeros_like(weight)
        batch_size = max(1, _MAX_BATCH_OUTPUT_COUNT // (head_count * class_count))
        tensors = (self.inputs[indices], self.labels[indices], self.sample_weights[indices])
        for inputs, labels, sample_weights in zip(*(tensor.split(batch_size) for tensor in tensors), strict=True):
            outputs = weight[-1].repeat(len(inputs), 1)
            for rows, columns in self.blocks:
                outputs[:, columns].addmm_(inputs[:, rows], weight[rows, columns])
            outputs.requires_grad_()
            with torch.enable_grad():
                losses = criterion(outputs.view(-1, class_count), labels.repeat_interleave(head_count, 0))
                loss = losses @ sample_weights.flatten()
                (output_gradient,) = torch.autograd.grad(loss, outputs)
            total_loss += loss.item()
            for rows, columns in self.blocks:
                gradient[rows, columns].addmm_(inputs[:, rows].T, output_gradient[:, columns])
            gradient[-1] += output_gradient.sum(0)
        return total_loss, gradient.view_as(heads).mul_(self.gains)


def _find_nonzero_blocks(is_used: np.ndarray, class_count: int) -> list[tuple[slice, slice]]:
    """Return the (rows, columns) of the flattened weight that can be nonzero. `is_used` is (width, heads)."""
    edges = [0, *np.flatnonzero((is_used[1:] != is_used[:-1]).any(1)) + 1, len(is_used)]
    runs = [(slice(start, end), np.flatnonzero(is_used[start])) for start, end in pairwise(edges)]
    return [(rows, slice(heads[0] * class_count, (heads[-1] + 1) * class_count)) for rows, heads in runs if len(heads)]
