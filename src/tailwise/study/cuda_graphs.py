"""Concurrent training of several small networks on one GPU.

A small network's step is bound by kernel launches, so one run leaves a GPU mostly idle. Here each run has its own
CUDA stream, replays its step as one CUDA graph, and does not synchronize with the host until it ends. The update is
that of `tailwise.training.loop`, except that the last batch of an epoch is padded to the size of the others.
"""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tailwise.config.methods import Method
from tailwise.config.recipe import Recipe
from tailwise.losses.stages import Criterion, remove_prior
from tailwise.models.devices import DistributedContext, fork_random_state
from tailwise.models.names import SMALL_MODELS
from tailwise.models.network import Network
from tailwise.training.augment import augment_batch
from tailwise.training.inputs import TrainingData, TrainingPlan
from tailwise.training.loop import draw_epoch_indices
from tailwise.training.optimizers import build_optimizers, compute_rate_factor
from tailwise.training.result import History
from tailwise.training.scratch import ScratchTrainer

_MAX_CONCURRENT_RUNS = 16
_MAX_PIXEL_VALUES = 100_000_000
_BYTES_PER_PIXEL_VALUE = 16
"""Each run keeps one augmented epoch on the device in float32, and the temporary tensors of its augmentation."""
_ACTIVATION_BYTES = 2**30
_EAGER_STEP_COUNT = 2
"""The first steps create the optimizer state and the library workspaces, which a graph capture cannot do."""
_SUPPORTED_RECIPE_FIELDS = (
    *("epochs", "batch_size", "optimizer", "learning_rate", "head_rate", "weight_decay", "schedule", "nesterov"),
    *("clip", "head", "shift", "padding", "jitter", "saturation", "warp", "flip", "mirrors", "precision"),
)
_SUPPORTED_METHOD_FIELDS = (
    *("sampling_power", "undersample", "weight_power", "beta"),
    *("focal_gamma", "tau", "margin", "scale_gamma"),
)

type EpochMeasurer = Callable[[Tensor, Tensor, Criterion], dict[str, Tensor]]


def can_capture(plan: TrainingPlan, data: TrainingData, context: DistributedContext) -> bool:
    """Return whether every step of `plan` launches the same kernels, and its data fits on the device."""
    recipe, method = plan.recipe, plan.method
    return (
        plan.model in SMALL_MODELS
        and plan.mode == "scratch"
        and plan.loss_factory is None
        and recipe.optimizer in ("sgd", "adamw")
        and recipe == Recipe(keep="last", **{name: getattr(recipe, name) for name in _SUPPORTED_RECIPE_FIELDS})
        and method == Method(**{name: getattr(method, name) for name in _SUPPORTED_METHOD_FIELDS})
        and context.half_dtype != torch.float16
        and _count_pixel_values(plan, data) <= _MAX_PIXEL_VALUES
    )


