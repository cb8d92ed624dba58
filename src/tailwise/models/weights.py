"""Locating pretrained timm models, and reading their configuration. Only safetensors files are read."""

import json
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

from safetensors import SafetensorError, safe_open

from tailwise.models.names import PINNED_REVISIONS, SMALL_MODELS
from tailwise.utils.errors import InputError
from tailwise.utils.hub import download_repository

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"


@dataclass(frozen=True)
class PretrainedModel:
    """The directory of a timm model, with its configuration and the shapes of its weights."""

    directory: Path
    architecture: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    native_size: tuple[int, int]
    """The (height, width) at which the model was trained."""
    file_stamp: tuple[int, int]
    """The size and modification time of the weights file."""
    model_args: dict[str, Any] = field(hash=False)
    weight_shapes: dict[str, tuple[int, ...]] = field(hash=False, repr=False)

    @property
    def has_batch_norm(self) -> bool:
        """Whether the weights include a batch norm's statistics."""
        return any(name.endswith("running_var") for name in self.weight_shapes)


def find_pretrained(name: str) -> PretrainedModel:
    """Return the model in the directory `name`, or the timm model `name`, which is downloaded if necessary."""
    if name in SMALL_MODELS:
        raise InputError(f"model={name!r} has no pretrained weights. Use it with --mode scratch.")
    directory = Path(name).expanduser()
    if not directory.is_dir():
        name = name.removeprefix("timm/")
        repository = f"timm/{name}" if name in PINNED_REVISIONS else _get_repository_name(name)
        advice = (
            f"Download {CONFIG_FILE} and {WEIGHTS_FILE} from huggingface.co/{repository} on another machine and "
            "pass their directory as --model, or use --mode scratch, which needs no download."
        )
        directory = download_repository(
            repository, advice, filenames=(CONFIG_FILE, WEIGHTS_FILE), revision=PINNED_REVISIONS.get(name)
        )
    try:
        return _read_pretrained(directory)
    except SafetensorError as error:
        raise InputError(f"Cannot load the weights in {directory}: {error}") from error
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{directory} must contain a timm model's {CONFIG_FILE} and {WEIGHTS_FILE}; pickled weights are never "
            f"loaded. ({error!r})"
        ) from error


@cache
def measure_weight_scale(pretrained: PretrainedModel) -> float:
    """Return the median standard deviation of the weight matrices and convolutions."""
    names = [name for name, shape in pretrained.weight_shapes.items() if len(shape) > 1 and name.endswith("weight")]
    with safe_open(pretrained.directory / WEIGHTS_FILE, "torch") as file:
        return median(file.get_tensor(name).float().std().item() for name in names)


def check_timm_name(name: str) -> None:
    """Raise an `InputError` with the closest model names if timm has no architecture `name`."""
    import difflib

    import timm

    if not timm.is_model(name):
        matches = difflib.get_close_matches(name, [*SMALL_MODELS, *timm.list_models()], n=3)
        hint = f" Did you mean {' or '.join(matches)}?" if matches else ""
        raise InputError(f"model={name!r} is not a directory, a timm model, or one of {', '.join(SMALL_MODELS)}.{hint}")


def _read_pretrained(directory: Path) -> PretrainedModel:
    status = (directory / WEIGHTS_FILE).stat()
    config = json.loads((directory / CONFIG_FILE).read_bytes())
    preprocessing = config["pretrained_cfg"]
    _, height, width = preprocessing["input_size"]
    with safe_open(directory / WEIGHTS_FILE, "numpy") as file:
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118 (not a dict)
    return PretrainedModel(
        directory=directory,
        architecture=config["architecture"],
        mean=tuple(preprocessing["mean"]),
        std=tuple(preprocessing["std"]),
        native_size=(int(height), int(width)),
        file_stamp=(status.st_size, status.st_mtime_ns),
        model_args=config.get("model_args", {}),
        weight_shapes=shapes,
    )


def _get_repository_name(name: str) -> str:
    import timm

    check_timm_name(name)
    try:
        config = timm.models.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise InputError(str(error)) from error
    if config is None or not config.hf_hub_id:
        raise InputError(f"timm has no pretrained weights for model={name!r}. Use it with --mode scratch.")
    return str(config.hf_hub_id)
