"""Calibration, thresholds and metrics of the multi-label task, on simulated outputs whose truth is known."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import norm
from sklearn.metrics import average_precision_score, f1_score

from tailwise import InputError
from tailwise.config.decision import DecisionConfig
from tailwise.evaluation.outputs import CalibratedOutputs
from tailwise.tasks.registry import MULTILABEL as TASK

LABELS, FREQUENCIES, SEPARATION = ["rust", "miner", "phoma"], np.array([0.4, 0.1, 0.02]), 2.5


def simulate_outputs(seed, image_count=3000, frequencies=FREQUENCIES):
    """Return exact log likelihood ratios: of two unit normal distributions whose means differ by SEPARATION."""
    generator = np.random.default_rng(seed)
    targets = (generator.random((image_count, len(frequencies))) < frequencies).astype(np.int8)
    return CalibratedOutputs(
        logits=SEPARATION * (generator.normal(size=targets.shape) + SEPARATION * (targets - 0.5)),
        labels=targets,
        groups=np.arange(image_count),
        novelty=np.zeros(image_count),
        train_counts=targets.sum(0),
        log_prior=np.log(frequencies),
    )


def score_outputs(outputs, fitted_outputs=None, labels=LABELS, goal="f1"):
    rule = TASK.fit_decision_rule(DecisionConfig(goal=goal), LABELS, fitted_outputs or outputs)
    predicted = TASK.predict_labels(rule, outputs.logits, outputs.log_prior)[0]
    return TASK.compute_metrics(outputs, rule, predicted, labels, np.ones(outputs.labels.shape)), predicted


def test_the_metrics_equal_those_of_scikit_learn():
    outputs = simulate_outputs(0)
    outputs = replace(outputs, logits=outputs.logits.round())  # Ties must not favour any order.
    scores, predicted = score_outputs(outputs)
    assert scores["mean_average_precision"] == pytest.approx(average_precision_score(outputs.labels, outputs.logits))
    for average in ("macro", "micro"):
        assert scores[f"{average}_f1"] == pytest.approx(f1_score(outputs.labels, predicted, average=average))
    assert scores["classes"]["phoma"]["precision_recall_curve"][-1][0] == 1


def test_uncertain_entries_count_in_no_score():
    outputs = simulate_outputs(0)
    targets, logits = outputs.labels.copy(), outputs.logits.copy()
    targets[:500, 1], logits[:500, 1] = -1, 50
    masked = score_outputs(replace(outputs, labels=targets, logits=logits))[0]["classes"]["miner"]
    expected = score_outputs(outputs.select_images(np.arange(3000) >= 500))[0]["classes"]["miner"]
    assert masked == expected | {"uncertain": 500}


@pytest.mark.parametrize("image_count", [3000, 900_000])
def test_calibration_recovers_each_likelihood_ratio(image_count):
    outputs, test = simulate_outputs(0, image_count), simulate_outputs(1, 20_000)
    scales, biases = np.array([3, 2, 2.5]), np.array([1, -4, -9])
    calibration = TASK.fit_calibration(outputs.logits * scales + biases, outputs.labels, outputs.train_counts, 1)
    calibrated = calibration.compute_calibrated_logits(test.logits * scales + biases, outputs.train_counts)
    actual, expected = (TASK.compute_probabilities(logits, test.log_prior) for logits in (calibrated, test.logits))
    assert (np.abs(actual - expected).mean(0) / FREQUENCIES).max() < 10 / image_count**0.5


def test_without_held_out_images_the_probabilities_are_the_model_s_own():
    outputs = simulate_outputs(0, 0)
    calibration = TASK.fit_calibration(outputs.logits, outputs.labels, np.array([40, 10, 2]), 1, FREQUENCIES)
    calibrated = calibration.compute_calibrated_logits(np.zeros((1, 3)), np.array([40, 10, 2]))
    assert TASK.compute_probabilities(calibrated, outputs.log_prior) == pytest.approx(0.5)


def test_fitted_thresholds_reach_nearly_the_best_f1_on_new_images():
    test, candidates = simulate_outputs(1, 50_000), np.linspace(-2, 6, 33)
    scores = score_outputs(test, simulate_outputs(0, 1500))[0]["classes"]
    for index, label in enumerate(LABELS):
        is_predicted, is_positive = test.logits[:, index, None] > candidates, test.labels[:, index] == 1
        best = (2 * is_predicted[is_positive].sum(0) / (is_predicted.sum(0) + is_positive.sum())).max()
        assert scores[label]["f1"] > best - 0.03


def test_a_label_that_the_model_cannot_find_is_not_given_to_most_images():
    outputs = simulate_outputs(0)
    assert not score_outputs(replace(outputs, logits=outputs.logits * [1, 1, 0]))[1][:, 2].any()


def test_minimum_recalls_hold_together_at_their_confidence():
    config, held_count = DecisionConfig(goal="f1", min_recall={"rust": 0.95, "miner": 0.9}), 0
    for seed in range(200):
        thresholds = -np.array(TASK.fit_decision_rule(config, LABELS, simulate_outputs(seed, 1000)).offsets)
        recalls = norm.sf(thresholds / SEPARATION - SEPARATION / 2)
        held_count += recalls[0] >= 0.95 and recalls[1] >= 0.9
        assert recalls[0] < 0.999
    assert held_count >= 186


def test_the_intervals_cover_the_true_scores():
    expected, covered = score_outputs(simulate_outputs(999, 200_000), goal="accuracy")[0], []
    for seed in range(60):
        scores = score_outputs(simulate_outputs(seed, 1000), goal="accuracy")[0]
        intervals = {key: scores[f"{key}_interval"] for key in ("mean_average_precision", "macro_f1", "micro_f1")}
        covered.append([low <= expected[key] <= high for key, (low, high) in intervals.items()])
    assert np.mean(covered, 0).min() >= 0.9


def test_unknown_and_absent_labels_give_valid_json():
    outputs = simulate_outputs(0, 200)
    targets = np.column_stack([outputs.labels * [1, 1, 0], np.arange(200) < 10])
    scores = score_outputs(replace(outputs, labels=targets), outputs, [*LABELS, "new"])[0]
    classes = json.loads(json.dumps(scores, allow_nan=False))["classes"]
    assert (classes["phoma"]["average_precision"], classes["new"]["recall"], classes["new"]["missed"]) == (None, 0, 10)
    negative = replace(outputs, labels=0 * outputs.labels, logits=outputs.logits - 100)
    assert json.loads(json.dumps(score_outputs(negative)[0], allow_nan=False))["accuracy"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [({"normal": "rust", "max_missed": 0.1}, "--min-recall"), ({"prior": dict.fromkeys(LABELS, 5)}, "rust=5")],
)
def test_options_for_one_class_per_image_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        TASK.check_decision_config(DecisionConfig(**options), LABELS)
