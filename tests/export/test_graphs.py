"""ONNX graphs equal the PyTorch models, and models that cannot be exported are refused before training."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from training_helpers import (
    TrainingRun,
    create_data,
    create_digit_examples,
    create_examples,
    create_photo_crops,
    save_timm_model,
)

import tailwise
from tailwise.config.train import TrainConfig
from tailwise.export.graphs import build_graphs, check_exportable


@pytest.mark.parametrize(
    ("model", "recipe", "image_size"),
    [
        ("lenet", {}, None),
        ("lenet", {"flip": "never", "head": "cosine"}, 30),
        ("resnet8", {"mirrors": 2}, None),
        ("fast-cnn-tiny", {"mirrors": 2}, None),
        ("fast-cnn-tiny", {"flip": "always", "head": "linear"}, 90),
        ("fast-cnn-wide", {}, None),
        ("fast-cnn-texture", {"mirrors": 2}, None),
    ],
)
def test_a_built_in_cnns_graph_equals_the_network(model, recipe, image_size):
    examples = create_examples(create_photo_crops(12, 23, 0)[:, :19], np.arange(12) % 3 % 2)
    options = {"epochs": 2, "method": "logit-adjust-after", "image_size": image_size, "recipe": recipe}
    run = TrainingRun(examples, model=model, **options)
    onnx.checker.check_model(build_graphs(run.result, run.config)[0], full_check=True)
    np.testing.assert_allclose(run.run_float32_graph(examples)[0], run.compute_logits(examples), atol=1e-4, rtol=1e-4)


def test_a_users_model_is_rebuilt_from_its_function_and_exported():
    def create_model(class_count):
        return nn.Sequential(nn.Flatten(), nn.LazyLinear(8), nn.Tanh(), nn.Linear(8, class_count))

    examples = create_digit_examples(10, 10)
    run = TrainingRun(examples, model=create_model, epochs=2)
    np.testing.assert_allclose(run.run_float32_graph(examples)[0], run.compute_logits(examples), atol=1e-4)
    with pytest.raises(ValueError, match="pass that function"):
        build_graphs(run.result, TrainConfig())


class BranchingModel(nn.Linear):
    def __init__(self, class_count):
        super().__init__(3, class_count)

    def forward(self, images):
        assert not self.training, "training started"
        return super().forward(images.mean((2, 3)) if images.sum() > 0 else images.amax((2, 3)))


class OversizedModel(BranchingModel):
    def __init__(self, class_count):
        super().__init__(class_count)
        self.table = nn.Parameter(torch.empty(2**29))  # Never written, so it takes no physical memory.


class TupleModel(BranchingModel):
    def forward(self, images):
        return (super().forward(images),)


@pytest.mark.parametrize(
    ("model", "message"),
    [(BranchingModel, "cannot be exported to ONNX"), (OversizedModel, "2.0 GiB of weights"), (TupleModel, "a tuple")],
)
def test_a_model_that_cannot_be_exported_is_refused_before_training(model, message, tmp_path):
    examples = create_digit_examples(5, 5)
    with pytest.raises(ValueError, match=message):
        tailwise.train((examples.inputs, examples.labels), tmp_path / "run", model=model)
    assert not (tmp_path / "run").exists()


def test_a_frozen_backbone_and_its_head_count_towards_the_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("tailwise.export.graphs._MAX_WEIGHT_BYTES", 10_000)
    config = TrainConfig(model=save_timm_model(tmp_path, "test_resnet"))
    with pytest.raises(ValueError, match="at most 2 GiB"):
        check_exportable(create_data(create_digit_examples(5, 5)), config)
