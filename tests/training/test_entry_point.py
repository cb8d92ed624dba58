"""The choice between the linear probe, a CNN and adapters in mode "auto"."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from training_helpers import (
    DINOV2_SMALL,
    create_data,
    create_digit_examples,
    create_examples,
    create_runtime,
    save_timm_model,
)

from tailwise.config.train import TrainConfig
from tailwise.models.backbones.vision_transformer import CLASS_TOKEN_VIEW, EARLY_VIEW
from tailwise.models.names import DEFAULT_BACKBONES
from tailwise.training import entry_point
from tailwise.training.entry_point import train_model
from tailwise.training.linear_probe import trainer, transform_cache
from tailwise.training.scratch import ScratchTrainer
from tailwise.training.selection import compare_on_shared_examples


@pytest.fixture
def texture_data(download_weights, monkeypatch):
    """Noise with random labels, on which the pilot reports that the early layers are the more informative."""
    download_weights(DINOV2_SMALL)
    fit_transform = trainer.load_or_fit_transform

    def fit_texture_transform(*arguments):
        transform, inputs = fit_transform(*arguments)
        return replace(transform, view_losses={EARLY_VIEW: 0.0, CLASS_TOKEN_VIEW: 1.0}), inputs

    monkeypatch.setattr(trainer, "load_or_fit_transform", fit_texture_transform)
    monkeypatch.setattr(trainer.LinearProbeTrainer, "select_input_size", classmethod(lambda *_: (28, 28)))
    images = np.random.default_rng(0).integers(0, 256, (60, 16, 16), np.uint8)
    return create_data(create_examples(images, np.arange(60) % 3))


def test_the_probe_is_kept_if_the_trial_cnn_diverges(texture_data, monkeypatch):
    create_plan = ScratchTrainer.create_plan
    unstable = TrainConfig(model="lenet", alpha=1000, epochs=3, recipe={"learning_rate": 1e6, "clip": 0})
    monkeypatch.setattr(ScratchTrainer, "create_plan", lambda _, data: create_plan(unstable, data))
    result = train_model(texture_data, TrainConfig(), create_runtime())
    assert result.settings["mode"] == "frozen" and "diverged" in result.notes[0]


def test_the_probe_is_kept_if_the_trial_cnn_is_not_clearly_better(texture_data):
    result = train_model(texture_data, TrainConfig(epochs=1, alpha=4), create_runtime())
    assert result.settings["mode"] == "frozen" and "A CNN from scratch validated at" in result.notes[0]


@pytest.mark.parametrize(
    ("effort", "budget_minutes", "expected_mode", "expected_note"),
    [
        ("high", 60, "adapt", "adapters validated at"),
        ("high", 0, "frozen", "Adapters were not tried"),
        ("normal", 60, "frozen", None),
    ],
)
def test_adapters_replace_a_weak_probe_within_the_budget(
    effort, budget_minutes, expected_mode, expected_note, tmp_path, monkeypatch
):
    train_probe = trainer.LinearProbeTrainer.train

    def train_weak_probe(*arguments):
        result = train_probe(*arguments)
        return replace(result, validation_logits=np.random.default_rng(0).permutation(result.validation_logits))

    monkeypatch.setattr(trainer.LinearProbeTrainer, "train", train_weak_probe)
    # Random weights would match most digits as repeated shots, which leaves too few groups to compare.
    monkeypatch.setattr(transform_cache, "merge_groups_by_embeddings", lambda embeddings, labels, groups: groups)
    monkeypatch.setitem(DEFAULT_BACKBONES, effort, save_timm_model(tmp_path, "test_vit", depth=2))
    monkeypatch.setitem(entry_point._ADAPT_BUDGET_MINUTES, effort, budget_minutes)
    monkeypatch.setattr(entry_point, "_MIN_ADAPT_TRIAL_IMAGE_COUNT", 100)
    monkeypatch.setattr(entry_point, "_MAX_CNN_TRIAL_AREA", 0)
    config = TrainConfig(effort=effort, image_size=32, epochs=8, alpha=8, recipe={"batch_size": 16})
    result = train_model(create_data(create_digit_examples(90, 90)), config, create_runtime())
    assert result.settings["mode"] == expected_mode and result.class_counts.sum() == 180, result.notes
    assert [expected_note in note for note in result.notes if "dapters" in note] == [True] * bool(expected_note)


def test_a_candidate_wins_only_if_it_is_better_beyond_noise():
    examples = create_examples(np.zeros((300, 1, 1), np.uint8), np.arange(300) % 3)

    def create_result(margin, seed, rows=slice(None)):
        logits = margin * np.eye(3)[examples.labels] + np.random.default_rng(seed).normal(size=(300, 3))
        return SimpleNamespace(
            validation_examples=examples[rows],
            validation_logits=logits[rows],
            class_counts=examples.class_counts,
            residual_prior=0,
        )

    def count_wins(margin):
        pairs = ((create_result(margin, seed, slice(100, None)), create_result(1, 100 + seed)) for seed in range(20))
        return sum(compare_on_shared_examples(*pair).is_clearly_better for pair in pairs)

    assert count_wins(1) <= 2 and count_wins(2) >= 19
