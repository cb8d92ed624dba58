"""Concurrent training gives the results of the standard loop. The CUDA cases need a GPU."""

from functools import partial

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from training_helpers import DEVICES, requires_cuda

import tailwise
from tailwise.config.train import TrainConfig
from tailwise.models.devices import DistributedContext, disable_tf32
from tailwise.study.cuda_graphs import ConcurrentTrainer, can_capture
from tailwise.study.measurements import assign_class_thirds, measure_epoch
from tailwise.tasks.registry import MULTICLASS
from tailwise.training.examples import Examples
from tailwise.training.inputs import RuntimeOptions, TrainingData
from tailwise.training.registry import create_plan, create_trainer
from tailwise.training.validation import compute_network_outputs

RECIPE = {"optimizer": "sgd", "epochs": 3, "batch_size": 32, "keep": "last", "precision": "float32", "head": "linear"}
RECIPE |= {"shift": 0, "jitter": 0, "flip": "never", "learning_rate": 0.02, "clip": 5}


@pytest.fixture(scope="module")
def data():
    digits = load_digits()
    pixels = np.kron(15 * digits.images[:200, :, :, None], np.ones((1, 2, 2, 3))).astype(np.uint8)
    examples = Examples(pixels, np.arange(200), digits.target[:200], np.arange(200), 10)
    return TrainingData(train=examples[:96], validation=examples[96:], task=MULTICLASS, typical_size=(16, 16))


def create_test_plan(data, model="lenet", method="plain", alpha=2.0, seed=0, **recipe):
    return create_plan(TrainConfig(model=model, method=method, alpha=alpha, seed=seed, recipe=RECIPE | recipe), data)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model", ["lenet", "resnet8", "fast-cnn-tiny"])
def test_concurrent_runs_match_the_standard_loop(data, device, model):
    context = DistributedContext(device, join_job=False)
    measure = partial(measure_epoch, torch.from_numpy(assign_class_thirds(data.train.class_counts)).to(device))
    plans = [
        create_test_plan(data, model),
        create_test_plan(data, model, head_rate=4, alpha=1.0, learning_rate=0.01),
        create_test_plan(data, model, optimizer="adamw", learning_rate=1e-3, seed=1),
        create_test_plan(data, model, "ldam", head="cosine", alpha=8.0, learning_rate=0.005),
    ]
    assert all(can_capture(plan, data, context) for plan in plans)
    runtime = RuntimeOptions(context=context, epoch_callback=lambda *values: {"sums": measure(*values)["group_sums"]})
    with disable_tf32():
        results = ConcurrentTrainer(data, context, measure).train_plans(plans)
        for plan, (network, history) in zip(plans, results, strict=True):
            expected = create_trainer("scratch", data, runtime).train(plan)
            logits = compute_network_outputs(network, data.validation, plan, context)[0]
            assert np.abs(logits - expected.validation_logits).max() < 0.02 * expected.validation_logits.std()
            for record, expected_record in zip(history, expected.history, strict=True):
                assert record["steps"] == expected_record["steps"]
                assert record["loss"] == pytest.approx(expected_record["loss"], rel=1e-3)
                assert record["score"] == pytest.approx(expected_record["score"], abs=0.025)
                assert np.allclose(record["group_sums"], expected_record["sums"].cpu(), rtol=0.05, atol=0.01)


@pytest.mark.parametrize("options", [{"method": "deferred-reweight"}, {"mixup": 0.2}, {"optimizer": "muon"}])
def test_plans_whose_steps_vary_are_not_captured(data, options):
    assert not can_capture(create_test_plan(data, **options), data, DistributedContext("cpu"))


@requires_cuda
def test_a_study_on_a_gpu_trains_its_runs_concurrently(digits, tmp_path, monkeypatch):
    batch_sizes, train_plans = [], ConcurrentTrainer.train_plans

    def record_batch_size(self, plans):
        batch_sizes.append(len(plans))
        return train_plans(self, plans)

    monkeypatch.setattr(ConcurrentTrainer, "train_plans", record_batch_size)
    study = {"model": "lenet", "epochs": 8, "max_widening": 0, "recipe": {"batch_size": 16}}
    rows = tailwise.run_study(study | {"data": [{"path": str(digits)}]}, tmp_path, workers=1)
    assert sum(batch_sizes) == len(rows) > len(batch_sizes)
    assert max(row["test_prior_removed"] for row in rows) > 0.7
