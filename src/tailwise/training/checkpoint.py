"""Saving and restoring the state of the training loop between two epochs, as safetensors."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from tailwise import __version__
from tailwise.training.optimizers import Optimizer
from tailwise.training.result import History
from tailwise.utils.files import write_bytes


@dataclass
class TrainingState:
    """Everything that the next epoch depends on. Random generators are reseeded in each epoch."""

    network: nn.Module
    optimizers: list[Optimizer]
    scaler: torch.amp.GradScaler
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    history: History = field(default_factory=list)


def save_checkpoint(path: Path, state: TrainingState) -> None:
    """Write `state` to `path` atomically."""
    tensors = {f"network/{name}": value for name, value in state.network.state_dict().items()}
    tensors |= {f"best/{name}": value for name, value in state.best_weights.items()}
    for optimizer_index, optimizer in enumerate(state.optimizers):
        for index, parameter in enumerate(_list_parameters(optimizer)):
            values = optimizer.state[parameter]
            tensors |= {f"optimizer{optimizer_index}/{index}/{name}": value for name, value in values.items()}
    contiguous = {name: value.clone(memory_format=torch.contiguous_format) for name, value in tensors.items()}
    progress = json.dumps({"history": state.history, "scaler": state.scaler.state_dict()})
    write_bytes(path, save(contiguous, {"progress": progress, "release": __version__}))


def load_checkpoint(path: Path, state: TrainingState) -> None:
    """Restore `state` in place. It is left unchanged if the file is missing, damaged or from another release."""
    sections: dict[str, dict[str, Tensor]] = {}
    try:
        with safe_open(path, "pt") as file:
            if file.metadata().get("release") != __version__:
                return
            progress = json.loads(file.metadata()["progress"])
            for key in file.keys():  # noqa: SIM118 (not a dict)
                section, _, name = key.partition("/")
                sections.setdefault(section, {})[name] = file.get_tensor(key).clone()
    except (OSError, SafetensorError, KeyError):
        return
    state.network.load_state_dict(sections["network"])
    state.best_weights, state.history = sections.get("best", {}), progress["history"]
    if progress["scaler"]:  # Empty if the run was saved on a device without float16.
        state.scaler.load_state_dict(progress["scaler"])
    for optimizer_index, optimizer in enumerate(state.optimizers):
        parameters = _list_parameters(optimizer)
        for key, value in sections.get(f"optimizer{optimizer_index}", {}).items():
            index, name = key.split("/")
            parameter = parameters[int(index)]
            # In the parameter's memory format, or sums would round differently than in an uninterrupted run.
            optimizer.state[parameter][name] = value if name == "step" else torch.empty_like(parameter).copy_(value)


def _list_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
