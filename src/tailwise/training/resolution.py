"""Choosing the frozen mode's image size by validation, for details that the default size loses."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from tailwise.config.train import TrainConfig
from tailwise.data.decoding import Size
from tailwise.evaluation.separation import Separation, measure_separations
from tailwise.models.backbones.registry import supports_tiles
from tailwise.models.weights import find_pretrained
from tailwise.training.examples import Examples, sample_capped_classes
from tailwise.training.inputs import RuntimeOptions, TrainingData
from tailwise.training.linear_probe.trainer import LinearProbeTrainer, get_backbone_name
from tailwise.training.registry import select_mode, select_stored_size
from tailwise.training.result import TrainingResult
from tailwise.training.selection import calibrate_validation_logits, compare_on_shared_examples
from tailwise.utils.terminal import log_message

_DEFAULT_IMAGE_SIZE = 224
_CANDIDATE_IMAGE_SIZES = (448, 896, 1792)
_MIN_SIZE_RATIO = 1.5
_MAX_DECODED_BYTES = 10**10
"""Half of the cache's default size."""
_MAX_TRIAL_IMAGE_COUNT = 160
_MAX_TRIAL_PAIR_COUNT = 2
_BLIND_AUROC, _WEAK_AUROC, _RESOLVED_AUROC = 0.75, 0.9, 0.98
"""Of two classes. Below the first, the model hardly sees what separates them, so a failed trial says nothing about
larger sizes. Below the second, a trial is worth its time. From the third on, there is nothing to gain."""

type PixelLoader = Callable[[Examples, Size], np.ndarray]
"""Decodes the images of some examples again, at a (height, width)."""


def can_select_image_size(config: TrainConfig) -> bool:
    """Return whether `config` leaves the size open, and may train a linear probe on a backbone that takes tiles."""
    if config.image_size or select_mode(config) != "frozen":
        return False
    return supports_tiles(find_pretrained(get_backbone_name(config)))


def select_image_size(
    data: TrainingData, config: TrainConfig, runtime: RuntimeOptions, result: TrainingResult, load_pixels: PixelLoader
) -> tuple[int | None, list[str]]:
    """Try larger sizes on a sample of the classes that `result` confuses.

    Return the size that is clearly the best, or None for the default, and notes for the user.
    """
    typical_size = data.typical_size or data.train.image_size
    sizes = list(_iter_candidate_sizes(typical_size, len(data.train)))
    if not (sizes and can_select_image_size(config) and (sample := _sample_confused_classes(data, config, result))):
        return None, []

    def train_trial(image_size: int | None) -> TrainingResult:
        trial_config = TrainConfig(model=config.model, effort=config.effort, image_size=image_size, seed=config.seed)
        pixels = load_pixels(sample, select_stored_size(trial_config, typical_size))
        trial_data = replace(data, train=sample.replace_inputs(pixels), validation=None)
        trainer = LinearProbeTrainer(trial_data, runtime)
        return trainer.train(trainer.create_plan(trial_config, trial_data))

    best_size, best, scores = None, train_trial(None), dict[int, float]()
    for size in sizes:
        log_message(f"Some classes are hard to separate. Trying --image-size {size} on {len(sample)} images.")
        comparison = compare_on_shared_examples(trial := train_trial(size), best)
        scores.setdefault(_DEFAULT_IMAGE_SIZE, comparison.baseline_score)
        scores[size] = comparison.score
        if comparison.is_clearly_better:
            best_size, best = size, trial
        auroc = min((pair.auroc for pair in _measure_separations(trial)), default=1)
        if auroc >= _RESOLVED_AUROC or (comparison.score <= comparison.baseline_score and auroc >= _BLIND_AUROC):
            break
    listed = ", ".join(f"{score:.1%} at {size}" for size, score in scores.items())
    return best_size, [f"{len(sample)} images of the hardest classes validated at {listed} pixels."]


def _sample_confused_classes(data: TrainingData, config: TrainConfig, result: TrainingResult) -> Examples | None:
    # A patch head is kept only where the evidence is local.
    max_auroc = _RESOLVED_AUROC if config.effort == "high" or result.has_patch_head else _WEAK_AUROC
    pairs = [pair.classes for pair in _measure_separations(result) if pair.auroc < max_auroc]
    if not pairs:
        return None
    examples = data.train.select_classes(np.unique(pairs[:_MAX_TRIAL_PAIR_COUNT]))
    return examples[sample_capped_classes(examples.strata, _MAX_TRIAL_IMAGE_COUNT, data.seed)]


def _iter_candidate_sizes(typical_size: Size, image_count: int) -> Iterator[int]:
    """Yield increasing sizes, up to that of the images."""
    max_size = math.isqrt(min(math.prod(typical_size), _MAX_DECODED_BYTES // (3 * image_count)))
    previous = _DEFAULT_IMAGE_SIZE
    for size in (min(size, max_size) for size in _CANDIDATE_IMAGE_SIZES):
        if size >= _MIN_SIZE_RATIO * previous:
            yield (previous := size)


def _measure_separations(result: TrainingResult) -> list[Separation]:
    examples = result.validation_examples
    problems = examples.task.split_problems(calibrate_validation_logits(result), examples.labels)
    return measure_separations(problems, examples.class_count)
