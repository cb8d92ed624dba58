"""Whether limits and calibration that are fitted before a network's refit hold after it.

Usage: python benchmarks/refit.py MNIST_DIRECTORY [SEED_COUNT]

Each seed trains on a new long-tailed sample of the training split. Unsampled images of that split are the population.
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

from tailwise.config.decision import DecisionConfig
from tailwise.config.reader import ReaderOptions
from tailwise.config.train import TrainConfig
from tailwise.data.audit import audit_dataset
from tailwise.data.readers.registry import read_with_test
from tailwise.data.splits import sample_long_tail
from tailwise.evaluation.limits import list_error_limits
from tailwise.evaluation.outputs import CalibratedOutputs
from tailwise.models.devices import DistributedContext
from tailwise.training.dataset import list_training_classes, select_examples
from tailwise.training.inputs import RuntimeOptions, TrainingData
from tailwise.training.scratch import ScratchTrainer
from tailwise.training.validation import compute_network_outputs
from tailwise.utils.terminal import suppress_logging

IMAGE_COUNT, POPULATION_SIZE, IMAGE_SIZE = 12_000, 4000, (16, 16)


def measure_model(result, logits, labels, classes):
    """Yield named measures of the population's `logits`, under rules that are fitted to the validation logits."""
    validation, counts = result.validation_examples, result.class_counts
    task, log_prior = validation.task, np.log(counts / counts.sum())
    calibration = task.fit_calibration(result.validation_logits, validation.labels, counts, result.residual_prior)
    held_out, population = (
        CalibratedOutputs(
            logits=calibration.compute_calibrated_logits(values.astype(float), counts),
            labels=targets,
            groups=np.arange(len(targets)),
            novelty=np.zeros(len(targets)),
            train_counts=counts,
            log_prior=log_prior,
        )
        for values, targets in ((result.validation_logits, validation.labels), (logits, labels))
    )
    probabilities = task.compute_probabilities(population.logits, log_prior)
    overconfidence = probabilities.max(1) - (probabilities.argmax(1) == labels)
    yield "balanced accuracy", task.compute_validation_score(labels, population.logits)
    yield "confidence minus accuracy", np.average(overconfidence, weights=population.weights)
    by_size = [classes[index] for index in counts.argsort()]
    for name, config in {
        "min_recall, smallest class": DecisionConfig(min_recall={by_size[0]: 0.6}),
        "min_recall, middle class": DecisionConfig(min_recall={by_size[len(by_size) // 2]: 0.85}),
        "max_missed": DecisionConfig(normal=by_size[-1], max_missed=0.02),
        "max_false_alarms": DecisionConfig(normal=by_size[-1], max_false_alarms=0.05),
    }.items():
        (limit,), rule = list_error_limits(config, classes), task.fit_decision_rule(config, classes, held_out)
        predicted = rule.predict_labels(held_out.logits, log_prior)[0]
        supported = limit.summarize_support(held_out, predicted, predicted)["supported"]
        bound = max(limit.max_error_rate, 1 - supported if config.min_recall else supported)
        mask = limit.select_images(labels)
        is_error = ~limit.select_images(rule.predict_labels(population.logits[mask], log_prior)[0])
        yield f"{name}: share of runs within the bound", np.average(is_error, weights=population.weights[mask]) <= bound


def run_benchmark(directory, seed_count=40):
    image_set = read_with_test(Path(directory), None, ReaderOptions())
    image_set.samples[:] = [sample for sample in image_set.samples if sample.split == "train"][:IMAGE_COUNT]
    dataset = audit_dataset(image_set, lambda _: IMAGE_SIZE)
    classes, measures = list_training_classes(dataset), defaultdict(list)
    examples, runtime = select_examples(dataset, "train", classes), RuntimeOptions(context=DistributedContext("auto"))
    population, pool = examples[:POPULATION_SIZE], examples[POPULATION_SIZE:]
    for seed in range(int(seed_count)):
        train = pool[sample_long_tail(pool.labels, "exponential", 10, 450, seed)]
        data = TrainingData(train=train, task=train.task, seed=seed)
        trainer = ScratchTrainer(data, runtime)
        plan = trainer.create_plan(TrainConfig(model="lenet", seed=seed), data)
        with suppress_logging():
            validated = trainer.train_and_validate(plan)
            before = compute_network_outputs(validated.network, population, plan, runtime.context)[0]
            result = trainer.complete_training(validated)
        after = trainer.compute_logits(result, population, plan)
        for stage, outputs in (("before", (validated.result, before)), ("after", (result, after))):
            for name, value in measure_model(*outputs, population.labels, classes):
                measures[name, stage].append(value)
    for name in dict.fromkeys(name for name, _ in measures):
        print(f"{name}: before {np.mean(measures[name, 'before']):.1%}, after {np.mean(measures[name, 'after']):.1%}")


if __name__ == "__main__":
    run_benchmark(*sys.argv[1:])
