"""Parsing and validation of a study file: its tasks, methods and search spaces."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from tailwise.config.methods import get_method
from tailwise.config.options import PositiveFloat, PositiveInt, Seed
from tailwise.config.recipe import Recipe
from tailwise.utils.errors import InputError, check_choice, format_truncated_list
from tailwise.utils.files import check_settings_size
from tailwise.utils.limits import MAX_STUDY_RUNS
from tailwise.utils.validation import STRICT_FIELDS, validate_as

SHIPPED_DIRECTORY = Path(__file__).parent / "shipped"
PRESETS: dict[str, dict[str, Any]] = {
    "cifar-lt": {
        "mode": "scratch",
        "models": ["resnet32"],
        "recipe": {
            **{"epochs": 200, "batch_size": 128, "learning_rate": 0.1, "weight_decay": 2e-4, "schedule": "step"},
            **{"nesterov": False, "clip": 0, "precision": "float32"},
            **{"shift": 0.125, "padding": "black", "flip": "always"},
        },
    }
}


@dataclass(frozen=True, kw_only=True)
class MethodConfig:
    """A named method with overrides of its options, recipe and search space."""

    __pydantic_config__ = STRICT_FIELDS

    name: str
    method: str = "plain"
    options: dict[str, Any] = field(default_factory=dict)
    recipe: dict[str, Any] = field(default_factory=dict)
    alphas: list[PositiveFloat] | None = None
    head_rates: list[PositiveFloat] | None = None


@dataclass(frozen=True, kw_only=True)
class TaskConfig:
    """One data set and one model. docs/study-files.md describes each field."""

    __pydantic_config__ = STRICT_FIELDS

    name: str
    path: str
    source: str = ""
    reading: dict[str, Any] = field(default_factory=dict)
    cut: Literal["exponential", "step"] | None = None
    ratio: Annotated[float, Field(ge=1)] = 100
    largest: PositiveInt | None = None
    test_per_class: PositiveInt | None = None
    validation_per_class: PositiveInt | None = None
    validation_share: Annotated[float, Field(ge=0, le=0.5)] = 0.2
    mode: str = "auto"
    model: str | None = None
    epochs: PositiveInt | None = None
    image_size: PositiveInt | None = None
    device: str = "auto"
    recipe: dict[str, Any] = field(default_factory=dict)
    methods: Annotated[list[MethodConfig], Field(min_length=1)]
    alphas: list[PositiveFloat] = field(default_factory=lambda: [2.0, 4.0, 8.0])
    learning_rates: list[PositiveFloat] = field(default_factory=list)
    head_rates: list[PositiveFloat] = field(default_factory=list)
    same_rate_control: bool = False
    budget: Annotated[int, Field(ge=1, le=1000)] | None = None
    max_widening: Annotated[int, Field(ge=0, le=20)] = 5
    seeds: Annotated[list[Seed], Field(min_length=1)] = field(default_factory=lambda: [0, 1, 2])

    @property
    def trial_count(self) -> int:
        """The number of initial trials of every arm."""
        lists = (
            self.alphas,
            self.learning_rates,
            self.head_rates,
            *(values or () for item in self.methods for values in (item.alphas, item.head_rates)),
        )
        required_count = max(1, *(len(set(values) - {1.0} if values is self.alphas else values) for values in lists))
        if (self.budget or required_count) < required_count:
            raise InputError(
                f"budget must be at least {required_count}, the length of the longest list, got {self.budget}."
            )
        return self.budget or required_count


def read_study(
    study: str | Path | Mapping[str, Any], data_directory: Path | None, full: bool, losses: list[str], models: list[str]
) -> list[TaskConfig]:
    """Read a study's tasks, with resolved paths. `losses` and `models` are the names of the user's factories."""
    content, base_directory = (dict(study), Path()) if isinstance(study, Mapping) else _read_study_file(study)
    entries = content.pop("data", None)
    if not isinstance(entries, list) or not entries:
        raise InputError("A study needs at least one [[data]] table, with a path.")
    tasks: list[TaskConfig] = []
    for entry in validate_as(list[dict[str, Any]], entries, "data."):
        values = _merge_layers(content, entry, full)
        if validate_as(bool, values.pop("full_only", False), "full_only: ") and not full:
            continue
        path = str(values.get("path", ""))
        values["name"] = values.get("name", Path(path).stem)
        if path and not path.startswith("hf://"):
            values["path"] = str((data_directory or base_directory) / Path(path).expanduser())
        methods = validate_as(list[Any], values.get("methods", ["plain"]), "methods.")
        methods += [name for name in losses if name not in methods]
        values["methods"] = [_expand_method(item, losses) for item in methods]
        listed_models = values.pop("models", [values["model"]] if "model" in values else [])
        names = list(dict.fromkeys(validate_as(list[str], listed_models, "models.") + models))
        for model in names or (None,):
            name = f"{values['name']}, {model}" if len(names) > 1 else values["name"]
            tasks.append(validate_as(TaskConfig, values | {"model": model, "name": name}, "In the study, "))
    if not tasks:
        raise InputError("Every [[data]] table has full_only = true. Pass --full.")
    _check_tasks(tasks)
    return tasks


def _read_study_file(study: str | Path) -> tuple[dict[str, Any], Path]:
    path, shipped = Path(study).expanduser(), {file.stem: file for file in SHIPPED_DIRECTORY.glob("*.toml")}
    base_directory = path.parent
    if not path.is_file():
        if path.suffix:
            raise InputError(f"{path} does not exist.")
        check_choice("study", str(study), sorted(shipped))
        path = shipped[str(study)]
    check_settings_size(path)
    try:
        return tomllib.loads(path.read_text("utf-8-sig")), base_directory
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}") from error


def _merge_layers(shared: dict[str, Any], entry: dict[str, Any], full: bool) -> dict[str, Any]:
    """Merge, in ascending precedence: the preset, the top-level keys, the [[data]] table, and their `full` tables."""
    layers = [shared, entry, *(layer.get("full", {}) for layer in (shared, entry) if full)]
    layers = validate_as(list[dict[str, Any]], layers, "full.")
    if presets := [layer["preset"] for layer in layers if "preset" in layer]:
        check_choice("preset", presets[-1], PRESETS)
        layers.insert(0, PRESETS[presets[-1]])
    values: dict[str, Any] = {}
    for layer in layers:
        recipe = values.get("recipe", {}) | validate_as(dict[str, Any], layer.get("recipe", {}), "recipe.")
        if "model" in layer:
            values.pop("models", None)
        values |= layer | {"recipe": recipe}
    return {name: value for name, value in values.items() if name not in ("preset", "full")}


def _expand_method(item: Any, losses: list[str]) -> Any:
    """Expand a method name to the table of a `MethodConfig`."""
    return {"name": item, "method": "plain" if item in losses else item} if isinstance(item, str) else item


def _check_tasks(tasks: list[TaskConfig]) -> None:
    if sum(4 * len(task.methods) * (task.trial_count + len(task.seeds)) for task in tasks) > MAX_STUDY_RUNS:
        raise InputError(f"The study exceeds the limit of {MAX_STUDY_RUNS:,} runs.")
    for task in tasks:
        for kind, names in (
            ("data set", [other.name for other in tasks]),
            ("method", [method.name for method in task.methods]),
            ("seed", task.seeds),
        ):
            if len(set(names)) < len(names):
                raise InputError(f"Each {kind} must be listed only once, got {format_truncated_list(names, 20)}.")
        for method in task.methods:
            get_method(method.method, **method.options)
            validate_as(Recipe, task.recipe | method.recipe, "In the study, recipe.")
        if task.trial_count > 1 and not (task.validation_share or task.validation_per_class):
            raise InputError(
                "Tuning needs validation images, got validation_share = 0. Raise it, or list single values."
            )
    if missing := [task for task in tasks if not task.path.startswith("hf://") and not Path(task.path).exists()]:
        sources = {task.path: "" for task in missing} | {
            task.path: f": {task.source}" for task in missing if task.source
        }
        lines = [f"\n  {path}{source}" for path, source in sources.items()]
        raise InputError(f"The study's data is missing. Pass its parent directory as --data.{''.join(lines)}")
