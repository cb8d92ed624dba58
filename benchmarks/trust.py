"""Whether a run's estimate, calibration, review share, limits and export hold on real images.

python benchmarks/trust.py RUN...

Each RUN is from `tailwise train` with a test split. It is copied, and stays unchanged.
"""

import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

import tailwise
from tailwise.api.deciding import read_stored_outputs
from tailwise.artifacts.evaluator import Evaluator
from tailwise.artifacts.run_directory import TEST_OUTPUTS, VALIDATION_OUTPUTS
from tailwise.config.decision import DecisionConfig
from tailwise.evaluation.limits import list_error_limits
from tailwise.evaluation.rule_fitting import fit_decision_rule
from tailwise.models.runtime import onnxruntime
from tailwise.report.text import format_estimate

RESAMPLE_COUNT = 200
EXPORTED_IMAGE_COUNT = 200


def list_limit_configs(classifier):
    """Return a minimum recall for the smallest and a middle class, and both limits around the largest class."""
    by_size = [classifier.classes[index] for index in np.argsort(classifier.manifest.counts)]
    return [
        DecisionConfig(min_recall={by_size[0]: 0.8}),
        DecisionConfig(min_recall={by_size[len(by_size) // 2]: 0.9}),
        DecisionConfig(normal=by_size[-1], max_missed=0.02),
        DecisionConfig(normal=by_size[-1], max_false_alarms=0.05),
    ]


def compute_error_rate(limit, rule, outputs):
    """Return the weighted error rate that `limit` is about."""
    mask = limit.select_images(outputs.labels)
    predicted = rule.predict_labels(outputs.logits[mask], outputs.log_prior)[0]
    return np.average(~limit.select_images(predicted), weights=outputs.weights[mask])


def check_scores(classifier):
    validation, test = classifier.metrics["validation"], classifier.metrics["test"]
    yield "estimate {}, test {}".format(
        *(format_estimate(scores, "balanced_accuracy") for scores in (validation, test))
    )
    yield f"test ECE {test['ece']:.3f}, marked for review {test['review_share']:.1%}, leaked {test['leaked_images']}"
    for goal in ("f1", "accuracy", "balanced"):
        scores = tailwise.decide(classifier, goal=goal).metrics["test"]
        yield f"--goal {goal}: macro F1 {scores['macro_f1']:.1%}, accuracy {scores['accuracy']:.1%}"


def check_limits(classifier):
    """Treat the held-out outputs as a population, refit each limit on resamples of its groups, and count the
    resamples whose stated bound is true. Then apply the run's own threshold to the final model's test outputs."""
    population, test = (
        Evaluator(classifier.manifest, read_stored_outputs(classifier, name)).outputs
        for name in (VALIDATION_OUTPUTS, TEST_OUTPUTS)
    )
    members = [np.flatnonzero(population.groups == group) for group in np.unique(population.groups)]

    def fit_limit(config, outputs):
        (limit,), rule = (
            list_error_limits(config, classifier.classes),
            fit_decision_rule(config, classifier.classes, outputs),
        )
        predicted = rule.predict_labels(outputs.logits, outputs.log_prior)[0]
        support = limit.summarize_support(outputs, predicted, predicted)
        bound = 1 - support["supported"] if config.min_recall else support["supported"]
        return limit, rule, max(bound, limit.max_error_rate), support["is_met"]

    for config in list_limit_configs(classifier):
        outcomes = []
        for generator in np.random.default_rng(0).spawn(RESAMPLE_COUNT):
            drawn = [members[index] for index in generator.integers(len(members), size=len(members))]
            groups = np.repeat(np.arange(len(drawn)), [len(indices) for indices in drawn])
            sample = replace(population.select_images(np.concatenate(drawn)), groups=groups, logit_error=0.0)
            if list_error_limits(config, classifier.classes)[0].select_images(sample.labels).any():
                limit, rule, bound, is_met = fit_limit(config, sample)
                outcomes.append((compute_error_rate(limit, rule, population) <= bound, is_met))
        (true_share, met_share), (limit, rule, bound, _) = np.mean(outcomes, 0), fit_limit(config, population)
        yield (
            f"{limit.format_option()}: true in {true_share:.1%} of {len(outcomes)} resamples, met in {met_share:.0%}; "
            f"stated error at most {bound:.1%}, test error {compute_error_rate(limit, rule, test):.1%}"
        )


def check_export(classifier):
    """Compare `predict` with the export under a pass or fail rule, on the test images nearest to its threshold."""
    config = list_limit_configs(classifier)[2]
    classifier = tailwise.decide(classifier, normal=config.normal, max_missed=config.max_missed)
    classifier.export(export_path := classifier.directory.path / "export.onnx")
    session, test = onnxruntime.InferenceSession(export_path), read_stored_outputs(classifier, TEST_OUTPUTS)
    paths = [
        test.names[index]
        for index in Evaluator(classifier.manifest, test).decisions[1].argsort()[:EXPORTED_IMAGE_COUNT]
    ]
    agreements, differences = [], []
    for prediction in classifier.predictions(paths):
        pixels = np.asarray(Image.open(prediction.path).convert("RGB"))
        (probabilities,), (label,) = session.run(None, {"image": pixels[None]})
        agreements.append(classifier.classes[label] == prediction.label)
        differences.append(np.abs(probabilities - prediction.probabilities).max())
    yield f"export, {len(paths)} images: {np.mean(agreements):.1%} equal labels, max difference {max(differences):.2g}"


if __name__ == "__main__":
    for run in map(Path, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as temporary_directory:
            classifier = tailwise.load(shutil.copytree(run, Path(temporary_directory) / "run"))
            for check in (check_scores, check_limits, check_export):
                for line in check(classifier):
                    print(f"{run.name:16} {line}", flush=True)
