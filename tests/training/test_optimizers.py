"""The optimizers equal their reference implementations."""

import pytest
import torch

from tailwise.config.recipe import Recipe
from tailwise.models.network import Network
from tailwise.training.linear_probe.lbfgs import minimize_lbfgs
from tailwise.training.optimizers import ConvolutionMuon, MomentumSGD, build_optimizers


def test_the_learning_rate_decays_from_the_last_layer_to_the_first():
    layers = [torch.nn.Linear(2, 2) for _ in range(25)]
    network = Network(torch.nn.Identity(), torch.nn.Sequential(*layers[:24]), layers[24], 2)
    (optimizer,) = build_optimizers(network, Recipe(learning_rate=1, head_rate=3, layer_decay=0.5))
    rates = {parameter: group["lr"] for group in optimizer.param_groups for parameter in group["params"]}
    assert [rates[layer.weight] for layer in layers] == [0.5 ** (11 - index // 2) for index in range(24)] + [3]


def test_muon_equals_the_direct_newton_schulz_iteration():
    torch.manual_seed(0)
    weight = torch.randn(24, 16, 3, 3)
    weight *= 24**0.5 / weight.norm()
    initial, weight.grad = weight.clone(), torch.randn_like(weight) * torch.rand(24, 1, 1, 1) ** 3
    x = weight.grad.flatten(1).double() / weight.grad.norm()
    for _ in range(3):
        x = 3.4445 * x - 4.775 * x @ x.T @ x + 2.0315 * x @ x.T @ x @ x.T @ x
    ConvolutionMuon([weight], 1.0, 0.6).step()
    torch.testing.assert_close((initial - weight).flatten(1), x.float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("nesterov", [False, True])
def test_momentum_sgd_equals_pytorchs(nesterov):
    actual, expected, without_gradient = torch.ones(5), torch.ones(5), torch.ones(1)
    options = {"lr": 0.1, "weight_decay": 0.01}
    optimizers = [
        MomentumSGD([{"params": [actual], **options}, {"params": [without_gradient], **options}], nesterov),
        torch.optim.SGD([expected], momentum=0.9, nesterov=nesterov, foreach=True, **options),
    ]
    for gradient in torch.randn(4, 5):
        actual.grad, expected.grad = gradient.clone(), gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert torch.equal(actual, expected) and without_gradient == 1


def test_lbfgs_minimizes_a_badly_scaled_function_that_overflows_at_the_first_step():
    scales = torch.tensor([1.0, 10.0, 100.0])

    def compute_objective(point):
        return (scales * (point - 2).cosh()).sum().item(), scales * (point - 2).sinh()

    torch.testing.assert_close(
        minimize_lbfgs(compute_objective, torch.zeros(3), 60), torch.full((3,), 2.0), atol=0.02, rtol=0
    )
