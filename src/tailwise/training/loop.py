"""The gradient descent loop, for whole networks and for heads on cached features."""

import math
from collections.abc import Callable
from dataclasses import replace
from time import monotonic
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.swa_utils import update_bn

from tailwise.config.methods import METHODS
from tailwise.config.recipe import Recipe
from tailwise.losses.long_tail import LongTailLoss
from tailwise.losses.sampling import ClassSampler
from tailwise.losses.stages import mixup
from tailwise.models.devices import fork_random_state
from tailwise.models.network import Network
from tailwise.training.augment import apply_cutmix, augment_batch
from tailwise.training.batches import BatchLoader, select_resident_bytes
from tailwise.training.checkpoint import TrainingState, load_checkpoint, save_checkpoint
from tailwise.training.examples import Examples
from tailwise.training.flip_loss import compute_flip_losses, invert_last_flip
from tailwise.training.inputs import RuntimeOptions, TrainingData, TrainingPlan
from tailwise.training.optimizers import build_optimizers, compute_rate_factor
from tailwise.training.result import History
from tailwise.training.validation import validate_epoch
from tailwise.utils.errors import InputError
from tailwise.utils.terminal import track_progress

_MAX_VALIDATION_COUNT = 5
_CHECKPOINT_INTERVAL_SECONDS = 2
_BATCH_NORM_BATCH_COUNT = 16


class DivergenceError(InputError):
    """The training loss became infinite, NaN, or far larger than that of a uniform prediction."""


