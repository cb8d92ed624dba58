"""The names and shapes of the built-in models."""

from typing import Literal, NamedTuple


class FastCNNShape(NamedTuple):
    """The channel count of each stage of a `FastCNN`, and its global pooling."""

    widths: tuple[int, int, int]
    pooling: Literal["max", "average", "both"] = "max"
    """The average suits whole objects, the maximum small defects, and both together defects of any size."""


FAST_CNN_SHAPES = {
    "fast-cnn-tiny": FastCNNShape((24, 48, 64)),
    "fast-cnn": FastCNNShape((24, 64, 128)),
    "fast-cnn-medium": FastCNNShape((48, 128, 192)),
    "fast-cnn-wide": FastCNNShape((64, 192, 256), "average"),
    "fast-cnn-texture": FastCNNShape((24, 64, 128), "both"),
    "fast-cnn-texture-medium": FastCNNShape((48, 128, 192), "both"),
}
RESNET_DEPTHS = {f"resnet{depth}": depth for depth in (8, 20, 32, 44, 56, 110)}
SMALL_MODELS = ("lenet", *FAST_CNN_SHAPES, *RESNET_DEPTHS)
DEFAULT_BACKBONES = {"normal": "vit_small_patch14_dinov2.lvd142m", "high": "vit_base_patch14_dinov2.lvd142m"}
"""The pretrained model for each value of `effort`."""
PINNED_REVISIONS = {
    DEFAULT_BACKBONES["normal"]: "4610ca143709d58a633b6397a74412c2c3842454",
    DEFAULT_BACKBONES["high"]: "4685c99dabffe5affac90bd99dbffd25801ae58d",
}
"""The Hub commit of each default backbone, so that an upload there cannot change the results."""
