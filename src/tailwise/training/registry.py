"""The trainers, by the value of `mode`."""

from tailwise.config.train import TrainConfig
from tailwise.data.decoding import Size
from tailwise.models.names import SMALL_MODELS
from tailwise.training.adapt import AdaptTrainer
from tailwise.training.base import Trainer
from tailwise.training.finetune import FinetuneTrainer
from tailwise.training.inputs import RuntimeOptions, TrainingData, TrainingPlan
from tailwise.training.linear_probe.trainer import LinearProbeTrainer
from tailwise.training.scratch import ScratchTrainer
from tailwise.utils.errors import check_choice

TRAINERS: dict[str, type[Trainer]] = {
    "frozen": LinearProbeTrainer,
    "adapt": AdaptTrainer,
    "finetune": FinetuneTrainer,
    "scratch": ScratchTrainer,
}


def select_mode(config: TrainConfig) -> str:
    """Return the key in `TRAINERS` for `config.mode`. "auto" is "frozen" if the model has pretrained weights."""
    check_choice("mode", config.mode, ("auto", *TRAINERS))
    if config.mode != "auto":
        return config.mode
    return "scratch" if callable(config.model) or config.model in SMALL_MODELS else "frozen"


def select_stored_size(config: TrainConfig, typical_size: Size) -> Size:
    """Return the (height, width) to decode images at: the input size, unless the model would enlarge them."""
    size = TRAINERS[select_mode(config)].select_input_size(config, typical_size)
    return typical_size if typical_size[0] * typical_size[1] <= size[0] * size[1] else size


def create_plan(config: TrainConfig, data: TrainingData) -> TrainingPlan:
    """Return the plan of the trainer that `config.mode` selects."""
    return TRAINERS[select_mode(config)].create_plan(config, data)


def create_trainer(mode: str, data: TrainingData, runtime: RuntimeOptions) -> Trainer:
    """Return a new instance of the trainer for `mode`."""
    return TRAINERS[mode](data, runtime)
