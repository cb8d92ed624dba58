"""Validation scores of one set of `train` options, from a training split alone.

python benchmarks/tuning.py TRAINING_DATA '{"mode": "adapt", "recipe": {"learning_rate": 0.001}}' [SEED...]

Each seed holds out another quarter of every class, and trains on the rest without a refit. The log loss of
the calibrated outputs is less noisy than the balanced accuracy, so the defaults were chosen by it.
"""

import json
import sys
import time
from dataclasses import replace

from tailwise.config.reader import ReaderOptions
from tailwise.config.train import TrainConfig
from tailwise.data.audit import audit_dataset
from tailwise.data.readers.registry import read_with_test
from tailwise.models.devices import DistributedContext
from tailwise.training.dataset import list_training_classes, select_examples
from tailwise.training.inputs import RuntimeOptions, TrainingData
from tailwise.training.network_trainer import NetworkTrainer
from tailwise.training.out_of_fold import calibrate_logits
from tailwise.training.registry import create_plan, create_trainer, select_stored_size

HOLDOUT_FRACTION = 0.25


def load_data(path, config):
    """Return the data of `path`, with the holdout of `config.seed` as its validation split."""
    dataset = audit_dataset(read_with_test(path, None, ReaderOptions()), lambda size: select_stored_size(config, size))
    examples = select_examples(dataset, "train", list_training_classes(dataset))
    train, validation = examples.split_holdout(HOLDOUT_FRACTION, config.seed)
    return TrainingData(
        train=train, validation=validation, task=train.task, typical_size=dataset.typical_size, seed=config.seed
    )


def measure_options(data, config):
    """Train with `config`, and return the scores and the calibrated logits of the validation split."""
    start, plan = time.perf_counter(), create_plan(config, data)
    plan = replace(plan, recipe=replace(plan.recipe, keep="last"))  # The validation split must not choose the epoch.
    trainer = create_trainer(plan.mode, data, RuntimeOptions(context=DistributedContext(config.device)))
    result = trainer.train_and_validate(plan).result if isinstance(trainer, NetworkTrainer) else trainer.train(plan)
    labels, counts = data.validation.labels, result.class_counts
    logits = calibrate_logits(result.validation_logits, data.validation, counts, result.residual_prior)
    return {
        "score": round(100 * data.task.compute_validation_score(labels, logits), 2),
        "log_loss": round(float(data.task.compute_log_losses(labels, logits, counts).mean()), 4),
        "seconds": round(time.perf_counter() - start, 1),
    }, logits


if __name__ == "__main__":
    for seed in map(int, sys.argv[3:] or [0]):
        config = TrainConfig(**json.loads(sys.argv[2]), seed=seed)
        print(json.dumps(measure_options(load_data(sys.argv[1], config), config)[0]), flush=True)
