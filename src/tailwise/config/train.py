"""The options that determine a model's weights."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any

from annotated_types import Interval

from tailwise.config.methods import METHODS, Method, get_method
from tailwise.config.options import Help, PositiveInt, Seed
from tailwise.config.recipe import Recipe
from tailwise.utils.errors import InputError, check_alpha, check_choice
from tailwise.utils.limits import MAX_IMAGE_SIZE
from tailwise.utils.validation import STRICT_FIELDS, validate_as


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """What to train and how. A field that is None takes a default that suits the model and the data."""

    __pydantic_config__ = STRICT_FIELDS

    mode: Annotated[
        str,
        Help(
            "Train a head on pretrained features, adapters, a whole pretrained model, or a new CNN. Default: auto.",
            "auto|frozen|adapt|finetune|scratch",
        ),
    ] = "auto"
    effort: Annotated[str, Help("high takes a larger model, trains longer and searches alpha.", "normal|high")] = (
        "normal"
    )
    model: Annotated[
        str | Callable[..., Any] | None,
        Help(
            "lenet, resnet32, fast-cnn, a timm name, or a directory of timm weights. In Python also a function from "
            "the class count to a module.",
            "NAME_OR_DIRECTORY",
        ),
    ] = None
    alpha: Annotated[Any, Help("The factor on the model's outputs.", "auto|NUMBER")] = "auto"
    method: Annotated[str | Method | None, Help(f"The method to combine with alpha: {', '.join(METHODS)}.", "NAME")] = (
        None
    )
    epochs: Annotated[PositiveInt | None, Help("The number of passes over the training images.", "N")] = None
    image_size: Annotated[
        Annotated[int, Interval(ge=8, le=MAX_IMAGE_SIZE)] | None,
        Help("The model sees about N x N pixels, in the images' own aspect ratio.", "N"),
    ] = None
    no_flip: Annotated[bool, Help("Never train on mirrored images.")] = False
    device: Annotated[str, Help("auto, cpu, cuda, cuda:1 or mps.", "DEVICE")] = "auto"
    seed: Annotated[Seed, Help("The same seed gives the same model. Default: 0.", "N")] = 0
    loss: Annotated[
        Callable[..., Any] | None,
        Help("A function from the class counts to a loss of α·o, in place of the method's loss.", python_only=True),
    ] = None
    validation_share: Annotated[
        Annotated[float, Interval(ge=0, le=0.5)] | None,
        Help("The fraction of each class that a network holds out, and is never trained on.", python_only=True),
    ] = None
    recipe: Annotated[dict[str, Any], Help("Overrides of the model's `Recipe` fields.", python_only=True)] = field(
        default_factory=dict
    )

    def __post_init__(self) -> None:
        check_choice("effort", self.effort, ("normal", "high"))
        if not (isinstance(self.alpha, str) and self.alpha == "auto"):
            object.__setattr__(self, "alpha", _parse_alpha(self.alpha))
        if self.method is not None:
            get_method(self.method)
        if callable(self.model) and self.mode not in ("auto", "scratch"):
            raise InputError(f"A model given as a function needs mode='scratch', got mode={self.mode!r}.")
        validate_as(Recipe, self.recipe, "recipe.")


def _parse_alpha(alpha: Any) -> float:
    """Return `alpha` as a positive float. The command line passes it as text."""
    if not isinstance(alpha, str):
        return check_alpha(alpha)
    with suppress(ValueError):
        alpha = float(alpha)
    if isinstance(alpha, str):
        raise InputError(f"alpha must be auto or a positive number, got {alpha!r}.")
    return check_alpha(alpha)


def describe_option_value(value: Any) -> Any:
    """Return an option's value as it is recorded in a run directory: a function is replaced by its name."""
    return getattr(value, "__qualname__", type(value).__qualname__) if callable(value) else value
