"""`train_model`: running the configured trainer, and the choice between trainers for mode "auto"."""

from dataclasses import replace

import torch

from tailwise.config.train import TrainConfig
from tailwise.models.backbones.vision_transformer import CLASS_TOKEN_VIEW, EARLY_VIEW
from tailwise.training.adapt import AdaptTrainer, fit_plan_to_budget
from tailwise.training.examples import sample_capped_classes
from tailwise.training.inputs import RuntimeOptions, TrainingData
from tailwise.training.linear_probe.trainer import LinearProbeTrainer
from tailwise.training.loop import DivergenceError
from tailwise.training.network_trainer import ValidatedNetwork
from tailwise.training.registry import create_plan, create_trainer
from tailwise.training.result import TrainingResult
from tailwise.training.scratch import ScratchTrainer
from tailwise.training.selection import compare_on_shared_examples, compute_score_and_error

_MAX_CNN_TRIAL_AREA = 64 * 64
"""Up to this many pixels, a CNN trains in about the time that a backbone takes to compute the features."""
_PILOT_IMAGE_COUNT = 500
_PILOT_ALPHA = 3.0
_MIN_ADAPT_TRIAL_IMAGE_COUNT = 500
"""The holdout of a smaller set can hardly show that one model is better than another."""
_ADAPT_BUDGET_MINUTES = {"normal": 10, "high": 60}


def train_model(data: TrainingData, config: TrainConfig, runtime: RuntimeOptions) -> TrainingResult:
    """Train the model that `config` describes. Mode "auto" may choose a CNN or adapters over the linear probe."""
    plan = create_plan(config, data)
    if config.mode != "auto" or config.model is not None or config.recipe.get("optimizer") == "lbfgs":
        return create_trainer(plan.mode, data, runtime).train(plan)
    notes: list[str] = []
    cnn = _try_cnn(data, config, runtime, notes)
    result = cnn.result if cnn else create_trainer(plan.mode, data, runtime).train(plan)
    if network := _try_adapters(data, config, runtime, result, notes) or cnn:
        result = network.trainer.complete_training(network)
    return replace(result, notes=notes + result.notes)


def _try_cnn(
    data: TrainingData, config: TrainConfig, runtime: RuntimeOptions, notes: list[str]
) -> ValidatedNetwork | None:
    """Return a CNN if it validates clearly better than a pilot probe on a sample. Append the outcome to `notes`."""
    height, width = data.typical_size or data.train.image_size
    if height * width > _MAX_CNN_TRIAL_AREA:
        return None
    sample = data.train[sample_capped_classes(data.train.strata, _PILOT_IMAGE_COUNT, data.seed)]
    pilot_data = replace(data, train=sample, validation=None)
    pilot = LinearProbeTrainer(pilot_data, runtime)
    pilot_plan = pilot.create_plan(TrainConfig(alpha=_PILOT_ALPHA, seed=config.seed), pilot_data)
    pilot_plan = replace(pilot_plan, allows_patch_head=False)
    # If the early layers are the more informative, the images are unlike the backbone's pretraining photos.
    prepared = pilot.prepare_features(pilot_plan)
    view_losses = prepared.transform.view_losses
    if not view_losses or view_losses[EARLY_VIEW] >= view_losses[CLASS_TOKEN_VIEW]:
        return None
    pilot_score, pilot_error = compute_score_and_error(pilot.train(pilot_plan))
    if pilot_score + 4 * pilot_error >= 1:
        return None
    if len(sample) == len(data.train):
        data = replace(data, train=replace(data.train, groups=prepared.features.groups))
    try:
        cnn = ScratchTrainer(data, runtime).train_and_validate(ScratchTrainer.create_plan(config, data))
    except DivergenceError:
        notes.append("A trial CNN from scratch diverged, so it was not kept.")
        return None
    score, error = compute_score_and_error(cnn.result)
    notes.append(f"A CNN from scratch validated at {score:.1%}, and a sample of frozen features at {pilot_score:.1%}.")
    return cnn if score - error > pilot_score + pilot_error else None


def _try_adapters(
    data: TrainingData, config: TrainConfig, runtime: RuntimeOptions, baseline: TrainingResult, notes: list[str]
) -> ValidatedNetwork | None:
    """Return an adapted backbone if it validates clearly better than `baseline`. Append the outcome to `notes`."""
    device, budget_minutes = runtime.context.device, _ADAPT_BUDGET_MINUTES[config.effort]
    if (device.type == "cpu" and config.effort == "normal") or len(data.train) < _MIN_ADAPT_TRIAL_IMAGE_COUNT:
        return None
    baseline_score, baseline_error = compute_score_and_error(baseline)
    if baseline_score + 4 * baseline_error >= 1:
        return None
    plan = fit_plan_to_budget(AdaptTrainer.create_plan(config, data), len(data.train), runtime.context, budget_minutes)
    if plan is None:
        notes.append(f"Adapters were not tried, as they would take over {budget_minutes} minutes. See --mode adapt.")
        return None
    try:
        adapted = AdaptTrainer(data, runtime).train_and_validate(plan)
    except (DivergenceError, torch.OutOfMemoryError) as error:
        notes.append(f"A trial of adapters failed with {type(error).__name__}, so they were not kept.")
        return None
    comparison = compare_on_shared_examples(adapted.result, baseline)
    notes.append(
        f"On the same held-out images, adapters validated at {comparison.score:.1%}, and mode "
        f"{baseline.settings['mode']} at {comparison.baseline_score:.1%}."
    )
    return adapted if comparison.is_clearly_better else None
