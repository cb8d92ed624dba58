"""Goals, limits and the review mark, on simulated outputs."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax
from simulation import CLASSES, COUNTS, simulate_outputs

from tailwise.config.decision import DecisionConfig
from tailwise.evaluation.limits import list_error_limits
from tailwise.evaluation.metrics import compute_metrics
from tailwise.evaluation.review import fit_review_rule
from tailwise.evaluation.rule_fitting import fit_decision_rule

SMALL_COUNTS = np.array([1200, 600, 480])
LIMITS = [
    {"min_recall": {"crack": 0.9}},
    {"min_recall": {"crack": 0.78, "dent": 0.78}, "goal": "accuracy"},
    {"normal": "ok", "max_missed": 0.05},
    {"normal": "ok", "max_false_alarms": 0.05},
]


def predict_labels(rule, outputs):
    return rule.predict_labels(outputs.logits, outputs.log_prior)[0]


def summarize_limits(config, outputs):
    predicted = predict_labels(fit_decision_rule(config, CLASSES, outputs), outputs)
    return [limit.summarize_support(outputs, predicted, predicted) for limit in list_error_limits(config, CLASSES)]


def measure_excess_errors(config, group_size=1, correlation=0.0, knows_groups=True):
    """For 200 samples of a population's groups, return the most by which a true error rate exceeds its limit."""
    population, excess = simulate_outputs(0, 8 * SMALL_COUNTS, group_size, correlation), []
    group_labels, size = population.labels[::group_size], SMALL_COUNTS.sum()
    for generator in np.random.default_rng(0).spawn(200):
        groups = [
            generator.choice(np.flatnonzero(group_labels == label), count // group_size)
            for label, count in enumerate(SMALL_COUNTS)
        ]
        sample = population.select_images(
            (np.concatenate(groups)[:, None] * group_size + np.arange(group_size)).ravel()
        )
        sample = replace(sample, groups=np.arange(size) // (group_size if knows_groups else 1))
        predicted = predict_labels(fit_decision_rule(config, CLASSES, sample), population)
        excess.append(
            max(
                1 - limit.select_images(predicted[limit.select_images(population.labels)]).mean() - limit.max_error_rate
                for limit in list_error_limits(config, CLASSES)
            )
        )
    return np.array(excess)


@pytest.mark.parametrize("options", LIMITS)
def test_limits_hold_on_200_data_sets(options):
    excess = measure_excess_errors(DecisionConfig(**options))
    assert np.mean(excess <= 0) >= 0.93  # 95%, less the sampling error of 200 trials.
    assert np.median(excess) > -0.05


@pytest.mark.parametrize("options", [LIMITS[0], *LIMITS[2:]])
def test_limits_hold_with_groups_and_would_not_without_them(options):
    assert np.mean(measure_excess_errors(DecisionConfig(**options), 12, 0.8) <= 0) >= 0.93
    assert np.mean(measure_excess_errors(DecisionConfig(**options), 12, 0.8, knows_groups=False) <= 0) < 0.85


def test_a_lower_confidence_holds_less_often():
    assert 0.55 < np.mean(measure_excess_errors(DecisionConfig(min_recall={"crack": 0.9}, confidence=0.6)) <= 0) < 0.8


@pytest.mark.parametrize(("count", "group_size", "missing_count"), [(59, 1, 0), (58, 1, 1), (20, 1, 39), (200, 10, 39)])
def test_too_few_images_give_the_supported_bound_and_the_missing_count(count, group_size, missing_count):
    outputs = simulate_outputs(0, [400, 100, count], group_size)
    (limit,) = summarize_limits(DecisionConfig(min_recall={"crack": 0.95}), outputs)
    assert (limit["is_met"], limit["missing_images"]) == (not missing_count, missing_count)
    assert limit["supported"] == pytest.approx(0.05 ** (group_size / count), abs=0.02 * (group_size > 1) + 1e-9)


def test_a_limit_is_not_met_where_its_estimate_exceeds_it():
    config, outputs = DecisionConfig(normal="ok", max_missed=0.02), simulate_outputs(0)
    predicted, (limit,) = (
        predict_labels(fit_decision_rule(config, CLASSES, outputs), outputs),
        list_error_limits(config, CLASSES),
    )
    assert limit.summarize_support(outputs, predicted, predicted)["is_met"]
    assert not limit.summarize_support(outputs, predicted, np.where(np.arange(5000) % 12, predicted, 0))["is_met"]


def test_faults_of_a_class_with_no_held_out_image_count_against_the_limit():
    outputs = simulate_outputs(0)
    (limit,) = summarize_limits(DecisionConfig(normal="ok", max_missed=0.1), outputs.select_images(outputs.labels != 2))
    assert not limit["is_met"] and limit["supported"] > 0.3


def test_conflicting_minimum_recalls_are_refused():
    with pytest.raises(ValueError, match=r"cannot reach --min-recall ok=0\.99"):
        fit_decision_rule(DecisionConfig(min_recall=dict.fromkeys(CLASSES, 0.99)), CLASSES, simulate_outputs(0))


def test_each_goal_maximises_its_own_metric():
    metric_by_goal = {"balanced": "balanced_accuracy", "f1": "macro_f1", "accuracy": "accuracy"}
    test, scores = simulate_outputs(1, 4 * COUNTS), {}
    for goal in metric_by_goal:
        predicted = predict_labels(fit_decision_rule(DecisionConfig(goal=goal), CLASSES, simulate_outputs(0)), test)
        scores[goal] = compute_metrics(
            test.labels, predicted, softmax(test.logits + test.log_prior, 1), CLASSES, COUNTS
        )
    for goal, metric in metric_by_goal.items():
        assert scores[goal][metric] >= max(other[metric] for other in scores.values()) - 0.003
    assert scores["accuracy"]["accuracy"] > scores["balanced"]["accuracy"] + 0.03
    assert scores["balanced"]["ece"] < 0.01


@pytest.mark.parametrize("size", [1, 2, 4])
def test_tiny_classes_take_few_images_of_other_classes(size):
    rates = []
    for seed in range(20):
        held_out, test = (simulate_outputs(seed + offset, [250, 150, size, size]) for offset in (0, 100))
        rule = fit_decision_rule(DecisionConfig(), list("abcd"), held_out)
        rates.append([np.mean(labels[:400] >= 2) for labels in (predict_labels(rule, test), test.logits.argmax(1))])
    capped_rate, uncapped_rate = np.mean(rates, 0)
    assert capped_rate < 3 * size / 400 and uncapped_rate > 0.1


@pytest.mark.parametrize("count", [12, 20, 80, 1000])
def test_the_review_share_is_met_on_average_with_few_images(count):
    def draw_values(generator, size):
        return generator.gamma(3, size=size), generator.uniform(0.3, 1, size), np.abs(generator.normal(2, 2, size))

    generator = np.random.default_rng(0)
    new_values = draw_values(generator, 4000)
    rules = (fit_review_rule(0.05, *draw_values(generator, count), np.ones(count)) for _ in range(300))
    assert np.mean([rule.find_reasons(*new_values) != "" for rule in rules]) == pytest.approx(0.05, abs=0.02)