def train_network(
    network: Network, data: TrainingData, plan: TrainingPlan, runtime: RuntimeOptions, alpha: float, stage: str
) -> History:
    """Train `network` in place, with all stages of the method except τ-normalization.

    `stage` names the progress bar and the checkpoint file.
    """
    method, train = plan.method, data.train
    network.to(runtime.context.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    network.alpha.fill_(alpha)
    history = _run_epochs(network, data, plan, runtime, alpha, stage)
    if plan.recipe.settle:
        _update_batch_norm_statistics(network, train, plan, runtime.context.device)
    if method.retrain_epochs:
        network.body.requires_grad_(False)
        with fork_random_state(plan.seed, device=runtime.context.device):
            network.head.reset_parameters()  # type: ignore[operator]
        recipe = replace(plan.recipe, epochs=method.retrain_epochs, alpha_start=None, mixup=0.0, cutmix=0.0)
        head_plan = replace(plan, method=METHODS["oversample"], recipe=recipe)
        history += _run_epochs(network, data, head_plan, runtime, alpha, f"{stage}, head only")
    network.offset.copy_(torch.from_numpy(-method.tau_after * train.prior_logits))
    return history


def draw_epoch_indices(labels: np.ndarray, plan: TrainingPlan, epoch: int) -> np.ndarray:
    """Return `len(labels)` example indices in training order, so that every method takes the same number of steps.

    An undersampled pass is shorter than that, so it is followed by further, independent passes.
    The multi-label loss weights its positives instead, so its examples are only shuffled.
    """
    if plan.loss_name == "binary_cross_entropy":
        return np.random.default_rng([plan.seed, epoch]).permutation(len(labels))
    sampler = ClassSampler(labels, plan.method, seed=plan.seed, num_replicas=1)
    sampler.set_epoch(epoch, plan.recipe.epochs)
    pass_count = math.ceil(len(labels) / len(sampler))
    indices: list[int] = []
    for index in range(pass_count):
        sampler.set_epoch(epoch * pass_count + index)
        indices += sampler
    return np.array(indices[: len(labels)])


def _run_epochs(
    network: Network, data: TrainingData, plan: TrainingPlan, runtime: RuntimeOptions, alpha: float, stage: str
) -> History:
    recipe, context, epochs = plan.recipe, runtime.context, plan.recipe.epochs
    runner = _EpochRunner(network, data.train, plan, runtime)
    state = TrainingState(network, runner.optimizers, runner.scaler)
    path = runtime.checkpoint_directory and runtime.checkpoint_directory / f"{stage}, {plan.mode}.safetensors"
    if path:
        load_checkpoint(path, state)
    history = state.history
    validation_interval = 1 if runtime.epoch_callback else math.ceil(epochs / _MAX_VALIDATION_COUNT)
    should_validate = data.validation and (runtime.epoch_callback or recipe.keep == "best")
    last_save_time = monotonic()
    with track_progress(stage, epochs, len(history)) as advance:
        for epoch in range(len(history), epochs):
            runner.criterion.set_epoch(epoch, epochs)
            initial_alpha = recipe.alpha_start or alpha
            runner.criterion.alpha = alpha * (initial_alpha / alpha) ** (1 - runner.criterion.progress)
            with fork_random_state(plan.seed, epoch, context.rank, device=context.device):
                record = runner.run_epoch(epoch, advance)
            history.append(record)
            check_not_diverged(history, data.train.class_count, plan, alpha)
            if should_validate and (epochs - 1 - epoch) % validation_interval == 0:
                record |= validate_epoch(network, data, plan, context)
                if recipe.keep == "best" and record["score"] >= _get_best_score(history):
                    state.best_weights = {name: value.clone() for name, value in network.state_dict().items()}
            is_save_due = epoch == epochs - 1 or monotonic() - last_save_time > _CHECKPOINT_INTERVAL_SECONDS
            if path and is_save_due and context.rank == 0:
                save_checkpoint(path, state)
                last_save_time = monotonic()
    # The maximum of noisy scores is biased upwards, so an earlier epoch must lead by two standard errors.
    if state.best_weights and _get_best_score(history) > history[-1]["score"] + 2 * history[-1]["error"]:
        network.load_state_dict(state.best_weights)
    return history


def _get_best_score(history: History) -> float:
    return max(record.get("score", 0) for record in history)


class _EpochRunner:
    """Runs the optimizer steps of one epoch at a time."""

    def __init__(self, network: Network, train: Examples, plan: TrainingPlan, runtime: RuntimeOptions) -> None:
        self.network, self.train, self.plan = network, train, plan
        self.context, self.epoch_callback = runtime.context, runtime.epoch_callback
        self.model = self.context.wrap_model(network)
        self.criterion = plan.create_criterion(train.class_counts, 1.0, train.frequencies).to(self.context.device)
        self.optimizers: list[Any] = build_optimizers(network, plan.recipe)
        self.base_rates = [(group, group["lr"]) for optimizer in self.optimizers for group in optimizer.param_groups]
        self.parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self.scaler = torch.amp.GradScaler(self.context.device.type, enabled=self.context.half_dtype == torch.float16)
        self.prior_offset = torch.from_numpy(plan.method.tau * train.prior_logits).to(self.context.device)
        self.loader = BatchLoader(train, self.context.device, select_resident_bytes(self.context.device))

    def run_epoch(self, epoch: int, advance: Callable[[float], None]) -> dict[str, Any]:
        recipe, context, start_time = self.plan.recipe, self.context, monotonic()
        self.network.train()
        self.network.body.train(any(parameter.requires_grad for parameter in self.network.body.parameters()))
        # Batches have nearly equal sizes, and at least two images per rank, which batch norm requires.
        indices = draw_epoch_indices(self.train.labels, self.plan, epoch)
        indices = np.resize(indices, max(len(indices), 2 * context.world_size))
        step_count = min(math.ceil(len(indices) / recipe.batch_size), len(indices) // (2 * context.world_size))
        batches = [batch[context.rank :: context.world_size] for batch in np.array_split(indices, step_count)]
        loss_sum, epoch_outputs = torch.zeros((), device=context.device), []
        for step, batch in enumerate(self.loader.iter_batches(batches)):
            factor = compute_rate_factor(recipe.schedule, (epoch + (step + 0.5) / step_count) / recipe.epochs)
            for group, rate in self.base_rates:
                group["lr"] = rate * factor
            outputs, losses = self._run_step(*batch)
            loss_sum += losses.sum()
            if self.epoch_callback:
                epoch_outputs.append(outputs)
            advance(1 / step_count)
        image_counts, loss_sums = zip(*context.all_gather((sum(map(len, batches)), loss_sum.item())), strict=True)
        record = {
            "steps": step_count,
            "images": list(image_counts),
            "seconds": monotonic() - start_time,
            "loss": sum(loss_sums) / sum(image_counts),
        }
        if self.epoch_callback:
            assert isinstance(self.criterion, LongTailLoss), "A study's data is multi-class."
            labels = torch.from_numpy(self.train.labels[np.concatenate(batches)]).to(context.device)
            record |= self.epoch_callback(torch.cat(epoch_outputs), labels, self.criterion)
        return record

    def _run_step(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Update the weights on one batch, and return its detached outputs and losses."""
        recipe, method, is_image = self.plan.recipe, self.plan.method, inputs.ndim == 4
        sort_flips = bool(self.network.mirror_count and (method.mixup or recipe.mixup or recipe.cutmix))
        inputs, flip_mask = augment_batch(inputs, recipe, sort_flips) if is_image else (inputs, None)
        if is_image and recipe.cutmix and not method.mixup and torch.rand(()) < recipe.cutmix:
            inputs, compute_losses = apply_cutmix(inputs, labels, self.criterion)
        else:
            inputs, compute_losses = mixup(inputs, labels, self.criterion, method.mixup or recipe.mixup)
        with self.context.autocast(is_image and recipe.precision == "auto"):
            outputs, features = self.model(inputs, flip_mask)
        losses = compute_losses(outputs)
        if recipe.flip_loss and self.network.mirror_count and flip_mask is not None:
            opposite_outputs = self.network.apply_head(features, invert_last_flip(flip_mask))
            flip_losses = compute_flip_losses(outputs, opposite_outputs, self.criterion.alpha, self.prior_offset)
            losses = losses + recipe.flip_loss * flip_losses
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        self.scaler.scale(losses.mean()).backward()
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        if recipe.clip:
            torch.nn.utils.clip_grad_norm_(self.parameters, recipe.clip, foreach=self.context.device.type != "mps")
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()
        return outputs.detach(), losses.detach()


def _update_batch_norm_statistics(network: Network, train: Examples, plan: TrainingPlan, device: torch.device) -> None:
    """Re-estimate the statistics on images that are only flipped, in the last epoch's class mix, on all ranks."""
    indices = draw_epoch_indices(train.labels, replace(plan, recipe=replace(plan.recipe, epochs=1)), 0)
    batches = np.resize(indices, (_BATCH_NORM_BATCH_COUNT, max(2, min(len(train), plan.recipe.batch_size))))
    flips = Recipe(flip=plan.recipe.flip, mirrors=plan.recipe.mirrors)
    with fork_random_state(plan.seed, device=device):
        images = (augment_batch(torch.from_numpy(train.gather_inputs(batch)), flips)[0] for batch in batches)
        update_bn(images, network, device)


def check_not_diverged(history: History, class_count: int, plan: TrainingPlan, alpha: float) -> None:
    """Raise `DivergenceError` if the last epoch in `history` has a non-finite or, at the end, a very large loss."""
    loss = history[-1]["loss"]
    is_last_epoch = len(history) == plan.recipe.epochs
    uniform_loss = class_count if plan.loss_name == "binary_cross_entropy" else math.log(class_count)
    if not math.isfinite(loss) or (is_last_epoch and loss > 20 * (1 + uniform_loss)):
        raise DivergenceError(
            f"Training diverged in epoch {len(history)}: the loss is {loss:.3g} with alpha {alpha:g} and a "
            f"learning rate of {plan.recipe.learning_rate:g}. Lower one of them. No model was saved."
        )
