"""The contract of every registered task."""

import json
from dataclasses import replace

import numpy as np
import pytest
from helpers import run_python
from simulation import CLASSES, COUNTS, simulate_outputs

from tailwise.config.decision import DecisionConfig
from tailwise.data.samples import Sample
from tailwise.tasks.registry import TASKS


@pytest.fixture(params=TASKS)
def task(request):
    return TASKS[request.param]


@pytest.fixture
def outputs(task):
    simulated = simulate_outputs(0)
    samples = [Sample("", "", CLASSES[label]) for label in simulated.labels]
    return replace(simulated, labels=task.encode_targets(samples, CLASSES))


def test_targets_decode_to_their_labels_and_counts(task, outputs):
    assert [task.decode_labels(outputs.labels[index], CLASSES) for index in (0, -1)] == [("ok",), ("crack",)]
    assert task.count_classes(outputs.labels, 3).tolist() == COUNTS.tolist()
    assert task.expand_targets(outputs.labels, 4).sum(0).tolist() == [*COUNTS, 0]
    assert np.bincount(task.compute_strata(outputs.labels)).tolist() == COUNTS.tolist()
    assert task.compute_frequencies(outputs.labels, 3) == pytest.approx(COUNTS / COUNTS.sum())
    assert task.select_known_images(outputs.labels, 2).sum() == COUNTS[:2].sum()


def test_the_validation_score_and_loss_rank_informative_logits_higher(task, outputs):
    candidates = (np.random.default_rng(0).permutation(outputs.logits), outputs.logits)
    scores = [task.compute_validation_score(outputs.labels, logits) for logits in candidates]
    assert 0 <= scores[0] < scores[1] - 0.3 and scores[1] <= 1
    assert 0.002 < task.compute_score_error(outputs.labels, outputs.logits) < 0.03
    losses = [task.compute_log_losses(outputs.labels, logits, COUNTS) for logits in candidates]
    assert losses[0].shape == (COUNTS.sum(),) and losses[0].mean() > 2 * losses[1].mean()


def test_calibrated_probabilities_average_to_the_class_mix(task, outputs):
    logits = 5 * outputs.logits
    calibrated = task.fit_calibration(logits, outputs.labels, COUNTS, 0).compute_calibrated_logits(logits, COUNTS)
    probabilities = task.compute_probabilities(calibrated, outputs.log_prior)
    assert probabilities.shape == logits.shape and 0 <= probabilities.min() <= probabilities.max() <= 1
    assert probabilities.mean(0) == pytest.approx(COUNTS / COUNTS.sum(), abs=0.01)


def test_the_rule_keeps_a_minimum_recall_and_the_metrics_are_json(task, outputs):
    config = DecisionConfig(min_recall={"crack": 0.95})
    rule = task.fit_decision_rule(config, CLASSES, outputs)
    predicted, margins = task.predict_labels(rule, outputs.logits, outputs.log_prior)
    scores = task.compute_metrics(outputs, rule, predicted, CLASSES, task.compute_weights(outputs))
    assert margins.min() >= 0 and 0.95 < scores["classes"]["crack"]["recall"] < 1
    assert json.loads(json.dumps(scores, allow_nan=False))["images"] == COUNTS.sum()
    assert 0.5 < scores[task.score_name] < 1
    (summary,) = task.summarize_limits(config, CLASSES, outputs, predicted, predicted)
    assert (summary["class"], summary["is_met"], summary["images"]) == ("crack", True, COUNTS[2])


def test_tasks_import_neither_torch_nor_scipy():
    modules = run_python("-c", "import sys, tailwise.tasks.registry; print(*sys.modules)").split()
    assert "numpy" in modules and not {"torch", "scipy"} & set(modules)
