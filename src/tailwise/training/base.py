"""The `Trainer` protocol."""

from pathlib import Path
from typing import Protocol

import numpy as np

from tailwise.config.train import TrainConfig
from tailwise.data.decoding import Size
from tailwise.models.description import ModelDescription
from tailwise.training.examples import Examples
from tailwise.training.inputs import RuntimeOptions, TrainingData, TrainingPlan
from tailwise.training.result import TrainingResult


class Trainer(Protocol):
    """One way to train a classifier on one data set. An instance may cache what several plans share."""

    def __init__(self, data: TrainingData, runtime: RuntimeOptions) -> None: ...

    @classmethod
    def select_input_size(cls, config: TrainConfig, typical_size: Size) -> Size:
        """Return the model's input (height, width) for images of `typical_size`."""

    @classmethod
    def create_plan(cls, config: TrainConfig, data: TrainingData) -> TrainingPlan:
        """Resolve the defaults of `config`. Raise an `InputError` if its options conflict."""

    @classmethod
    def create_untrained_model(
        cls, data: TrainingData, plan: TrainingPlan
    ) -> tuple[ModelDescription, dict[str, np.ndarray]]:
        """Return the description and weights of a model like the one that `train` returns, to check its export."""

    def train(self, plan: TrainingPlan, checkpoint_directory: Path | None = None) -> TrainingResult:
        """Train and validate a model. `checkpoint_directory` overrides that of the runtime options."""

    def compute_logits(self, result: TrainingResult, examples: Examples, plan: TrainingPlan) -> np.ndarray:
        """Return the logits (examples, classes) of the model that `train(plan)` returned as `result`."""
