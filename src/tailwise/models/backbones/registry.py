"""The backbones by name, and the choice of one for a pretrained model."""

from tailwise.data.decoding import Size
from tailwise.models.backbones.base import Backbone, Weights
from tailwise.models.backbones.dinov2 import Dinov2Backbone
from tailwise.models.backbones.tiled_dinov2 import TiledDinov2Backbone
from tailwise.models.backbones.timm_model import TimmBackbone
from tailwise.models.backbones.vision_transformer import VisionTransformerBackbone
from tailwise.models.description import BackboneDescription
from tailwise.models.weights import PretrainedModel
from tailwise.utils.limits import MAX_IMAGE_SIZE

BACKBONES: dict[str, type[Backbone]] = {
    "tiled_dinov2": TiledDinov2Backbone,
    "dinov2": Dinov2Backbone,
    "vision_transformer": VisionTransformerBackbone,
    "timm": TimmBackbone,
}
"""Most specific first."""


def select_backbone_family(pretrained: PretrainedModel, input_size: Size = (1, 1)) -> str:
    """Return the key of the first backbone that supports the architecture of `pretrained` at `input_size`."""
    area = input_size[0] * input_size[1]
    return next(
        family
        for family, backbone in BACKBONES.items()
        if area >= backbone.min_input_area and backbone.supports_model(pretrained)
    )


def supports_tiles(pretrained: PretrainedModel) -> bool:
    """Return whether a large input of `pretrained` is split into tiles."""
    return select_backbone_family(pretrained, (MAX_IMAGE_SIZE, MAX_IMAGE_SIZE)) == "tiled_dinov2"


def select_backbone_input_size(pretrained: PretrainedModel, typical_size: Size, image_size: int | None) -> Size:
    """Return the input (height, width) of `pretrained` for images of `typical_size`."""
    size = BACKBONES[select_backbone_family(pretrained)].select_input_size(pretrained, typical_size, image_size)
    # At that size another family may apply, with sizes of its own.
    return BACKBONES[select_backbone_family(pretrained, size)].select_input_size(pretrained, typical_size, image_size)


def load_backbone(
    pretrained: PretrainedModel, stored_size: Size, input_size: Size, allow_token_merging: bool = False
) -> Backbone:
    """Load `pretrained` as a backbone that resizes pixels from `stored_size` to `input_size`."""
    family = select_backbone_family(pretrained, input_size)
    description = BackboneDescription(
        family=family,
        architecture=pretrained.architecture,
        model_args=pretrained.model_args,
        mean=pretrained.mean,
        std=pretrained.std,
        stored_size=stored_size,
        input_size=input_size,
        token_merging=allow_token_merging and BACKBONES[family].supports_token_merging(pretrained),
    )
    return restore_backbone(description, BACKBONES[family].load_weights(pretrained, input_size))


def restore_backbone(description: BackboneDescription, weights: Weights) -> Backbone:
    """Rebuild a backbone from its `description` and `weights` attributes."""
    return BACKBONES[description.family](description, weights)
