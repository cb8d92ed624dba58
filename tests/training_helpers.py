"""Builders of in-memory training inputs and of small pretrained models."""

import json

import numpy as np
import pytest
import torch
from helpers import load_digit_images
from safetensors.torch import save_file

from tailwise.config.train import TrainConfig
from tailwise.export.graphs import build_graphs
from tailwise.models.devices import DistributedContext
from tailwise.models.runtime import OnnxSession
from tailwise.tasks.registry import MULTICLASS
from tailwise.training.examples import Examples
from tailwise.training.inputs import RuntimeOptions, TrainingData
from tailwise.training.registry import create_plan, create_trainer

DINOV2_SMALL = "vit_small_patch14_dinov2.lvd142m"
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=requires_cuda)]


def create_examples(images, labels):
    """Return `Examples` of grey (N, height, width) or colour images, each in its own group."""
    pixels = np.ascontiguousarray(images if images.ndim == 4 else images[..., None].repeat(3, -1))
    labels, indices = np.asarray(labels, np.int64), np.arange(len(images))
    return Examples(pixels, indices, labels, indices, int(labels.max()) + 1)


def create_digit_examples(*class_counts, skip=0):
    images = np.concatenate([load_digit_images(digit, count, skip) for digit, count in enumerate(class_counts)])
    return create_examples(images, np.repeat(range(len(class_counts)), class_counts))


def create_data(train, validation=None):
    return TrainingData(train=train, validation=validation, task=MULTICLASS, typical_size=train.image_size)


def create_runtime(device="cpu", **options):
    return RuntimeOptions(context=DistributedContext(device), **options)


class TrainingRun:
    """Trains on construction, and keeps the config, the plan, the trainer and the result."""

    def __init__(self, train, validation=None, runtime=None, **options):
        self.data, self.config = create_data(train, validation), TrainConfig(**options)
        self.plan = create_plan(self.config, self.data)
        self.trainer = create_trainer(self.plan.mode, self.data, runtime or create_runtime())
        self.result = self.trainer.train(self.plan)

    def compute_logits(self, examples):
        return self.trainer.compute_logits(self.result, examples, self.plan)

    def compute_score(self, examples):
        return MULTICLASS.compute_validation_score(examples.labels, self.compute_logits(examples))

    def run_float32_graph(self, examples):
        return run_graph(build_graphs(self.result, self.config)[0], examples.inputs[examples.row_indices])[:2]


def run_graph(model, pixels):
    return OnnxSession(model.SerializeToString(), pixels.shape[1:3]).run_batch(pixels)


def save_timm_model(directory, architecture, **model_args):
    """Save a timm model with seeded random weights as the Hub lays it out, and return the directory as a string."""
    import timm

    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = timm.create_model(architecture, **model_args)
    directory.mkdir(parents=True, exist_ok=True)
    save_file(model.state_dict(), directory / "model.safetensors")
    config = {"architecture": architecture, "pretrained_cfg": model.pretrained_cfg, "model_args": model_args}
    (directory / "config.json").write_text(json.dumps(config))
    return str(directory)


def create_photo_crops(count, side, seed):
    from sklearn.datasets import load_sample_images

    random, photos = np.random.default_rng(seed), load_sample_images().images
    corners = random.integers(0, (427 - side, 640 - side), (count, 2))
    return np.stack([photos[index % 2][y : y + side, x : x + side] for index, (y, x) in enumerate(corners)])


def set_cpu_capabilities(monkeypatch, **capabilities):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
