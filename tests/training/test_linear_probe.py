"""The frozen mode: features, the solver, and the choice of α and τ."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import load_digit_images, load_digit_pairs
from scipy.special import softmax
from training_helpers import (
    DEVICES,
    DINOV2_SMALL,
    TrainingRun,
    create_digit_examples,
    create_examples,
    create_photo_crops,
    create_runtime,
    run_graph,
    set_cpu_capabilities,
)

import tailwise
from tailwise.config.train import TrainConfig
from tailwise.export.graphs import build_graphs
from tailwise.losses.long_tail import LongTailLoss
from tailwise.models.backbones.base import FeatureView
from tailwise.tasks.registry import MULTICLASS
from tailwise.training.examples import Examples
from tailwise.training.inputs import TrainingData
from tailwise.training.linear_probe import transform_cache
from tailwise.training.linear_probe.head import fit_head
from tailwise.training.linear_probe.solver import LinearHeadSolver
from tailwise.training.linear_probe.trainer import LinearProbeTrainer
from tailwise.training.linear_probe.transform import fit_feature_transform
from tailwise.training.registry import TRAINERS
from tailwise.training.result import select_error_sample


@pytest.fixture
def dinov2(download_weights):
    download_weights(DINOV2_SMALL)


@pytest.mark.parametrize("method", tailwise.METHODS)
def test_every_method_trains_a_head(method):
    images, labels = load_digit_pairs(100, 30, 8)
    estimator = tailwise.OLMClassifier(8 if "ldam" in method else 3, method=method).fit(images.reshape(138, -1), labels)
    test_features = np.concatenate([load_digit_images(digit, 40, 120) for digit in range(3)]).reshape(120, -1)
    assert estimator.score(test_features, np.repeat(range(3), 40)) > 0.75


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("alpha", [1.0, 4.0])
def test_the_solver_minimizes_logistic_loss_with_a_penalty_of_one_over_alpha_squared(alpha, device):
    images, labels = load_digit_pairs(80, 40, 20, 10)
    inputs = (images.reshape(150, -1) / 800).astype(np.float32)
    solver = LinearHeadSolver(inputs, labels, 4, np.ones((150, 1)), np.ones((64, 1)), torch.device(device))
    head = alpha * solver.solve_heads(LongTailLoss("plain", alpha=alpha, reduction="none"), 100)[:, 0]
    residuals = np.eye(4)[labels] - softmax(inputs @ head[:-1] + head[-1], axis=1)
    assert solver.solution.device.type == device and np.abs(residuals.sum(0)).max() < 0.02
    assert np.linalg.norm(head[:-1] / alpha**2 - inputs.T @ residuals) < 0.02 * np.linalg.norm(head[:-1] / alpha**2)


@pytest.mark.parametrize("has_vnni", [False, True])
def test_a_small_spot_is_found_with_and_without_token_merging(has_vnni, dinov2, monkeypatch):
    set_cpu_capabilities(monkeypatch, avx2=True, avx512_vnni=has_vnni)

    def create_spotted_examples(count, period, seed):
        images, labels = create_photo_crops(count, 140, seed), np.arange(count) % period == 0
        corners = np.random.default_rng(seed).integers(9, 120, (labels.sum(), 2))
        for index, (y, x) in zip(np.flatnonzero(labels), corners, strict=True):
            images[index, y : y + 8, x : x + 8] = (255, 0, 255)
        return create_examples(images, labels)

    run, test = TrainingRun(create_spotted_examples(48, 3, 0), image_size=140), create_spotted_examples(20, 2, 1)
    graphs = build_graphs(run.result, run.config)
    assert len(graphs) == 1 + has_vnni and run.result.model.backbone.token_merging != has_vnni
    predicted = [run_graph(graphs[-1], test.inputs)[0].argmax(1)]
    assert np.mean(predicted == test.labels) >= 0.9


def test_random_labels_validate_at_chance(dinov2):
    """Some of thousands of activations match any labels, so a selection that saw held-out labels would score high."""
    images = np.random.default_rng(0).integers(0, 256, (120, 28, 28, 3), np.uint8)
    run = TrainingRun(create_examples(images, np.arange(120) % 2), mode="frozen", image_size=28)
    result, labels = run.result, run.result.validation_examples.labels
    assert MULTICLASS.compute_validation_score(labels, result.validation_logits) < 0.65
    assert MULTICLASS.compute_validation_score(labels, run.compute_logits(result.validation_examples)) > 0.9


def test_repeated_shots_share_a_fold_so_random_labels_validate_at_chance(dinov2):
    random = np.random.default_rng(0)
    sources = random.integers(0, 200, (40, 4, 4, 3)).repeat(8, 1).repeat(8, 2)
    shots = np.concatenate([sources[:, shift : shift + 28, 2:30] + 10 * shift for shift in range(3)]).astype(np.uint8)
    result = TrainingRun(create_examples(shots, np.arange(120) % 2), mode="frozen", image_size=56).result
    examples = result.validation_examples
    assert len(set(examples.groups)) < 55
    assert MULTICLASS.compute_validation_score(examples.labels, result.validation_logits) < 0.72


def test_a_cosine_head_has_its_whole_norm_on_the_inputs_that_it_uses(dinov2):
    examples = create_digit_examples(30, 20)
    run = TrainingRun(examples, None, create_runtime(exact_features=True), image_size=28, method="ldam", alpha=20)
    np.testing.assert_allclose(np.linalg.norm(run.result.weights["head.weight"], axis=0), 20, rtol=1e-4)
    logits = run.run_float32_graph(select_error_sample(examples))[0]
    np.testing.assert_allclose(logits, run.result.fitted_logits, atol=0.02)


@pytest.mark.parametrize("device", DEVICES)
def test_exact_features_do_not_reuse_cached_approximate_ones(device, dinov2):
    examples, errors = create_digit_examples(12, 12, skip=40), []
    for exact in (False, True):
        run = TrainingRun(examples, None, create_runtime(device, exact_features=exact), image_size=28)
        errors.append(np.abs(run.run_float32_graph(select_error_sample(examples))[0] - run.result.fitted_logits).max())
        assert run.trainer.prepare_features(run.plan).transform.projections[0].mean.device.type == device
    assert errors[1] < min(0.005, errors[0] / 4)


def test_heads_share_one_feature_transform_and_record_tau(dinov2):
    run = TrainingRun(create_digit_examples(20, 10), image_size=28)
    prepared = run.trainer.prepare_features(run.plan)
    config = TrainConfig(image_size=28, method=tailwise.Method(tau_norm=0.5), alpha=2, epochs=2, seed=1)
    plan = run.trainer.create_plan(config, run.data)
    assert run.trainer.train(plan).settings["tau_norm"] == 0.5 and "tau_norm" not in run.result.settings
    assert run.trainer.prepare_features(plan) is prepared


@pytest.mark.parametrize("has_validation_split", [False, True])
def test_tau_is_chosen_on_held_out_examples(has_validation_split):
    def create_features(class_counts, seed):
        labels, indices = np.repeat(range(len(class_counts)), class_counts), np.arange(sum(class_counts))
        inputs = np.random.default_rng(seed).normal(size=(len(labels), 30)) + 2 * np.eye(30)[labels]
        return Examples(inputs.astype(np.float32), indices, labels, indices, len(class_counts))

    def fit_with_tau(tau):
        config = TrainConfig(method=tailwise.Method(tau_norm=tau), alpha=2, epochs=20)
        fitted = fit_head(data, transform, LinearProbeTrainer.create_plan(config, data), runtime)
        if has_validation_split:
            labels, logits = data.validation.labels, fitted.head.compute_logits(data.validation.inputs)
        else:
            labels, logits = train.labels, fitted.out_of_fold_logits
        return fitted, MULTICLASS.compute_validation_score(labels, logits)

    runtime, views = create_runtime(), {"all": FeatureView(slice(0, 30))}
    transform, train = fit_feature_transform(create_features((200, 80, 30, 15, 10), 0), views, 0, torch.device("cpu"))
    data = TrainingData(train=train, task=MULTICLASS)
    if has_validation_split:
        data = replace(data, validation=transform.project_features(create_features([60] * 5, 1)))
    automatic = fit_with_tau("auto")[0]
    assert automatic.tau_norm != 1
    fixed, score = fit_with_tau(automatic.tau_norm)
    assert score > fit_with_tau(1.0)[1] and np.array_equal(fixed.head.weight, automatic.head.weight)


@pytest.mark.parametrize("method", [None, "plain"])
def test_a_head_for_many_classes_is_as_accurate_as_the_full_search(method, monkeypatch):
    random = np.random.default_rng(0)
    centres, labels = random.normal(size=(150, 24)), np.repeat(range(150), np.geomspace(40, 2, 150).astype(int))
    test_labels = np.arange(3000) % 150
    inputs, test_inputs = (
        centres[indices] + random.normal(size=(len(indices), 24)) for indices in (labels, test_labels)
    )
    fast = tailwise.OLMClassifier(method=method).fit(inputs, labels)
    for module in ("folds", "head"):
        monkeypatch.setattr(f"tailwise.training.linear_probe.{module}.MAX_SEARCH_CLASS_COUNT", 150)
    exact = tailwise.OLMClassifier(method=method).fit(inputs, labels)
    assert len(fast.search_) > 2 and not np.array_equal(fast.coef_, exact.coef_)
    assert fast.score(test_inputs, test_labels) > exact.score(test_inputs, test_labels) - 0.015 > 0.5
    losses = [-model.predict_log_proba(test_inputs)[np.arange(3000), test_labels].mean() for model in (fast, exact)]
    assert losses[0] < 1.05 * losses[1]


def test_a_cached_transform_gives_the_same_head_but_only_for_the_same_labels(dinov2, monkeypatch):
    examples, fit_counts = create_digit_examples(14, 9, skip=70), []
    monkeypatch.setattr(
        transform_cache, "fit_feature_transform", lambda *values: fit_counts.append(1) or fit_feature_transform(*values)
    )
    cold, warm = (TrainingRun(examples, image_size=28).result for _ in range(2))
    assert len(fit_counts) == 1 and cold.notes == warm.notes
    assert np.array_equal(cold.weights["head.weight"], warm.weights["head.weight"])
    TrainingRun(replace(examples, labels=np.roll(examples.labels, 1)), image_size=28)
    assert len(fit_counts) == 2


@pytest.mark.parametrize("mode", ["frozen", "adapt"])
@pytest.mark.parametrize(
    ("side", "options", "expected_side"),
    [
        (32, {}, 112),
        (32, {"effort": "high"}, 224),
        (32, {"effort": "high", "image_size": 112}, 112),
        (900, {"effort": "high"}, 224),
    ],
)
def test_high_effort_enlarges_only_small_images_further(mode, side, options, expected_side, download_weights):
    download_weights(DINOV2_SMALL)
    config = TrainConfig(mode=mode, model=DINOV2_SMALL, **options)
    assert TRAINERS[mode].select_input_size(config, (side, side)) == (expected_side, expected_side)
