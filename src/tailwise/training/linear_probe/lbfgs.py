"""L-BFGS on any device. `torch.optim.LBFGS` imports PyTorch's compiler, which takes longer than fitting a head."""

from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_HISTORY_SIZE = 8
_ARMIJO_FRACTION = 1e-4
_MAX_BACKTRACK_COUNT = 20
_RELATIVE_TOLERANCE = 1e-7
"""The resolution of a float32 objective."""


def minimize_lbfgs(objective: Callable[[Tensor], tuple[float, Tensor]], start: Tensor, iteration_count: int) -> Tensor:
    """Return the point after at most `iteration_count` steps. `objective` returns the value and the gradient.

    The first trial step is the negative gradient, so the problem should be scaled to a curvature of about 1.
    """
    point, (value, gradient) = start, objective(start)
    history: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=_HISTORY_SIZE)
    for _ in range(iteration_count):
        step = -_apply_inverse_hessian(gradient, history)
        for _ in range(_MAX_BACKTRACK_COUNT):
            predicted_decrease = -_compute_dot_product(gradient, step).item()
            if predicted_decrease <= _RELATIVE_TOLERANCE * abs(value):
                return point
            new_value, new_gradient = objective(point + step)
            if value - new_value >= _ARMIJO_FRACTION * predicted_decrease:
                break
            # The minimum of the parabola through both values, within safeguards. NaN gives the lower one.
            step *= min(0.5, max(0.1, predicted_decrease / (2 * (new_value - value + predicted_decrease))))
        else:
            return point
        gradient_change = new_gradient - gradient
        if (curvature := _compute_dot_product(step, gradient_change)) > 0:
            history.append((step, gradient_change, curvature))
        point, value, gradient = point + step, new_value, new_gradient
    return point


def _apply_inverse_hessian(gradient: Tensor, history: Sequence[tuple[Tensor, Tensor, Tensor]]) -> Tensor:
    """Run the two-loop recursion over (step, gradient change, their dot product), oldest first."""
    direction, coefficients = gradient.clone(), []
    for step, gradient_change, curvature in reversed(history):
        coefficients.append(_compute_dot_product(step, direction) / curvature)
        direction.addcmul_(gradient_change, -coefficients[-1])
    if history:
        _, gradient_change, curvature = history[-1]
        direction *= curvature / _compute_dot_product(gradient_change, gradient_change)
    for (step, gradient_change, curvature), coefficient in zip(history, reversed(coefficients), strict=True):
        direction.addcmul_(step, coefficient - _compute_dot_product(gradient_change, direction) / curvature)
    return direction


def _compute_dot_product(left: Tensor, right: Tensor) -> Tensor:
    return torch.dot(left.flatten(), right.flatten())
