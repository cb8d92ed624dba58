"""Decoding a run's images at the size that it needs, and training again at a larger size where that is better."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tailwise.api.held_out import get_sample_indices
from tailwise.api.record import TrainingRecord
from tailwise.config.train import TrainConfig
from tailwise.data.audit import AuditedDataset, audit_dataset
from tailwise.data.dataset import load_records
from tailwise.data.decoding import Size
from tailwise.data.samples import ImageSet
from tailwise.training.dataset import list_training_classes, select_training_data
from tailwise.training.entry_point import train_model
from tailwise.training.examples import Examples
from tailwise.training.inputs import RuntimeOptions, TrainingData
from tailwise.training.registry import select_stored_size
from tailwise.training.resolution import select_image_size
from tailwise.training.result import TrainingResult
from tailwise.training.selection import compare_on_shared_examples


class DecodedImages(NamedTuple):
    """The images of a run, their pixels at one size, and the record from which that size can be repeated."""

    image_set: ImageSet
    dataset: AuditedDataset
    record: TrainingRecord


def decode_image_set(image_set: ImageSet, record: TrainingRecord, config: TrainConfig) -> DecodedImages:
    """Decode the images at the size that `config` needs, and audit them."""
    dataset = audit_dataset(image_set, lambda size: select_stored_size(config, record.typical_size or size))
    dataset.typical_size = record.typical_size or dataset.typical_size
    return DecodedImages(image_set, dataset, record)


def train_at_best_size(
    images: DecodedImages, data: TrainingData, config: TrainConfig, runtime: RuntimeOptions
) -> tuple[TrainingResult, DecodedImages]:
    """Train on `data`. Return that result and `images`, or those of a linear probe that is better at a larger size."""
    result = train_model(data, config, runtime)
    image_size, notes = select_image_size(data, config, runtime, result, partial(_load_pixels, images.dataset))
    outcome = "The default size is kept."
    if image_size:
        config = replace(config, mode="frozen", image_size=image_size)
        large_images = decode_image_set(images.image_set, replace(images.record, image_size=image_size), config)
        large_data = select_training_data(large_images.dataset, list_training_classes(images.dataset), config.seed)
        comparison = compare_on_shared_examples(large := train_model(large_data, config, runtime), result)
        if comparison.score > comparison.baseline_score:
            result, images, outcome = large, large_images, f"So --image-size {image_size} is used."
    return replace(result, notes=[f"{note} {outcome}" for note in notes] + result.notes), images


def _load_pixels(dataset: AuditedDataset, examples: Examples, size: Size) -> np.ndarray:
    indices = get_sample_indices(dataset, examples).tolist()
    samples, headers = ([values[index] for index in indices] for values in (dataset.samples, dataset.headers))
    return load_records(samples, headers, replace(dataset.preprocessing, size=size))[0]["pixels"]
