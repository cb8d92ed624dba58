"""The `finetune` mode: all weights of a pretrained timm model are trained."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from tailwise.config.recipe import Recipe
from tailwise.config.train import TrainConfig
from tailwise.data.decoding import Size
from tailwise.evaluation.novelty import l2_normalize
from tailwise.models.adapters import attach_adapters
from tailwise.models.backbones.vision_transformer import VisionTransformerBackbone
from tailwise.models.description import NetworkDescription
from tailwise.models.devices import fork_random_state
from tailwise.models.network import Network, Normalize, create_network
from tailwise.models.weights import PretrainedModel, find_pretrained, measure_weight_scale
from tailwise.training.examples import Examples, sample_capped_classes
from tailwise.training.inputs import TrainingData, TrainingPlan
from tailwise.training.linear_probe.trainer import LinearProbeTrainer, get_backbone_name
from tailwise.training.network_trainer import NetworkTrainer, ValidatedNetwork, describe_network, resolve_network_plan
from tailwise.training.out_of_fold import calibrate_logits
from tailwise.training.validation import compute_network_outputs

BASE_RECIPE = Recipe(
    epochs=8, optimizer="adamw", weight_decay=0.05, batch_size=32, head="cosine", shift=0.05, jitter=0.1
)
LAYER_DECAY = 0.75
"""For a model without batch norm. A ResNet validated far better without it."""
_BATCH_NORM_RELATIVE_RATE, _LAYER_NORM_RELATIVE_RATE = 0.012, 0.0065
"""Relative to the size of the weights, which differs by a factor of eight between two checkpoints of ResNet-18."""
_HEAD_LEARNING_RATE = 3e-3
_CLASS_MEAN_SAMPLE_SIZE = 32
"""The average number of images per class from which the head is initialized."""


class FinetuneTrainer(NetworkTrainer):
    """Fine-tunes a pretrained model under a new head. See `Trainer` for each method's contract."""

    mode = "finetune"

    @classmethod
    def select_recipe(cls, pretrained: PretrainedModel) -> Recipe:
        """Return the default recipe. An Adam step has the size of the learning rate, whatever that of the weights."""
        relative_rate, decay = (
            (_BATCH_NORM_RELATIVE_RATE, 1.0) if pretrained.has_batch_norm else (_LAYER_NORM_RELATIVE_RATE, LAYER_DECAY)
        )
        rate = float(f"{relative_rate * measure_weight_scale(pretrained):.2g}")
        return replace(BASE_RECIPE, learning_rate=rate, head_rate=_HEAD_LEARNING_RATE / rate, layer_decay=decay)

    @classmethod
    def select_input_size(cls, config: TrainConfig, typical_size: Size) -> Size:
        """Return the size that the model has as a frozen backbone."""
        return LinearProbeTrainer.select_input_size(config, typical_size)

    @classmethod
    def create_plan(cls, config: TrainConfig, data: TrainingData) -> TrainingPlan:
        """Take the defaults from `select_recipe`."""
        model = get_backbone_name(config)
        recipe = cls.select_recipe(find_pretrained(model))
        input_size = cls.select_input_size(config, data.typical_size or data.train.image_size)
        return resolve_network_plan(config, data, cls.mode, model, input_size, recipe, min_step_count=150)

    @classmethod
    def build_network(cls, train: Examples, plan: TrainingPlan) -> tuple[Network, NetworkDescription]:
        """Load the pretrained body, with the normalization that it was trained with."""
        pretrained = find_pretrained(str(plan.model))
        description = replace(
            describe_network(train, plan, pretrained.architecture),
            model_args=pretrained.model_args,
            pools_patches=VisionTransformerBackbone.supports_model(pretrained),
        )
        prepare = Normalize(pretrained.mean, pretrained.std, plan.input_size)
        return create_network(description, prepare, pretrained), description

    def initialize_network(self, train: Examples, plan: TrainingPlan) -> tuple[Network, NetworkDescription]:
        """Attach the recipe's adapters, and start a cosine head from the class means of the pretrained features."""
        network, description = self.build_network(train, plan)
        if plan.recipe.adapter_rank:
            with fork_random_state(plan.seed):
                attach_adapters(network.body, plan.recipe.adapter_rank, plan.input_size)
        if plan.recipe.head == "cosine":
            sample = train[sample_capped_classes(train.strata, _CLASS_MEAN_SAMPLE_SIZE * train.class_count, plan.seed)]
            features = compute_network_outputs(network, sample, plan, self.runtime.context, approximate=True)[1]
            network.head.load_state_dict({"weight": torch.from_numpy(_compute_class_directions(features, sample))})
        return network, description

    def compute_out_of_fold_logits(self, validated: ValidatedNetwork) -> np.ndarray:
        """Cross-validate a linear probe on the pretrained weights, which takes one forward pass over the images."""
        probe = self._probe.train(self._create_probe_plan(validated.plan))
        return calibrate_logits(probe.training_logits, self.data.train, probe.class_counts, probe.residual_prior)

    @cached_property
    def _probe(self) -> LinearProbeTrainer:
        return LinearProbeTrainer(replace(self.data, validation=None), self.runtime)

    def _create_probe_plan(self, plan: TrainingPlan) -> TrainingPlan:
        config = TrainConfig(model=plan.model, effort=plan.effort, seed=plan.seed)
        return replace(self._probe.create_plan(config, self._probe.data), input_size=plan.input_size)

    def _split_data(self, plan: TrainingPlan) -> tuple[Examples, Examples]:
        """Keep repeated shots of one object on one side. The probe's embeddings match them."""
        if self.data.validation is None and not self.runtime.epoch_callback:
            groups = self._probe.prepare_features(self._create_probe_plan(plan)).features.groups
            self.data = replace(self.data, train=replace(self.data.train, groups=groups))
        return super()._split_data(plan)


def _compute_class_directions(features: np.ndarray, examples: Examples) -> np.ndarray:
    """Return unit vectors (classes, width) from the mean feature to each class's mean, orthogonal to the former.

    A cosine head has no bias, so a component along the mean feature would favour a class for every image.
    """
    features = l2_normalize(features)
    is_positive = examples.task.expand_targets(examples.labels, examples.class_count) > 0
    class_means, center = l2_normalize(is_positive.T @ features), l2_normalize(features.mean(0, keepdims=True))
    # The noise defines a direction for a class whose mean is the centre, as when all images are equal.
    noise = np.random.default_rng(0).normal(0, 1e-6, class_means.shape)
    return l2_normalize(class_means - class_means @ center.T * center + noise)
