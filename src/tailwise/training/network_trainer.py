"""What the trainers of whole networks share: the holdout, the search for α, the refit, and the result."""

from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tailwise.config.methods import METHODS
from tailwise.config.recipe import Recipe
from tailwise.config.train import TrainConfig
from tailwise.data.decoding import Size
from tailwise.data.splits import ALWAYS_TRAIN, assign_folds
from tailwise.evaluation.novelty import compute_novelty, l2_normalize, select_reference_indices
from tailwise.models.adapters import merge_adapters
from tailwise.models.description import NetworkDescription
from tailwise.models.network import ModelFactory, Network, get_weights, load_network
from tailwise.training.examples import Examples
from tailwise.training.inputs import RuntimeOptions, TrainingData, TrainingPlan
from tailwise.training.loop import DivergenceError, train_network
from tailwise.training.out_of_fold import calibrate_logits, invert_calibration
from tailwise.training.planning import DEFAULT_METHOD, resolve_plan
from tailwise.training.result import (
    HOLDOUT,
    VALIDATION_SPLIT,
    History,
    TrainingResult,
    describe_alpha_choice,
    record_settings,
    select_error_sample,
)
from tailwise.training.search import Trial, evaluate_trial
from tailwise.training.tau_norm import normalize_network_head
from tailwise.training.validation import compute_network_outputs
from tailwise.utils.errors import InputError

_SEARCH_EPOCH_FRACTION = 0.1
"""The length of a run that tries one α, relative to the final run."""
_OUT_OF_FOLD_EPOCH_FRACTION = 0.2
_REFIT_EPOCH_FRACTION = 0.12
_REFIT_RATE_FACTOR = 0.2
_MIN_OVERSAMPLED_CLASS_SIZE = 50
"""A network memorizes the repeated examples of a smaller class."""


class ValidatedNetwork(NamedTuple):
    """A network that has not yet been trained on its holdout."""

    trainer: "NetworkTrainer"
    network: Network
    plan: TrainingPlan
    runtime: RuntimeOptions
    result: TrainingResult
    """Without the weights, and without the outputs for the training examples."""


