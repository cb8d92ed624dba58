"""The `scratch` mode: a network that is trained from random weights."""

from dataclasses import replace

import numpy as np
import torch

from tailwise.config.recipe import Recipe
from tailwise.config.train import TrainConfig
from tailwise.data.decoding import Size
from tailwise.models.cnn import compute_whitening_filters
from tailwise.models.description import NetworkDescription
from tailwise.models.names import FAST_CNN_SHAPES, SMALL_MODELS
from tailwise.models.network import Network, Normalize, create_network
from tailwise.models.sizes import fit_size_to_area
from tailwise.models.timm_models import select_supported_size
from tailwise.training.examples import Examples
from tailwise.training.inputs import TrainingData, TrainingPlan
from tailwise.training.network_trainer import NetworkTrainer, describe_network, resolve_network_plan

_FAST_RECIPE = Recipe(epochs=12, optimizer="muon", weight_decay=2e-3, head="cosine", shift=0.07, jitter=0.1, clip=0)
_TEXTURE_RECIPE = replace(_FAST_RECIPE, mirrors=2, shift=0.05, jitter=0.04, muon_momentum=0.85)
_MANY_CLASS_RECIPE = replace(
    _FAST_RECIPE, epochs=54, shift=0.1, saturation=0.25, warp=0.2, mixup=0.3, cutmix=0.5, settle=True
)
_LONG_MANY_CLASS_RECIPE = replace(_MANY_CLASS_RECIPE, mirrors=2, flip_loss=1.0)
"""Without a second task, three times the epochs gain nothing. In a short run it gains no accuracy."""
_SGD_RECIPE = Recipe(epochs=60, learning_rate=0.05, shift=0.1)
_MANY_CLASS_THRESHOLD = 20
_MAX_SMALL_MODEL_AREA = 96 * 96
_STATISTICS_SAMPLE_BYTES = 4_000_000


class ScratchTrainer(NetworkTrainer):
    """Trains a built-in CNN, a timm architecture or a user's model. See `Trainer` for each method's contract."""

    @classmethod
    def select_input_size(cls, config: TrainConfig, typical_size: Size) -> Size:
        """Keep the images' size, up to 96² pixels, or 224² for a timm model."""
        timm_name = config.model if isinstance(config.model, str) and config.model not in SMALL_MODELS else None
        max_area = 224**2 if timm_name else _MAX_SMALL_MODEL_AREA
        area = config.image_size**2 if config.image_size else min(typical_size[0] * typical_size[1], max_area)
        if timm_name:
            return select_supported_size(timm_name, fit_size_to_area(typical_size, area, multiple=32, min_side=32))
        return fit_size_to_area(typical_size, area, multiple=1, min_side=16)

    @classmethod
    def create_plan(cls, config: TrainConfig, data: TrainingData) -> TrainingPlan:
        """Choose the CNN and its recipe by the class count and the effort."""
        # "auto" chooses a CNN only for textures, and must not take longer than the linear probe would.
        is_texture = config.mode == "auto" and config.model is None
        has_many_classes = data.train.class_count > _MANY_CLASS_THRESHOLD and not is_texture
        name = "fast-cnn" + "-texture" * is_texture + "-medium" * (config.effort == "high")
        model = config.model or ("fast-cnn-wide" if has_many_classes else name)
        if model in FAST_CNN_SHAPES:
            many_class_recipe = _LONG_MANY_CLASS_RECIPE if config.effort == "high" else _MANY_CLASS_RECIPE
            recipe = _TEXTURE_RECIPE if is_texture else many_class_recipe if has_many_classes else _FAST_RECIPE
        else:
            recipe = replace(_SGD_RECIPE, epochs=15) if model == "lenet" else _SGD_RECIPE
        input_size = cls.select_input_size(config, data.typical_size or data.train.image_size)
        plan = resolve_network_plan(config, data, "scratch", model, input_size, recipe, min_step_count=300)
        # Under batch norm, α = 2 on a linear head scored below α = 1. For LeNet the two scored the same.
        if plan.recipe.head == "linear" and not (plan.is_alpha_given or callable(model) or model == "lenet"):
            return replace(plan, alphas=tuple(alpha / 2 for alpha in plan.alphas))
        return plan

    @classmethod
    def build_network(cls, train: Examples, plan: TrainingPlan) -> tuple[Network, NetworkDescription]:
        """Initialize the network at random, with the normalization and whitening of a sample of `train`."""
        stride = len(train) * train.inputs[0].size // _STATISTICS_SAMPLE_BYTES + 1
        sample = train.gather_inputs(slice(None, None, stride))
        colors = sample.reshape(-1, 3).astype(np.float32) / 255
        prepare = Normalize(colors.mean(0, float).tolist(), (colors.std(0, float) + 1e-3).tolist(), plan.input_size)
        if callable(plan.model):
            description = describe_network(train, plan, None)
            return create_network(description, prepare, plan.model), description
        description = describe_network(train, plan, plan.model)
        is_fast_cnn = plan.model in FAST_CNN_SHAPES
        filters = compute_whitening_filters(prepare(torch.from_numpy(sample))) if is_fast_cnn else None
        return create_network(description, prepare, whitening_filters=filters), description
