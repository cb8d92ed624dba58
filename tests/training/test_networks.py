"""Training whole networks: recipes, methods, and the loop."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from training_helpers import (
    DEVICES,
    TrainingRun,
    create_data,
    create_digit_examples,
    create_examples,
    create_runtime,
    requires_cuda,
    save_timm_model,
)

from tailwise.config.methods import METHODS
from tailwise.config.train import TrainConfig
from tailwise.models.devices import DistributedContext
from tailwise.training import loop
from tailwise.training.registry import create_plan

FAST_OPTIONS = {"model": "fast-cnn-tiny", "epochs": 8, "recipe": {"batch_size": 32}}


def create_marked_examples(count, shape, draw_mark):
    random = np.random.default_rng(count)
    images, labels = random.integers(0, 90, (count, *shape), np.uint8), np.arange(count) % 3 == 0
    for image, label in zip(images, labels, strict=True):
        draw_mark(image, label, random)
    return create_examples(images, labels)


def draw_arrow(image, points_left, random):
    row, tip = random.integers(5, 11), random.integers(9, 14)
    image[row, tip - 8 : tip] = 255
    for step in range(4):
        image[[row - step, row + step], tip - step] = 255
    image[:] = image[:, ::-1] if points_left else image


def draw_vertical_arrow(image, points_up, random):
    draw_arrow(image.T, points_up, random)


def draw_box_at_right_edge(image, is_marked, random):
    image[8:24, -10:-2] += np.uint8(150 * is_marked)


@pytest.mark.parametrize(
    ("shape", "draw_mark", "options"),
    [
        ((16, 16), draw_arrow, {}),
        ((16, 16), draw_arrow, {"epochs": 20, "recipe": {"batch_size": 32, "mirrors": 2, "flip_loss": 1}}),
        ((32, 160), draw_box_at_right_edge, {}),
        ((16, 16), draw_vertical_arrow, {"epochs": 20, "recipe": {"batch_size": 32, "mirrors": 2}}),
    ],
)
def test_directions_and_long_images_are_learned_despite_flips(shape, draw_mark, options):
    run = TrainingRun(create_marked_examples(120, shape, draw_mark), **FAST_OPTIONS | options)
    assert run.compute_score(create_marked_examples(60, shape, draw_mark)) > 0.9


def test_mixup_keeps_the_labels_of_classes_that_are_mirror_images():
    options = FAST_OPTIONS | {"epochs": 20, "recipe": {"batch_size": 64, "mixup": 0.01}}
    history = TrainingRun(create_marked_examples(240, (16, 16), draw_arrow), **options).result.history
    assert np.mean([record["loss"] for record in history[14:20]]) < 0.15


def test_settle_reestimates_batch_norm_statistics_and_changes_no_weight():
    recipe = {"mixup": 1.0, "batch_size": 16, "learning_rate": 1e-6}
    mixed, settled = (
        TrainingRun(create_digit_examples(40, 30, 20), model="resnet8", epochs=12, recipe=recipe | {"settle": settle})
        .result.weights
        for settle in (False, True)
    )  # fmt: skip
    assert all(np.array_equal(mixed[name], settled[name]) for name in mixed if name.endswith(("weight", "bias")))
    assert (settled["body.1.running_var"] > mixed["body.1.running_var"]).all()


@pytest.mark.parametrize("device", DEVICES)
def test_many_classes_select_the_wide_cnn(device):
    images, labels = np.random.default_rng(84).integers(0, 90, (84, 16, 16), np.uint8), np.arange(84) % 21
    images[np.arange(84), labels % 16] = np.where(labels < 16, 255, 0)[:, None]
    examples = create_examples(images, labels)
    run = TrainingRun(examples, None, create_runtime(device), mode="scratch", epochs=12, recipe={"batch_size": 32})
    assert run.result.settings["model"] == "fast-cnn-wide" and run.compute_score(examples) > 0.3


@pytest.mark.parametrize(("effort", "expected"), [("normal", (1, 0)), ("high", (2, 1))])
def test_many_classes_predict_vertical_flips_only_at_high_effort(effort, expected):
    data = create_data(create_examples(np.zeros((84, 16, 16), np.uint8), np.arange(84) % 21))
    recipe = create_plan(TrainConfig(mode="scratch", effort=effort), data).recipe
    assert (recipe.mirrors, recipe.flip_loss) == expected


@pytest.mark.parametrize("options", [{"alpha": 32}, {"method": "ldam"}])
def test_a_large_alpha_does_not_diverge(options):
    result = TrainingRun(create_digit_examples(90, 30, 10), model="resnet8", epochs=8, **options).result
    assert result.history[-1]["loss"] < 0.8 * result.history[0]["loss"] and result.alpha == options.get("alpha", 30)


def test_the_epoch_with_the_best_balanced_accuracy_is_kept():
    class ScriptedModel(torch.nn.Module):
        """Predicts the large class, except in epoch 2, when its recalls are 0.9 and 0.8."""

        def __init__(self, class_count):
            super().__init__()
            self.unused = torch.nn.Parameter(torch.zeros(1))
            self.register_buffer("epoch", torch.zeros(()))

        def forward(self, images):
            self.epoch += self.training
            predicts_small = (images[:, 0, 8, 8] > 0) * (self.epoch == 2) * 1.0
            return 9 * torch.stack([1 - predicts_small, predicts_small], 1) + 0 * self.unused

    def create_split(size):
        indices, images = np.arange(size), np.random.default_rng(size).integers(100, 150, (size, 16, 16), np.uint8)
        is_small = indices < size // 20
        images[:, 8, 8] = 255 * np.where(is_small, indices % 5 > 0, indices % 10 == 0)
        return create_examples(images, is_small)

    validation = create_split(400)
    run = TrainingRun(create_split(100), validation, model=ScriptedModel, epochs=3, method="plain")
    assert run.compute_score(validation) == pytest.approx(0.85)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", METHODS)
def test_every_method_takes_the_same_number_of_steps(method, device):
    options = {"model": "lenet", "epochs": 2, "validation_share": 0, "recipe": {"batch_size": 32}}
    result = TrainingRun(
        create_digit_examples(100, 20, 4), None, create_runtime(device), method=method, **options
    ).result
    assert [record["steps"] for record in result.history[:2]] == [4, 4]


def test_an_undersampled_epoch_is_balanced_and_covers_the_large_class():
    examples = create_digit_examples(100, 20, 4)
    plan = create_plan(TrainConfig(model="lenet", method="undersample"), create_data(examples))
    first, second = (loop.draw_epoch_indices(examples.labels, plan, epoch) for epoch in range(2))
    assert np.bincount(examples.labels[first[:120]]).tolist() == [40] * 3
    assert len(set(first[first < 100])) > 25 and not np.array_equal(first[12:24], second[:12])


def test_tau_is_recorded_for_a_network():
    result = TrainingRun(create_digit_examples(40, 10), model="lenet", epochs=1, method="tau-norm").result
    norms = np.linalg.norm(result.weights["head.weight"], axis=1)
    assert np.allclose(norms, 1) == (result.settings["tau_norm"] == 1)


@pytest.mark.parametrize("device", DEVICES)
def test_a_resumed_run_continues_the_gradient_scaler(device, tmp_path, monkeypatch):
    monkeypatch.setattr(DistributedContext, "half_dtype", torch.float16)
    monkeypatch.setattr(loop, "_CHECKPOINT_INTERVAL_SECONDS", -1)
    scalers, create_scaler = [], torch.amp.GradScaler

    def create_fast_growing_scaler(*arguments, **options):
        scalers.append(create_scaler(*arguments, init_scale=2.0, growth_interval=1, **options))
        return scalers[-1]

    def interrupt_third_epoch(*_):
        if scalers[-1].get_scale() > 8:
            raise KeyboardInterrupt
        return {}

    monkeypatch.setattr(torch.amp, "GradScaler", create_fast_growing_scaler)
    examples, runtime = create_digit_examples(10, 10), create_runtime(device, checkpoint_directory=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        TrainingRun(examples, None, replace(runtime, epoch_callback=interrupt_third_epoch), model="lenet", epochs=4)
    TrainingRun(examples, None, runtime, model="lenet", epochs=4)
    assert scalers[1].get_scale() == 2 * 2**4


@pytest.mark.parametrize("device", DEVICES)
def test_only_pinned_batches_are_copied_asynchronously(device, monkeypatch):
    copy_tensor, pinned_flags = torch.Tensor.to, []

    def record_copy(tensor, *arguments, **options):
        if options.get("non_blocking"):
            pinned_flags.append(device == "cuda" and tensor.is_pinned())
        return copy_tensor(tensor, *arguments, **options)

    monkeypatch.setattr(torch.Tensor, "to", record_copy)
    TrainingRun(create_digit_examples(10, 10), None, create_runtime(device), model="lenet", epochs=1)
    assert all(pinned_flags) and bool(pinned_flags) == (device == "cuda")


@requires_cuda
def test_a_checkpoint_moves_between_cuda_and_the_cpu(tmp_path):
    examples = create_digit_examples(20, 20)
    for device, epochs in (("cuda", 1), ("cpu", 2), ("cuda", 3)):
        runtime = create_runtime(device, checkpoint_directory=tmp_path)
        result = TrainingRun(examples, None, runtime, model="fast-cnn-tiny", epochs=epochs).result
        assert len(result.history) == epochs


@pytest.mark.parametrize(("mode", "image_size"), [("frozen", None), ("finetune", 32), ("scratch", None)])
def test_a_timm_model_of_fixed_input_size_trains_on_small_images(mode, image_size, tmp_path):
    model = "resmlp_12_224" if mode == "scratch" else save_timm_model(tmp_path, "resmlp_12_224")
    examples = create_digit_examples(2, 2)
    run = TrainingRun(examples, mode=mode, model=model, epochs=1, image_size=image_size, alpha=2)
    assert run.plan.input_size == ((32, 32) if mode == "scratch" else (224, 224))
    assert np.isfinite(run.compute_logits(examples)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": lambda class_count: None, "method": "tau-norm"}, "own heads"),
        ({"model": lambda class_count: None, "method": "retrain-classifier"}, "own heads"),
        ({"model": "lenet", "method": "tau-norm", "recipe": {"head": "cosine"}}, "recipe.head='cosine'"),
        ({"model": "lenet", "recipe": {"optimizer": "lbfgs"}}, "needs mode='frozen'"),
    ],
)
def test_conflicting_options_are_refused_by_the_plan(options, message):
    with pytest.raises(ValueError, match=message):
        create_plan(TrainConfig(**options), create_data(create_digit_examples(5, 5)))
