"""The `adapt` mode: low-rank adapters and a cosine head are trained on a pretrained model."""

import math
from dataclasses import replace

from tailwise.config.recipe import Recipe
from tailwise.models.devices import DistributedContext
from tailwise.models.weights import PretrainedModel, find_pretrained
from tailwise.training.finetune import BASE_RECIPE, LAYER_DECAY, FinetuneTrainer
from tailwise.training.inputs import TrainingPlan

_BATCH_NORM_RECIPE = replace(BASE_RECIPE, adapter_rank=8, learning_rate=2e-3)
_LAYER_NORM_RECIPE = replace(_BATCH_NORM_RECIPE, learning_rate=1.5e-3, head_rate=1.3, layer_decay=LAYER_DECAY)
_ASSUMED_FLOPS = {"cpu": 1e11, "mps": 1e12, "cuda": 1e13}
"""Per second, of a modest device. A measured speed would make the model depend on the machine's load."""
_FLOPS_PER_WEIGHT_AND_TOKEN = 5
"""Two in the forward pass, two for the input gradients, and about one for attention and the adapters."""
_MIN_EPOCHS = 4


class AdaptTrainer(FinetuneTrainer):
    """Fine-tuning in which the pretrained weights change only by a low-rank term."""

    mode = "adapt"

    @classmethod
    def select_recipe(cls, pretrained: PretrainedModel) -> Recipe:
        """Return the default recipe."""
        return _BATCH_NORM_RECIPE if pretrained.has_batch_norm else _LAYER_NORM_RECIPE


def fit_plan_to_budget(
    plan: TrainingPlan, image_count: int, context: DistributedContext, budget_minutes: float
) -> TrainingPlan | None:
    """Return a transformer's `plan` with one α and the epochs that fit the budget, or None if too few do."""
    shapes = find_pretrained(str(plan.model)).weight_shapes
    weight_count = sum(math.prod(shape) for name, shape in shapes.items() if name.startswith("blocks."))
    token_count = math.prod(plan.input_size) / math.prod(shapes["patch_embed.proj.weight"][2:])
    epoch_flops = _FLOPS_PER_WEIGHT_AND_TOKEN * weight_count * token_count * image_count
    flops_per_second = _ASSUMED_FLOPS.get(context.device.type, _ASSUMED_FLOPS["cpu"]) * context.world_size
    max_epochs = int(60 * budget_minutes * flops_per_second / epoch_flops)
    if max_epochs < _MIN_EPOCHS:
        return None
    recipe = replace(plan.recipe, epochs=min(plan.recipe.epochs, max_epochs))
    return replace(plan, recipe=recipe, alphas=(plan.alphas[len(plan.alphas) // 2],))
