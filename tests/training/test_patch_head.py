"""The head on every patch, on synthetic tokens in which one patch of an image carries its class."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from training_helpers import DEVICES

from tailwise.config.train import TrainConfig
from tailwise.models.probe import ProbeHead
from tailwise.tasks.registry import TASKS
from tailwise.training.examples import Examples
from tailwise.training.inputs import TrainingData
from tailwise.training.linear_probe import patch_head
from tailwise.training.linear_probe.folds import create_folds
from tailwise.training.linear_probe.stacking import stack_patch_head
from tailwise.training.linear_probe.trainer import LinearProbeTrainer

PATCH_COUNT, WIDTH = 30, 96
POOLED_HEAD = ProbeHead(np.zeros(1, np.float32), np.zeros((1, 3), np.float32), np.zeros(3, np.float32))


def create_tokens(task_name, seed, signal=1.2, count=240):
    random, task = np.random.default_rng(seed), TASKS[task_name]
    classes, tokens = random.integers(3, size=count), random.normal(size=(count, PATCH_COUNT, WIDTH))
    patterns = np.random.default_rng(0).normal(size=(3, WIDTH))
    tokens[np.arange(count), random.integers(PATCH_COUNT, size=count)] += signal * patterns[classes]
    labels = classes if task_name == "multiclass" else np.eye(3, dtype=np.int8)[classes]
    return Examples(tokens.astype(np.float16), np.arange(count), labels, np.arange(count), 3, task)


def stack_heads(train, device="cpu"):
    plan = LinearProbeTrainer.create_plan(TrainConfig(), TrainingData(train=train, task=train.task))
    pooled_logits = np.zeros((len(train), 3), np.float32)
    return stack_patch_head(POOLED_HEAD, pooled_logits, train, create_folds(train, 0), plan, torch.device(device))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("task_name", TASKS)
def test_one_patch_decides_the_class_of_new_images(task_name, device):
    train, test = create_tokens(task_name, 1), create_tokens(task_name, 2)
    head, out_of_fold_logits, _ = stack_heads(train, device)
    logits = head.compute_logits(np.column_stack([np.zeros(len(test)), test.inputs.reshape(len(test), -1)]))
    score = train.task.compute_validation_score(test.labels, logits)
    assert score > 0.9
    assert train.task.compute_validation_score(train.labels, out_of_fold_logits) == pytest.approx(score, abs=0.08)


@pytest.mark.parametrize("task_name", TASKS)
def test_a_head_that_only_memorises_is_not_used(task_name):
    head, logits, note = stack_heads(create_tokens(task_name, 1, signal=0))
    assert head.patch_head is None and not logits.any() and "not used" in note


def test_chunks_that_bound_the_memory_do_not_change_the_head(monkeypatch):
    train = create_tokens("multilabel", 1, count=60)
    train = replace(train, inputs=train.inputs[:, :12])
    plan = LinearProbeTrainer.create_plan(TrainConfig(), TrainingData(train=train, task=train.task))
    arguments = train, np.arange(60) % 5, plan, torch.device("cpu")
    expected = patch_head.fit_patch_head(*arguments)[1]
    monkeypatch.setattr(patch_head, "_MAX_BATCH_VALUES", 5 * 12 * WIDTH)
    np.testing.assert_allclose(patch_head.fit_patch_head(*arguments)[1], expected, atol=1e-3)


def test_one_patch_is_found_among_thousands():
    random, labels = np.random.default_rng(0), np.arange(60) % 3
    tokens = random.normal(size=(60, 2100, WIDTH))
    tokens[np.arange(60), random.integers(2100, size=60)] += random.normal(size=(3, WIDTH))[labels]
    train = Examples(tokens.astype(np.float16), np.arange(60), labels, np.arange(60), 3)
    assert train.task.compute_validation_score(labels, stack_heads(train)[1]) > 0.9
