"""Adapters, and the head that they start from."""

import numpy as np
import pytest
import timm
import torch
from safetensors.numpy import load_file, save_file
from training_helpers import (
    DINOV2_SMALL,
    TrainingRun,
    create_data,
    create_digit_examples,
    create_runtime,
    save_timm_model,
)

from tailwise.config.train import TrainConfig
from tailwise.models.adapters import attach_adapters, merge_adapters
from tailwise.models.network import get_weights
from tailwise.training import loop
from tailwise.training.adapt import AdaptTrainer, fit_plan_to_budget
from tailwise.training.registry import create_plan
from tailwise.utils.errors import InputError

TEST_RESNET = "test_resnet.r160_in1k"
TRAIN = create_digit_examples(30, 15, 8)


@pytest.mark.parametrize(
    "architecture", ["test_vit", "test_resnet", "test_convnext", "test_nfnet", "test_efficientnet"]
)
def test_adapters_start_neutral_and_merge_into_the_same_function(architecture):
    torch.manual_seed(0)
    body = timm.create_model(architecture, **({"img_size": 32} if architecture == "test_vit" else {})).eval()
    images, names = torch.randn(2, 3, 32, 32), list(body.state_dict())
    original = body(images)
    attach_adapters(body, 2, (32, 32))
    torch.testing.assert_close(body(images), original)
    for parameter in body.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.1)
    adapted = body(images)
    merge_adapters(body)
    torch.testing.assert_close(body(images), adapted, atol=1e-4, rtol=1e-3)
    assert list(body.state_dict()) == names and not torch.allclose(adapted, original, atol=1e-4)


def test_a_model_without_dense_layers_is_refused():
    with pytest.raises(InputError, match="--mode finetune"):
        attach_adapters(torch.nn.Conv2d(3, 3, 3, groups=3), 2, (8, 8))


def test_the_head_classifies_before_any_step(download_weights):
    download_weights(DINOV2_SMALL)
    data = create_data(TRAIN)
    plan = AdaptTrainer.create_plan(TrainConfig(mode="adapt", image_size=28), data)
    network = AdaptTrainer(data, create_runtime()).initialize_network(TRAIN, plan)[0]
    test = create_digit_examples(10, 10, 10, skip=100)
    assert (network(torch.from_numpy(test.inputs))[0].argmax(1).numpy() == test.labels).mean() > 0.7
    sizes = np.array([(parameter.numel(), parameter.requires_grad) for parameter in network.parameters()])
    assert sizes.prod(1).sum() < 0.05 * sizes[:, 0].sum()


@pytest.mark.parametrize("completed_epochs", [1, 3])
def test_a_resumed_run_gives_the_same_low_rank_change(completed_epochs, download_weights, tmp_path, monkeypatch):
    download_weights(TEST_RESNET)
    options = {"mode": "adapt", "model": TEST_RESNET, "image_size": 32, "epochs": 3, "recipe": {"adapter_rank": 2}}
    whole, run_epoch, epochs = TrainingRun(TRAIN, **options), loop._EpochRunner.run_epoch, []

    def run_epoch_or_interrupt(runner, epoch, advance):
        epochs.append(epoch)
        if len(epochs) == completed_epochs + 1:
            raise KeyboardInterrupt
        return run_epoch(runner, epoch, advance)

    monkeypatch.setattr(loop, "_CHECKPOINT_INTERVAL_SECONDS", -1)
    monkeypatch.setattr(loop._EpochRunner, "run_epoch", run_epoch_or_interrupt)
    runtime = create_runtime(checkpoint_directory=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        TrainingRun(TRAIN, None, runtime, **options)
    weights = TrainingRun(TRAIN, None, runtime, **options).result.weights
    assert len(epochs) == len(whole.result.history) + 1
    assert all(np.array_equal(weights[name], whole.result.weights[name]) for name in weights)
    name, pretrained = "body.layer1.0.conv1.weight", get_weights(AdaptTrainer.build_network(TRAIN, whole.plan)[0])
    change = weights[name] - pretrained[name]
    assert np.linalg.matrix_rank(change.reshape(len(change), -1), rtol=1e-3) == 2


def test_the_budget_limits_the_epochs(download_weights):
    download_weights(DINOV2_SMALL)
    plan = AdaptTrainer.create_plan(TrainConfig(mode="adapt", image_size=224, epochs=8), create_data(TRAIN))
    small, medium, large = (
        fit_plan_to_budget(plan, count, create_runtime().context, 60) for count in (500, 2500, 9000)
    )
    assert (small.recipe.epochs, medium.recipe.epochs, large) == (8, 5, None)


@pytest.mark.parametrize(("architecture", "layer_decay"), [("test_resnet", 1), ("test_convnext", 0.75)])
def test_the_finetuning_rate_follows_the_size_of_the_weights(architecture, layer_decay, tmp_path):
    directories = [save_timm_model(tmp_path / name, architecture) for name in ("plain", "scaled")]
    path = tmp_path / "scaled" / "model.safetensors"
    save_file({name: np.asarray(10 * value) for name, value in load_file(path).items()}, path)
    data = create_data(create_digit_examples(4, 4))
    plain, scaled = (create_plan(TrainConfig(mode="finetune", model=name), data).recipe for name in directories)
    assert scaled.learning_rate == pytest.approx(10 * plain.learning_rate) and plain.layer_decay == layer_decay
    assert scaled.learning_rate * scaled.head_rate == pytest.approx(plain.learning_rate * plain.head_rate)
