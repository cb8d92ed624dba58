"""Option declarations. A dataclass field is the one source of a Python keyword, a CLI flag and their documentation."""

import os
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Annotated, Any, get_type_hints

from annotated_types import Gt, Interval

from tailwise.utils.validation import validate_as

PositiveFloat = Annotated[float, Gt(0)]
PositiveInt = Annotated[int, Interval(ge=1, le=1_000_000)]
Fraction = Annotated[float, Interval(ge=0, le=1)]
Seed = Annotated[int, Interval(ge=0, lt=2**32)]


@dataclass(frozen=True)
class Help:
    """`Annotated` metadata that documents a field. A boolean field becomes a flag, and needs no `metavar`."""

    text: str
    metavar: str = ""
    python_only: bool = False


@dataclass(frozen=True)
class Option:
    """One field of an option dataclass."""

    name: str
    annotation: Any
    default: Any
    help: Help


def list_options(*config_types: type) -> list[Option]:
    """Return the fields of these dataclasses, in order of declaration."""
    options = []
    for config_type in config_types:
        hints = get_type_hints(config_type, include_extras=True)
        for field in fields(config_type):
            default = field.default if field.default_factory is MISSING else field.default_factory()
            hint = hints[field.name]
            options.append(Option(field.name, hint.__origin__, default, hint.__metadata__[-1]))
    return options


def select_options(config_type: type, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `options` that are fields of `config_type` and not None, with paths as strings."""
    selected = {field.name: options.get(field.name) for field in fields(config_type)}
    return {name: _convert_paths(value) for name, value in selected.items() if value is not None}


def _convert_paths(value: Any) -> Any:
    if isinstance(value, list | tuple) and value and all(isinstance(item, os.PathLike | str) for item in value):
        return type(value)(map(os.fspath, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def build_config[T](config_type: type[T], options: Mapping[str, Any]) -> T:
    """Validate the entries of `options` that belong to `config_type`, and return the dataclass."""
    return validate_as(config_type, select_options(config_type, options))
