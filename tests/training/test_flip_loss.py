"""The loss of predicting a flip."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from training_helpers import TrainingRun, create_digit_examples

from tailwise.models.network import load_network
from tailwise.training.flip_loss import compute_flip_losses


@pytest.mark.parametrize("seed", range(3))
def test_the_class_loss_and_the_flip_loss_sum_to_the_joint_cross_entropy(seed):
    torch.manual_seed(seed)
    (outputs, opposite), offset, labels = torch.randn(2, 9, 5), torch.randn(5), torch.randint(5, (9,))
    losses = F.cross_entropy(3 * outputs + offset, labels, reduction="none")
    expected = F.cross_entropy(torch.cat([3 * outputs + offset, 3 * opposite + offset], 1), labels, reduction="none")
    torch.testing.assert_close(losses + compute_flip_losses(outputs, opposite, 3, offset), expected)


def measure_upright_probability(flip_loss):
    recipe = {"batch_size": 32, "mirrors": 2, "flip_loss": flip_loss}
    result = TrainingRun(create_digit_examples(2, 2, 60, 2, 60), model="fast-cnn-tiny", epochs=12, recipe=recipe).result
    network, examples = load_network(result.model, result.weights), create_digit_examples(0, 0, 20, 0, 20, skip=80)
    with torch.no_grad():
        outputs, features = network(torch.from_numpy(examples.inputs))
        inverted = network.apply_head(features, torch.tensor([[0.0, 1.0]]))
        return np.exp(-compute_flip_losses(outputs, inverted, result.alpha, torch.zeros(5)).mean().item())


def test_the_flip_loss_trains_a_network_to_recognize_upright_images():
    assert measure_upright_probability(1) > measure_upright_probability(0) + 0.1
