"""Training and scoring of one task's runs, through the trainers of `train`."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import fields, replace
from functools import cached_property, partial
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
import torch

from tailwise.config.methods import Method, get_method
from tailwise.config.recipe import Recipe
from tailwise.config.train import TrainConfig
from tailwise.data import cache
from tailwise.evaluation.metrics import compute_recalls
from tailwise.models.devices import DistributedContext
from tailwise.study.cuda_graphs import ConcurrentTrainer, count_concurrent_runs
from tailwise.study.measurements import (
    assign_class_thirds,
    bin_classes_by_size,
    compute_block_scores,
    measure_epoch,
    round_values,
    summarize_phases,
)
from tailwise.study.results import RunDescription, RunResult
from tailwise.study.search import ArmState, GridPoint, RunSpec, create_arms
from tailwise.study.spec import MethodConfig, TaskConfig
from tailwise.study.splits import TaskSplits
from tailwise.tasks.registry import MULTICLASS
from tailwise.training.base import Trainer
from tailwise.training.examples import sample_capped_classes
from tailwise.training.inputs import RuntimeOptions, TrainingData, TrainingPlan
from tailwise.training.loop import DivergenceError, check_not_diverged
from tailwise.training.registry import create_plan, create_trainer, select_mode
from tailwise.training.result import History
from tailwise.training.search import evaluate_trial
from tailwise.training.validation import compute_network_outputs
from tailwise.utils.terminal import suppress_logging
from tailwise.utils.validation import validate_as

type Factories = Mapping[str, Callable[..., Any]]
"""The user's loss or model factories, by name."""

TRAINING_REVISION = 1
"""Part of every run's key. Increment it when the same plan trains to a different result, which repeats all runs."""
_TIMED_BATCH_COUNT = 8
_INFERENCE_COST = 0.3
"""The time to score an image, relative to the time to train on it."""


class _RunOutputs(NamedTuple):
    validation_logits: np.ndarray
    test_logits: np.ndarray
    history: History
    tau_norm: float | None = None


def create_train_config(task: TaskConfig, models: Factories) -> TrainConfig:
    """Create the options of `train` that all runs of a task share."""
    model = models.get(task.model or "", task.model)
    config = validate_as(
        TrainConfig, {"mode": task.mode, "model": model, "epochs": task.epochs, "image_size": task.image_size}
    )
    select_mode(config)  # Rejects an unknown mode before the data is read.
    return config


