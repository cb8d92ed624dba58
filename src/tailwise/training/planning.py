"""Merging a trainer's defaults with the user's options into a `TrainingPlan`."""

import math

from tailwise.config.methods import LDAM_SCALE, METHODS, Method, get_method
from tailwise.config.recipe import Recipe
from tailwise.config.train import TrainConfig
from tailwise.data.decoding import Size
from tailwise.models.network import ModelFactory
from tailwise.training.inputs import TrainingData, TrainingPlan
from tailwise.utils.errors import InputError
from tailwise.utils.validation import validate_as

DEFAULT_METHOD = METHODS["sqrt-logit-adjust"]
_NETWORK_ALPHAS = {"linear": (1.0, 2.0, 4.0), "cosine": (10.0, 16.0, 26.0)}
"""By head. The middle value is the default."""
_FULL_EPOCHS_EXAMPLE_COUNT = 15_000
"""A larger training set takes fewer epochs than the recipe gives."""


def resolve_plan(
    config: TrainConfig,
    data: TrainingData,
    *,
    mode: str,
    model: str | ModelFactory,
    input_size: Size,
    default_method: Method,
    default_recipe: Recipe,
    min_step_count: int,
) -> TrainingPlan:
    """Return the plan in which the options of `config` override the defaults, with a network's candidates for α."""
    has_method = config.method is not None or config.loss is not None
    method = get_method(config.method or "plain") if has_method else default_method
    recipe = _resolve_recipe(config, default_recipe, method, len(data.train), min_step_count)
    needs_classes = (
        method.margin or method.scale_gamma or method.undersample or method.retrain_epochs or method.tau_norm
    )
    if needs_classes and not data.task.has_exclusive_classes:
        raise InputError(
            f"method={config.method!r} needs one class for each image, and the data is multi-label. Use a method that "
            "weights, resamples or adjusts logits, such as the default, or focal or mixup."
        )
    if callable(model) and (method.retrain_epochs or method.tau_norm):
        raise InputError(
            f"method={config.method!r} changes the last layer, so it needs one of Tailwise's own heads, which a model "
            "given as a function does not have."
        )
    if method.tau_norm and recipe.head == "cosine":
        raise InputError(
            f"method={config.method!r} rescales the weights of the last layer, which has no effect with "
            "recipe.head='cosine'. Use 'linear'."
        )
    alphas = (LDAM_SCALE / 2, LDAM_SCALE, LDAM_SCALE * 1.5) if method.margin else _NETWORK_ALPHAS[recipe.head]
    is_alpha_given = config.alpha != "auto"
    return TrainingPlan(
        mode=mode,
        model=model,
        input_size=input_size,
        method=method,
        recipe=recipe,
        alphas=(config.alpha,) if is_alpha_given else alphas if config.effort == "high" else alphas[1:2],
        is_alpha_given=is_alpha_given,
        loss_name=data.task.loss_name,
        loss_factory=config.loss,
        validation_share=config.validation_share,
        effort=config.effort,
        seed=config.seed,
    )


def _resolve_recipe(
    config: TrainConfig, default: Recipe, method: Method, example_count: int, min_step_count: int
) -> Recipe:
    epochs = default.epochs * (3 if config.effort == "high" else 1)
    epochs = max(2, round(epochs * min(1, (_FULL_EPOCHS_EXAMPLE_COUNT / example_count) ** 0.5)))
    min_epochs = min(100, math.ceil(min_step_count / math.ceil(example_count / default.batch_size)))
    head = "cosine" if method.margin else "linear" if method.tau_norm else default.head
    values = vars(default) | {"epochs": max(epochs, min_epochs), "head": head} | config.recipe
    if config.epochs:
        values["epochs"] = config.epochs
    # A user's model has no head of ours to condition on flips.
    if config.no_flip or (callable(config.model) and values["flip"] == "learned"):
        values["flip"] = "never"
    return validate_as(Recipe, values, "recipe.")