def count_concurrent_runs(plan: TrainingPlan, data: TrainingData, context: DistributedContext) -> int:
    """Count the runs like `plan` that can share half of a GPU's memory. 1 means that the standard loop is used."""
    if context.device.type != "cuda" or not can_capture(plan, data, context):
        return 1
    run_bytes = _BYTES_PER_PIXEL_VALUE * _count_pixel_values(plan, data) + _ACTIVATION_BYTES
    available_bytes = torch.cuda.get_device_properties(context.device).total_memory // 2
    return max(1, min(_MAX_CONCURRENT_RUNS, available_bytes // run_bytes))


def _count_pixel_values(plan: TrainingPlan, data: TrainingData) -> int:
    image_count = len(data.train) + len(data.validation or ())
    return image_count * max(data.train.inputs[0].size, 3 * math.prod(plan.input_size))


class ConcurrentTrainer:
    """Trains plans that `can_capture` accepts, on data that stays on the device. On a CPU, steps run eagerly."""

    def __init__(self, data: TrainingData, context: DistributedContext, measure_epoch: EpochMeasurer) -> None:
        assert data.validation is not None
        self.data, self.validation, self.context, self.measure_epoch = data, data.validation, context, measure_epoch
        self.train_pixels, self.validation_pixels = (
            torch.from_numpy(examples.gather_inputs(slice(None))).to(context.device)
            for examples in (data.train, data.validation)
        )
        self.train_labels = torch.from_numpy(data.train.labels).to(context.device)
        self._initial_states: dict[tuple[int, Method, Recipe], tuple[Network, Tensor]] = {}

    def train_plans(self, plans: list[TrainingPlan]) -> list[tuple[Network, History]]:
        """Train all plans, one step of each in turn. Return each one's network and history."""
        device = self.context.device
        backend = torch.get_device_module(device)
        with torch.cuda.device(device if device.type == "cuda" else -1):  # -1 selects no device.
            runs = [_Run(self, plan, *self._get_initial_state(plan)) for plan in plans]
            backend.synchronize()
            active = [(backend.Stream(), run.iterate_steps()) for run in runs]
            while active:
                active = [(stream, steps) for stream, steps in active if _advance_on_stream(backend, stream, steps)]
            backend.synchronize()
            results = [(run.network, run.collect_history()) for run in runs]
            del runs
            torch.cuda.empty_cache()  # Only this releases the private memory pool of a deleted graph.
        return results

    def _get_initial_state(self, plan: TrainingPlan) -> tuple[Network, Tensor]:
        """Return the initial network, and the example indices (epochs, steps, batch size), cached across trials."""
        key = (plan.seed, plan.method, replace(plan.recipe, learning_rate=1.0, head_rate=1.0))
        if key not in self._initial_states:
            train = self.data.train
            step_count = max(1, min(math.ceil(len(train) / plan.recipe.batch_size), len(train) // 2))
            shape = (step_count, math.ceil(len(train) / step_count))
            indices = [
                np.resize(draw_epoch_indices(train.labels, plan, epoch), shape) for epoch in range(plan.recipe.epochs)
            ]
            network = ScratchTrainer.build_network(train, plan)[0]
            self._initial_states[key] = network, torch.from_numpy(np.stack(indices))
        network, epoch_indices = self._initial_states[key]
        return copy.deepcopy(network), epoch_indices.to(self.context.device)


def _advance_on_stream(backend: Any, stream: Any, steps: Iterator[bool]) -> bool:
    with backend.stream(stream):
        return next(steps, False)


class _Run:
    """One run. Its step reads and writes only tensors with fixed addresses, indexed by a counter on the device."""

    def __init__(self, trainer: ConcurrentTrainer, plan: TrainingPlan, network: Network, epoch_indices: Tensor) -> None:
        self.trainer, self.plan, self.epoch_indices = trainer, plan, epoch_indices
        train, recipe, device = trainer.data.train, plan.recipe, trainer.context.device
        self.network = network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.network.alpha.fill_(plan.alphas[0])
        self.criterion = plan.create_criterion(train.class_counts, plan.alphas[0]).to(device)
        (optimizer,) = build_optimizers(network, recipe)
        groups = [{name: group[name] for name in ("params", "lr", "weight_decay")} for group in optimizer.param_groups]
        # A fused update reads the learning rate from a device tensor, which can change between graph replays.
        self.optimizer = (
            torch.optim.AdamW(groups, fused=True, capturable=device.type == "cuda")
            if recipe.optimizer == "adamw"
            else torch.optim.SGD(groups, momentum=0.9, nesterov=recipe.nesterov, fused=True)
        )
        self.parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]

        epoch_count, step_count, batch_size = epoch_indices.shape
        total = epoch_count * step_count
        factors = [compute_rate_factor(recipe.schedule, (step + 0.5) / total) for step in range(total)]
        schedule = np.outer(factors, [group["lr"] for group in self.optimizer.param_groups])
        self.schedule = torch.from_numpy(schedule).float().to(device).view(epoch_count, step_count, -1)
        self.epoch_rates, self.rates = self.schedule[0].clone(), self.schedule[0, :1].clone()
        for group, rate in zip(self.optimizer.param_groups, self.rates[0], strict=True):
            group["lr"] = rate

        self.step = torch.zeros(1, dtype=torch.long, device=device)
        self.images = torch.empty(step_count, batch_size, *trainer.train_pixels.shape[1:], device=device)
        self.flip_masks = torch.empty(step_count, batch_size, recipe.mirrors, device=device)
        self.labels = torch.empty_like(epoch_indices[0])
        self.outputs = torch.empty(step_count, batch_size, train.class_count, device=device)
        self.records: list[dict[str, Tensor]] = []

    def iterate_steps(self) -> Iterator[bool]:
        """Enqueue the run on the current stream, and yield True after each step."""
        run_step, step_count = self._run_step, len(self.labels)
        for epoch in range(len(self.epoch_indices)):
            self._start_epoch(epoch)
            for step in range(epoch * step_count, (epoch + 1) * step_count):
                if step == _EAGER_STEP_COUNT and self.step.is_cuda:
                    self.graph = self._capture_step()  # Kept until the last replay has finished.
                    run_step = self.graph.replay
                run_step()
                yield True
            self._measure_epoch()

    def collect_history(self) -> History:
        """Copy the measurements to the host, as the records of `tailwise.training.loop`."""
        data, labels = self.trainer.data, self.trainer.validation.labels
        columns = {name: torch.stack([record[name] for record in self.records]).cpu() for name in self.records[0]}
        logits = columns.pop("validation_logits").mT
        adjusted = remove_prior(logits, data.train.class_counts, self.plan.method.residual_prior).mT.numpy()
        return [
            {name: values[epoch].tolist() for name, values in columns.items()}
            | {"steps": len(self.labels)}
            | ({"score": data.task.compute_validation_score(labels, adjusted[epoch])} if len(labels) else {})
            for epoch in range(len(self.records))
        ]

    def _start_epoch(self, epoch: int) -> None:
        trainer, indices = self.trainer, self.epoch_indices[epoch].flatten()
        with fork_random_state(self.plan.seed, epoch, 0, device=trainer.context.device):
            images, flip_masks = augment_batch(trainer.train_pixels[indices], self.plan.recipe)
        self.images.flatten(0, 1).copy_(images)
        self.flip_masks.flatten(0, 1).copy_(flip_masks)
        self.labels.flatten().copy_(trainer.train_labels[indices])
        self.epoch_rates.copy_(self.schedule[epoch])
        self.step.zero_()
        self.network.train()

    def _run_step(self) -> None:
        recipe = self.plan.recipe
        images, labels = (values.index_select(0, self.step)[0] for values in (self.images, self.labels))
        flip_mask = None if self.network.mirror is None else self.flip_masks.index_select(0, self.step)[0]
        torch.index_select(self.epoch_rates, 0, self.step, out=self.rates)
        with self.trainer.context.autocast(recipe.precision == "auto"):
            outputs = self.network(images, flip_mask)[0]
        self.criterion(outputs, labels).mean().backward()
        if recipe.clip:
            torch.nn.utils.clip_grad_norm_(self.parameters, recipe.clip, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.outputs.index_copy_(0, self.step, outputs.detach()[None])
        self.step += 1

    def _capture_step(self) -> torch.cuda.CUDAGraph:
        # `torch.cuda.graph` would synchronize the device. Capturing on the run's own stream also gives each graph
        # its own cuBLAS workspace, which concurrent replays must not share.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        self._run_step()
        graph.capture_end()
        return graph

    def _measure_epoch(self) -> None:
        trainer, outputs, labels = self.trainer, self.outputs.flatten(0, 1), self.labels.flatten()
        record = trainer.measure_epoch(outputs, labels, self.criterion)
        with torch.no_grad():
            record["loss"] = self.criterion(outputs, labels).mean()
            record["validation_logits"] = outputs[:0]
            if len(trainer.validation):
                with trainer.context.autocast(self.plan.recipe.precision == "auto"):
                    logits = self.network.eval().compute_logits(trainer.validation_pixels, average_flips=False)[0]
                record["validation_logits"] = logits
        self.records.append(record)
