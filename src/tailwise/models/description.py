"""Plain descriptions of trained models. A description and the weights are enough to rebuild a model."""

from dataclasses import dataclass, field
from typing import Any, Literal

from tailwise.data.decoding import Size


@dataclass(frozen=True, kw_only=True)
class BackboneDescription:
    """A frozen backbone and its preprocessing."""

    family: str
    """The backbone's key in `BACKBONES`."""
    architecture: str
    model_args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments of `timm.create_model`."""
    mean: tuple[float, ...]
    std: tuple[float, ...]
    """Per channel, for pixel values from 0 to 1."""
    stored_size: Size
    """The (height, width) of the pixels that are passed in."""
    input_size: Size
    """The (height, width) to which they are resized."""
    token_merging: bool = False


@dataclass(frozen=True, kw_only=True)
class ProbeDescription:
    """A linear or cosine head on a frozen backbone."""

    kind: Literal["linear_probe"] = "linear_probe"
    backbone: BackboneDescription
    class_count: int


@dataclass(frozen=True, kw_only=True)
class NetworkDescription:
    """A `Network` that was trained end to end."""

    kind: Literal["network"] = "network"
    architecture: str | None
    """One of `SMALL_MODELS`, a timm architecture, or None for a model from the user's function."""
    model_args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments of `timm.create_model`."""
    stored_size: Size
    input_size: Size
    class_count: int
    head: Literal["linear", "cosine"]
    mirror_count: int
    """The number of flip directions that the head is conditioned on."""
    pools_patches: bool = False
    """Whether the features of a vision transformer are its class token and its mean patch token, concatenated."""
    seed: int


type ModelDescription = ProbeDescription | NetworkDescription