class TaskRunner:
    """Identifies, trains and scores the runs of one task, on one device."""

    def __init__(self, task: TaskConfig, splits: TaskSplits, losses: Factories, models: Factories) -> None:
        self.task, self.splits, self.losses, self.models = task, splits, losses, models
        self.context = DistributedContext(task.device, join_job=False)
        self._config = create_train_config(task, models)
        self._data = TrainingData(
            train=splits.train, validation=splits.validation, task=MULTICLASS, typical_size=splits.typical_size
        )
        self._class_counts = splits.train.class_counts
        self._size_bins = bin_classes_by_size(self._class_counts, splits.test.labels)
        class_thirds = torch.from_numpy(assign_class_thirds(self._class_counts)).to(self.context.device)
        self._measure_epoch = partial(measure_epoch, class_thirds)
        self._keys: dict[tuple[str, GridPoint, int], str] = {}
        self._method_plans = {method.name: self.create_plan(method, None, 0) for method in task.methods}
        self._base_plan = self._method_plans[task.methods[0].name]
        self.arms = create_arms(task, self._base_plan.recipe.learning_rate)

    def create_plan(self, method_config: MethodConfig, point: GridPoint | None, seed: int) -> TrainingPlan:
        """Create a run's plan. Without a `point`, it has α = 1 and the recipe's learning rate."""
        recipe = {"keep": "last", "head": "linear"} | self.task.recipe | method_config.recipe
        method = get_method(method_config.method, **method_config.options)
        if method.margin:
            recipe["head"] = "cosine"
        if point:
            recipe["learning_rate"] = point.learning_rate
            if point.head_rate != 1:
                recipe["head_rate"] = point.head_rate
        alpha, loss = point.alpha if point else 1.0, self.losses.get(method_config.name)
        config = replace(self._config, method=method, loss=loss, alpha=alpha, seed=seed, recipe=recipe)
        return create_plan(config, self._data)

    def compute_key(self, run: RunSpec) -> str:
        """Compute the digest of everything that determines a run."""
        identity = (run.method.name, run.point, run.seed)
        if identity not in self._keys:
            plan = self.create_plan(*run)
            model = (plan.mode, self.task.model, plan.input_size)
            objective = (_list_changed_fields(plan.method), plan.loss_factory and run.method.name, plan.alphas)
            self._keys[identity] = cache.compute_key(
                TRAINING_REVISION, self.splits.digest, model, objective, _list_changed_fields(plan.recipe), run.seed
            )
        return self._keys[identity]

    def describe_run(self, run: RunSpec, state: ArmState, is_chosen: bool) -> RunDescription:
        """Describe a run's position in the study."""
        task, plan = self.task, self._method_plans[run.method.name]
        return RunDescription(
            data=task.name,
            task=Path(task.path).stem,
            imbalance=f"{task.cut} {task.ratio:g}" if task.cut else "natural",
            model=task.model or str(plan.model),
            optimizer=plan.recipe.optimizer,
            head=plan.recipe.head,
            arm=state.arm.name,
            arm_kind=state.arm.kind,
            method=run.method.name,
            **run.point._asdict(),
            seed=run.seed,
            trial=run in state.trials,
            chosen=is_chosen,
            bracketed=state.is_bracketed,
            train_images=len(self.splits.train),
            class_sizes=round_values(self._class_counts[classes].mean() for classes in self._size_bins),
        )

    def get_max_batch_size(self, method: MethodConfig) -> int:
        """Return how many runs like `method` are trained concurrently: several small ones on a GPU, otherwise one."""
        return count_concurrent_runs(self._method_plans[method.name], self._data, self.context)

    def train_runs(self, runs: list[RunSpec], run_directory: Path) -> list[RunResult]:
        """Train and score at most `get_max_batch_size` runs. A single run checkpoints under `run_directory`."""
        start_time, plans = monotonic(), [self.create_plan(*run) for run in runs]
        with suppress_logging(len(self.arms) > 1):
            if self.get_max_batch_size(runs[0].method) > 1:
                outputs = self._train_concurrently(plans)
            else:
                outputs = [self._train_alone(plans[0], run_directory / self.compute_key(runs[0]))]
        seconds = round((monotonic() - start_time) / len(runs), 2)
        return [self._score_run(*arguments, seconds) for arguments in zip(runs, plans, outputs, strict=True)]

    def measure_throughput(self, batch_count: int = _TIMED_BATCH_COUNT) -> float:
        """Measure training images per second, in the second of two short epochs."""
        plan = replace(self._base_plan, recipe=replace(self._base_plan.recipe, epochs=2, learning_rate=1e-4))
        if plan.mode == "frozen":
            result = self._trainer.train(plan)
            self._trainer.compute_logits(result, self.splits.test, plan)  # Caches the features for all workers.
        else:
            train = self.splits.train
            sample = train[sample_capped_classes(train.labels, batch_count * plan.recipe.batch_size, 0)]
            result = self._create_trainer(replace(self._data, train=sample, validation=sample.select_none())).train(
                plan
            )
        return sum(result.history[1]["images"]) / result.history[1]["seconds"]

    def estimate_run_seconds(self) -> float:
        """Estimate the duration of one run that is trained alone."""
        splits, epochs = self.splits, self._base_plan.recipe.epochs
        scored_count = len(splits.test) + epochs * len(splits.validation)
        return (epochs * len(splits.train) + _INFERENCE_COST * scored_count) / self.measure_throughput()

    @cached_property
    def _trainer(self) -> Trainer:
        return self._create_trainer(self._data)

    @cached_property
    def _concurrent_trainer(self) -> ConcurrentTrainer:
        return ConcurrentTrainer(self._data, self.context, self._measure_epoch)

    def _create_trainer(self, data: TrainingData) -> Trainer:
        def record_epoch(*arguments: Any) -> dict[str, Any]:
            return {name: value.tolist() for name, value in self._measure_epoch(*arguments).items()}

        return create_trainer(
            self._base_plan.mode, data, RuntimeOptions(context=self.context, epoch_callback=record_epoch)
        )

    def _train_alone(self, plan: TrainingPlan, checkpoint_directory: Path) -> _RunOutputs | None:
        outputs = None
        with suppress(DivergenceError):
            result = self._trainer.train(plan, checkpoint_directory)
            test_logits = self._trainer.compute_logits(result, self.splits.test, plan)
            outputs = _RunOutputs(
                result.validation_logits, test_logits, result.history, result.settings.get("tau_norm")
            )
        for path in checkpoint_directory.glob("Training*.safetensors"):
            path.unlink()
        with suppress(OSError):  # It does not exist, or it contains other files.
            checkpoint_directory.rmdir()
        return outputs

    def _train_concurrently(self, plans: list[TrainingPlan]) -> list[_RunOutputs | None]:
        outputs: list[_RunOutputs | None] = []
        for plan, (network, history) in zip(plans, self._concurrent_trainer.train_plans(plans), strict=True):
            try:
                check_not_diverged(history, self.splits.train.class_count, plan, plan.alphas[0])
            except DivergenceError:
                outputs.append(None)
                continue
            validation_logits, test_logits = (
                compute_network_outputs(network, examples, plan, self.context)[0]
                for examples in (self.splits.validation, self.splits.test)
            )
            outputs.append(_RunOutputs(validation_logits, test_logits, history))
        return outputs

    def _score_run(self, run: RunSpec, plan: TrainingPlan, outputs: _RunOutputs | None, seconds: float) -> RunResult:
        """Score a run. One that diverged is scored as a constant prediction."""
        counts, test_labels, device = self._class_counts, self.splits.test.labels, self.context.device
        raw = adjusted = np.zeros_like(test_labels)
        values: dict[str, Any] = {"diverged": True}
        if outputs and np.isfinite(outputs.validation_logits).all() and np.isfinite(outputs.test_logits).all():
            values = {"diverged": False, "tau_norm": outputs.tau_norm} | _summarize_history(outputs.history)
            arguments = (outputs.validation_logits, self.splits.validation.labels, counts, plan.method.residual_prior)
            if len(self.splits.validation):
                trial = evaluate_trial(MULTICLASS, run.point.alpha, *arguments)
                calibration = trial.calibration
                values |= {
                    "validation_loss": round(trial.loss, 6),
                    "validation_balanced_accuracy": round(trial.score, 5),
                }
            else:
                calibration = MULTICLASS.fit_calibration(*arguments)
            raw = outputs.test_logits.argmax(1)
            adjusted = calibration.compute_calibrated_logits(outputs.test_logits, counts).argmax(1)
        for name, predictions in (("test_raw", raw), ("test_prior_removed", adjusted)):
            block_scores = compute_block_scores(test_labels, predictions)
            values |= {name: round(float(block_scores.mean()), 5), f"{name}_blocks": round_values(block_scores)}
        recalls = compute_recalls(test_labels, raw, len(counts))
        return RunResult(
            key=self.compute_key(run),
            device=torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            seconds=seconds,
            test_recall_by_size=round_values((recalls[classes].mean() for classes in self._size_bins), 3),
            **values,
        )


def _list_changed_fields(config: Method | Recipe) -> list[tuple[str, Any]]:
    """List the fields that differ from their defaults, so that a field which a release adds changes no key."""
    values = vars(config)
    return sorted((item.name, values[item.name]) for item in fields(config) if values[item.name] != item.default)


def _summarize_history(history: History) -> dict[str, Any]:
    return summarize_phases(np.array([record["group_sums"] for record in history])) | {
        "steps": sum(record["steps"] for record in history),
        "train_accuracy": round(history[-1]["train_accuracy"], 4),
        "validation_curve": round_values(record["score"] for record in history if "score" in record),
    }
