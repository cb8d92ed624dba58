"""The hyperparameters of the training loop."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Ge, Interval

from tailwise.config.options import Fraction, PositiveFloat, PositiveInt
from tailwise.utils.validation import STRICT_FIELDS


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The hyperparameters of gradient descent and augmentation. Each trainer has its own defaults for each model."""

    __pydantic_config__ = STRICT_FIELDS

    epochs: PositiveInt = 30
    batch_size: PositiveInt = 128
    optimizer: Literal["sgd", "muon", "adamw", "lbfgs"] = "sgd"
    """"muon" updates the convolutions with Muon and the rest with SGD. "lbfgs" is for a frozen linear head."""
    learning_rate: PositiveFloat = 0.1
    head_rate: PositiveFloat = 1.0
    """The last layer's learning rate, as a multiple of `learning_rate`."""
    layer_decay: Annotated[float, Interval(gt=0, le=1)] = 1.0
    """The factor on the learning rate for each twelfth of the body's layers, going back from the last."""
    weight_decay: Fraction = 5e-4
    schedule: Literal["triangle", "step"] = "triangle"
    """"step" is the CIFAR-LT recipe's: 2.5% warm-up, then the rate × 0.01 at 80% and again at 90%."""
    muon_momentum: Annotated[float, Interval(ge=0, lt=1)] = 0.6
    """Muon's learning rate falls with the square root of 1 minus this."""
    nesterov: bool = True
    clip: Annotated[float, Ge(0)] = 5.0
    """The maximum gradient norm, or 0 for no clipping. It keeps a large α on a linear head from diverging."""
    head: Literal["linear", "cosine"] = "linear"
    adapter_rank: Annotated[int, Interval(ge=0, le=256)] = 0
    """If positive, the pretrained weights are frozen, and each dense layer gets a trainable term of this rank."""
    alpha_start: PositiveFloat | None = None
    """If set, α moves geometrically from this value to its final value during training."""
    shift: Annotated[float, Interval(ge=0, le=0.5)] = 0.0
    """The maximum random translation, as a fraction of the shorter side."""
    padding: Literal["edge", "black"] = "edge"
    """How the border that a translation uncovers is filled."""
    jitter: Fraction = 0.0
    """The standard deviation of random changes to brightness and contrast."""
    saturation: Fraction = 0.0
    """The standard deviation of the random factor on colour saturation."""
    warp: Fraction = 0.0
    """Half of the images are scaled by up to this fraction, and rotated by up to this many radians."""
    flip: Literal["never", "always", "learned"] = "learned"
    """With "learned", the head is conditioned on whether an image is flipped, so a flip may change the class."""
    mirrors: Literal[1, 2] = 1
    """1 flips horizontally. 2 also flips vertically, which suits aerial and microscope images."""
    flip_loss: Fraction = 0.0
    """With "learned" flips, the weight of a second loss: predicting whether the last direction was flipped."""
    mixup: Fraction = 0.0
    """The Beta parameter of mixup, for a method that does not set one. 0 is off."""
    cutmix: Fraction = 0.0
    """The fraction of batches that use CutMix in place of that mixup."""
    settle: bool = False
    """Re-estimate the batch norm statistics after training, with flips alone. Mixed images have less contrast."""
    precision: Literal["auto", "float32"] = "auto"
    """"auto" trains in mixed precision on a device that supports it natively."""
    keep: Literal["best", "last"] = "best"
    """"best" restores an earlier epoch if its validation score exceeds the last by two standard errors."""
