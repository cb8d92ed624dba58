"""What every trainer returns."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from tailwise.config.methods import METHODS
from tailwise.config.train import describe_option_value
from tailwise.models.description import ModelDescription
from tailwise.training.examples import Examples
from tailwise.training.inputs import RuntimeOptions, TrainingPlan

VALIDATION_SPLIT = "the validation split"
HOLDOUT = "a held-out share of the training images"
CROSS_VALIDATION = "cross-validation on the training images"
_ERROR_SAMPLE_SIZE = 20

type History = list[dict[str, Any]]
"""One record per epoch: "steps", "images", "seconds", "loss", and if validated "score", "raw_score" and "error"."""


@dataclass(frozen=True, kw_only=True)
class TrainingResult:
    """A trained model as plain data, and its outputs for examples that it was not trained on."""

    model: ModelDescription
    weights: dict[str, np.ndarray]
    settings: dict[str, Any]
    """The resolved options as JSON values: see `record_settings`."""
    alpha: float
    alpha_chosen_by: str
    alpha_search: list[dict[str, float]]
    """The held-out scores at each α that was tried."""
    residual_prior: float
    """The fraction of the log training prior that the method should leave in the logits."""
    class_counts: np.ndarray
    """Of the examples that the weights were trained on."""
    validation_examples: Examples
    validation_source: str
    """`VALIDATION_SPLIT`, `HOLDOUT` or `CROSS_VALIDATION`."""
    validation_logits: np.ndarray
    """(validation examples, classes). Under cross-validation, each row comes from the head of its fold."""
    fitted_logits: np.ndarray
    """The final model's logits for `select_error_sample` of those examples, in the same numeric precision. It may
    have been trained on them, so these measure rounding differences, not accuracy."""
    validation_novelty: np.ndarray
    reference_embeddings: np.ndarray
    """Unit-length embeddings of a sample of the training examples."""
    images_per_process: list[int]
    training_logits: np.ndarray = field(default_factory=lambda: np.empty((0, 0), np.float32))
    """(training examples, classes), each from a model that was not trained on it, on the scale of `validation_logits`.
    A study's runs have none."""
    training_embeddings: np.ndarray = field(default_factory=lambda: np.empty((0, 0), np.float16))
    """(training examples, dimensions): the graph's `embedding` at unit length."""
    history: History = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def has_patch_head(self) -> bool:
        """Whether the model is a linear probe with a head on every patch."""
        return any(name.startswith("patch_head.") for name in self.weights)


def select_error_sample(validation: Examples) -> Examples:
    """Return the few examples on which a model's logits are compared with those of its graph."""
    return validation[np.random.default_rng(0).permutation(len(validation))[:_ERROR_SAMPLE_SIZE]]


def record_settings(
    plan: TrainingPlan, runtime: RuntimeOptions, model: ModelDescription, tau_norm: float | None
) -> dict[str, Any]:
    """Return the settings that a run directory records. `tau_norm` is the τ that was applied, if any."""
    method = next((name for name, listed in METHODS.items() if listed == plan.method), asdict(plan.method))
    return {
        "mode": plan.mode,
        "model": describe_option_value(plan.model),
        "method": describe_option_value(plan.loss_factory) if plan.loss_factory else method,
        "effort": plan.effort,
        "seed": plan.seed,
        "input_size": plan.input_size,
        "device": runtime.context.device.type,
        "recipe": asdict(plan.recipe),
        "description": asdict(model),
    } | ({} if tau_norm is None else {"tau_norm": tau_norm})


def describe_alpha_choice(plan: TrainingPlan, trial_count: int, search_method: str) -> str:
    """Return how α was chosen, as a phrase for the user."""
    if plan.is_alpha_given:
        return "as given"
    if not trial_count:
        return f"the default for a {plan.recipe.head} head"
    return f"the best of {trial_count} values in {search_method}"
