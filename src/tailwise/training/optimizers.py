"""Optimizers and learning rate schedules."""

from collections import defaultdict
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from tailwise.config.recipe import Recipe
from tailwise.models.network import Network


class Optimizer(Protocol):
    """The part of `torch.optim.Optimizer` that the loop, the checkpoints and `GradScaler` use.

    The classes here do not inherit from it: its constructor imports PyTorch's compiler, which takes seconds.
    """

    param_groups: list[dict[str, Any]]
    state: defaultdict[Tensor, Any]

    def step(self) -> Any:
        """Update each parameter that has a gradient."""

    def zero_grad(self) -> None:
        """Delete the parameters' gradients."""


class _BaseOptimizer:
    def __init__(self, param_groups: list[dict[str, Any]]) -> None:
        self.param_groups = param_groups
        self.state: defaultdict[Tensor, Any] = defaultdict(dict)

    def zero_grad(self) -> None:
        """Delete the parameters' gradients."""
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None


class MomentumSGD(_BaseOptimizer):
    """`torch.optim.SGD` with momentum 0.9, through its functional form. Each group has "lr" and "weight_decay"."""

    def __init__(self, param_groups: list[dict[str, Any]], nesterov: bool) -> None:
        super().__init__(param_groups)
        self.nesterov = nesterov

    @torch.no_grad()
    def step(self) -> None:
        """Update each parameter that has a gradient."""
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            buffers = [self.state[parameter].get("momentum_buffer") for parameter in parameters]
            sgd(
                parameters,
                [parameter.grad for parameter in parameters],
                buffers,
                foreach=True,
                weight_decay=group["weight_decay"],
                momentum=0.9,
                lr=group["lr"],
                dampening=0,
                nesterov=self.nesterov,
                maximize=False,
            )
            for parameter, buffer in zip(parameters, buffers, strict=True):
                self.state[parameter]["momentum_buffer"] = buffer


class ConvolutionMuon(_BaseOptimizer):
    """Muon (Jordan et al., 2024) for 4-D convolution weights. `torch.optim.Muon` accepts only matrices."""

    def __init__(self, weights: list[Tensor], lr: float, momentum: float) -> None:
        super().__init__([{"params": weights, "lr": lr, "momentum": momentum}])

    @torch.no_grad()
    def step(self) -> None:
        """Update each weight along its orthogonalized Nesterov momentum."""
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
                velocity.mul_(group["momentum"]).add_(weight.grad)
                direction = weight.grad.add(velocity, alpha=group["momentum"]).permute(0, 2, 3, 1)
                update = _orthogonalize_matrix(direction.reshape(len(weight), -1))
                # Batch norm cancels the weight's scale, so a fixed norm replaces weight decay.
                weight.mul_(len(weight) ** 0.5 / weight.norm())
                weight.add_(update.view(direction.shape).permute(0, 3, 1, 2), alpha=-group["lr"])


def build_optimizers(network: Network, recipe: Recipe) -> list[Optimizer]:
    """Return SGD or AdamW for the trainable parameters, followed by Muon for the convolutions if the recipe asks."""
    groups: dict[tuple[float, float], list[Tensor]] = {}
    convolution_weights: list[Tensor] = []
    body_parameters = list(network.body.parameters())
    # Parameters are registered in the order of their layers.
    factors = {p: recipe.layer_decay ** (12 * i // len(body_parameters)) for i, p in enumerate(body_parameters[::-1])}
    for parameter in network.parameters():
        if not parameter.requires_grad:
            continue
        if recipe.optimizer == "muon" and parameter.ndim == 4:
            convolution_weights.append(parameter)
            continue
        rate = recipe.learning_rate * factors.get(parameter, recipe.head_rate)
        # The published CIFAR-LT recipe, which the step schedule follows, also decays biases and norm weights.
        decay = recipe.weight_decay * (parameter.ndim > 1 or recipe.schedule == "step")
        groups.setdefault((rate, decay), []).append(parameter)
    options = [{"params": members, "lr": rate, "weight_decay": decay} for (rate, decay), members in groups.items()]
    optimizers: list[Optimizer] = [
        torch.optim.AdamW(options, foreach=True)
        if recipe.optimizer == "adamw"
        else MomentumSGD(options, recipe.nesterov)
    ]
    if convolution_weights:
        rate = 1.3 * recipe.learning_rate * ((1 - recipe.muon_momentum) / (1 - Recipe.muon_momentum)) ** 0.5
        optimizers.append(ConvolutionMuon(convolution_weights, rate, recipe.muon_momentum))
    return optimizers


def compute_rate_factor(schedule: str, progress: float) -> float:
    """Return the factor on the learning rate when the fraction `progress` of training is complete."""
    if schedule == "step":
        return min(1, progress / 0.025) * 0.01 ** ((progress >= 0.8) + (progress >= 0.9))
    return min(progress / 0.1, (1 - progress) / 0.9)


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Apply three Newton–Schulz iterations with Muon's coefficients, computed on the smaller Gram matrix."""
    matrix = matrix / (matrix.norm() + 1e-7)
    gram, factors = matrix @ matrix.T, []
    for is_last in (False, False, True):
        factors.append(factor := torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315))
        factor.diagonal().add_(3.4445)
        gram = gram if is_last else factor @ gram @ factor
    return torch.linalg.multi_dot([*factors, matrix])