class NetworkTrainer(ABC):
    """The base of trainers that train a `Network` end to end. See `Trainer` for each method's contract."""

    def __init__(self, data: TrainingData, runtime: RuntimeOptions) -> None:
        self.data, self.runtime = data, runtime

    @classmethod
    @abstractmethod
    def build_network(cls, train: Examples, plan: TrainingPlan) -> tuple[Network, NetworkDescription]:
        """Return the untrained network for `plan`, and its description."""

    @classmethod
    def create_untrained_model(
        cls, data: TrainingData, plan: TrainingPlan
    ) -> tuple[NetworkDescription, dict[str, np.ndarray]]:
        """Return the description and the initial weights."""
        network, description = cls.build_network(data.train, plan)
        return description, get_weights(network)

    def initialize_network(self, train: Examples, plan: TrainingPlan) -> tuple[Network, NetworkDescription]:
        """Return the network that training on `train` starts from, and its description."""
        return self.build_network(train, plan)

    def train(self, plan: TrainingPlan, checkpoint_directory: Path | None = None) -> TrainingResult:
        """Run `train_and_validate`, then `complete_training`."""
        return self.complete_training(self.train_and_validate(plan, checkpoint_directory))

    def train_and_validate(self, plan: TrainingPlan, checkpoint_directory: Path | None = None) -> ValidatedNetwork:
        """Hold out examples if there is no validation split, choose α in short runs, train, and validate."""
        runtime = replace(self.runtime, checkpoint_directory=checkpoint_directory or self.runtime.checkpoint_directory)
        train, validation = self._split_data(plan)
        data = replace(self.data, train=train, validation=validation)
        trials = self._search_alpha(data, validation, plan, runtime) if len(plan.alphas) > 1 and validation else []
        alpha = min(trials, key=lambda trial: trial.loss).alpha if trials else plan.alphas[len(plan.alphas) // 2]
        network, description = self.initialize_network(train, plan)
        history, tau = self._fit_network(network, data, plan, runtime, alpha, "Training")
        logits, embeddings = compute_network_outputs(network, validation, plan, runtime.context)
        references = train[select_reference_indices(train.strata, plan.seed)]
        if runtime.epoch_callback:  # A study does not use novelty scores.
            references = references[:1]
        reference_embeddings = self._compute_embeddings(network, references, plan)
        result = TrainingResult(
            model=description,
            weights={},
            settings=record_settings(plan, runtime, description, tau),
            alpha=alpha,
            alpha_chosen_by=describe_alpha_choice(plan, len(trials), "short runs, scored on held-out images"),
            alpha_search=[trial.summary for trial in trials],
            residual_prior=plan.method.residual_prior,
            class_counts=train.class_counts,
            validation_examples=validation,
            validation_source=HOLDOUT if self.data.validation is None else VALIDATION_SPLIT,
            validation_logits=logits,
            fitted_logits=self._compute_fitted_logits(network, validation, plan),
            validation_novelty=compute_novelty(embeddings, reference_embeddings),
            reference_embeddings=reference_embeddings,
            images_per_process=_count_images_per_process(history),
            history=history,
        )
        return ValidatedNetwork(self, network, plan, runtime, result)

    def complete_training(self, validated: ValidatedNetwork) -> TrainingResult:
        """Refit the network on all training examples, and add their out-of-fold logits and their embeddings."""
        _, network, plan, runtime, result = validated
        if runtime.epoch_callback:  # A study measures exactly `plan`.
            merge_adapters(network.body)
            return replace(result, weights=get_weights(network))
        train, has_holdout = self.data.train, result.validation_source == HOLDOUT and len(result.validation_examples)
        training_logits = invert_calibration(self.compute_out_of_fold_logits(validated), result)
        if has_holdout and plan.validation_share is None:
            result = self._refit_network(validated)
        merge_adapters(network.body)
        embeddings = self._compute_embeddings(network, train, plan)
        if result is not validated.result:
            result = replace(result, reference_embeddings=embeddings[select_reference_indices(train.strata, plan.seed)])
        return replace(
            result,
            weights=get_weights(network),
            training_logits=training_logits,
            training_embeddings=embeddings.astype(np.float16),
        )

    def compute_out_of_fold_logits(self, validated: ValidatedNetwork) -> np.ndarray:
        """Return calibrated logits (training examples, classes) from two short runs, each on the other half.

        The examples of a class that has a single group are in both runs, so their rows are NaN.
        """
        train, runtime, alpha = self.data.train, validated.runtime, validated.result.alpha
        plan = _shorten_plan(validated.plan, _OUT_OF_FOLD_EPOCH_FRACTION)
        folds = assign_folds(train.labels, train.groups, 2, self.data.seed)
        calibrated = np.full((len(train), train.class_count), np.nan, np.float32)
        for fold in np.unique(folds[folds != ALWAYS_TRAIN]):
            data, held_out = replace(self.data, train=train[folds != fold], validation=None), train[folds == fold]
            network = self.initialize_network(data.train, plan)[0]
            with suppress(DivergenceError):  # The validated model is sound, and must not be lost.
                self._fit_network(network, data, plan, runtime, alpha, f"Scoring labels, half {fold + 1}")
                logits = compute_network_outputs(network, held_out, plan, runtime.context, approximate=True)[0]
                counts, residual_prior = data.train.class_counts, plan.method.residual_prior
                calibrated[folds == fold] = calibrate_logits(logits, held_out, counts, residual_prior)
        return calibrated

    def compute_logits(self, result: TrainingResult, examples: Examples, plan: TrainingPlan) -> np.ndarray:
        """Rebuild the network from the result's weights, and run it in float32."""
        assert isinstance(result.model, NetworkDescription)
        network = load_network(result.model, result.weights, plan.model if callable(plan.model) else None)
        return compute_network_outputs(network, examples, plan, self.runtime.context)[0]

    def _split_data(self, plan: TrainingPlan) -> tuple[Examples, Examples]:
        train, validation = self.data.train, self.data.validation
        if validation is not None:
            return train, validation
        fraction = (0.1 if len(train) > 2000 else 0.2) if plan.validation_share is None else plan.validation_share
        return train.split_holdout(fraction, self.data.seed)

    def _search_alpha(
        self, data: TrainingData, validation: Examples, plan: TrainingPlan, runtime: RuntimeOptions
    ) -> list[Trial]:
        short_plan, trials = _shorten_plan(plan, _SEARCH_EPOCH_FRACTION), []
        for alpha in plan.alphas:
            network = self.initialize_network(data.train, plan)[0]
            try:
                self._fit_network(network, data, short_plan, runtime, alpha, f"Trying alpha {alpha:g}")
            except DivergenceError:
                continue
            logits = compute_network_outputs(network, validation, plan, runtime.context)[0]
            class_counts, residual_prior = data.train.class_counts, plan.method.residual_prior
            trials.append(evaluate_trial(data.task, alpha, logits, validation.labels, class_counts, residual_prior))
        return trials

    def _refit_network(self, validated: ValidatedNetwork) -> TrainingResult:
        """Continue training on all examples, at a learning rate low enough that the validation still describes it."""
        _, network, plan, runtime, result = validated
        method = plan.method
        if method.tau_norm or method.retrain_epochs:  # Their last stage replaces the head that was validated.
            return result
        plan = _shorten_plan(plan, _REFIT_EPOCH_FRACTION)
        rate = plan.recipe.learning_rate * _REFIT_RATE_FACTOR
        if plan.recipe.schedule == "step":
            rate *= 0.1  # This schedule has no gradual decay.
        recipe = replace(plan.recipe, learning_rate=rate, alpha_start=None)
        plan = replace(plan, method=replace(method, defer=0.0), recipe=recipe)
        history = result.history + train_network(network, self.data, plan, runtime, result.alpha, "Refitting")
        return replace(
            result,
            class_counts=self.data.train.class_counts,
            fitted_logits=self._compute_fitted_logits(network, result.validation_examples, plan),
            images_per_process=_count_images_per_process(history),
            history=history,
            notes=["After validation, the network was trained further on all images, the held-out ones included."],
        )

    def _compute_fitted_logits(self, network: Network, validation: Examples, plan: TrainingPlan) -> np.ndarray:
        return compute_network_outputs(network, select_error_sample(validation), plan, self.runtime.context)[0]

    def _compute_embeddings(self, network: Network, examples: Examples, plan: TrainingPlan) -> np.ndarray:
        return l2_normalize(compute_network_outputs(network, examples, plan, self.runtime.context, approximate=True)[1])

    @staticmethod
    def _fit_network(
        network: Network, data: TrainingData, plan: TrainingPlan, runtime: RuntimeOptions, alpha: float, stage: str
    ) -> tuple[History, float | None]:
        history = train_network(network, data, plan, runtime, alpha, stage)
        return history, normalize_network_head(network, data, plan, runtime.context) if plan.method.tau_norm else None


def _shorten_plan(plan: TrainingPlan, epoch_fraction: float) -> TrainingPlan:
    epochs = max(1, round(plan.recipe.epochs * epoch_fraction))
    return replace(plan, recipe=replace(plan.recipe, epochs=epochs, keep="last"))


def _count_images_per_process(history: History) -> list[int]:
    return np.sum([record["images"] for record in history], axis=0).tolist()


def resolve_network_plan(
    config: TrainConfig,
    data: TrainingData,
    mode: str,
    model: str | ModelFactory,
    input_size: Size,
    default_recipe: Recipe,
    min_step_count: int,
) -> TrainingPlan:
    """Return `resolve_plan` with a whole network's default method."""
    can_oversample = data.train.class_counts.min() >= _MIN_OVERSAMPLED_CLASS_SIZE
    plan = resolve_plan(
        config,
        data,
        mode=mode,
        model=model,
        input_size=input_size,
        default_method=DEFAULT_METHOD if can_oversample else METHODS["logit-adjust"],
        default_recipe=default_recipe,
        min_step_count=min_step_count,
    )
    if plan.recipe.optimizer == "lbfgs":
        raise InputError(f"recipe.optimizer='lbfgs' needs mode='frozen', got mode={mode!r}.")
    if plan.recipe.adapter_rank and mode == "scratch":
        raise InputError(f"recipe.adapter_rank={plan.recipe.adapter_rank} needs mode='adapt', got mode={mode!r}.")
    return plan


def describe_network(train: Examples, plan: TrainingPlan, architecture: str | None) -> NetworkDescription:
    """Return the description of the network that `plan` trains on `train`."""
    return NetworkDescription(
        architecture=architecture,
        stored_size=train.image_size,
        input_size=plan.input_size,
        class_count=train.class_count,
        head=plan.recipe.head,
        mirror_count=plan.recipe.mirrors if plan.recipe.flip == "learned" else 0,
        seed=plan.seed,
    )
