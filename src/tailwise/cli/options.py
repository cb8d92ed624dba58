"""Command-line options, generated from the fields of the option dataclasses."""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from tailwise.config.options import Option, list_options
from tailwise.utils.errors import InputError

type Command = Callable[..., None]

_DATA_HELP = (
    "A directory of class directories, a label table, an annotation file, Parquet, or hf://datasets/OWNER/NAME."
)
DataArgument = Annotated[str, typer.Argument(metavar="DATA", help=_DATA_HELP)]
RunArgument = Annotated[Path, typer.Argument(metavar="RUN", help="A run directory from `tailwise train`.")]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else.")]


def add_options(config_type: type, excluded: Collection[str] = ()) -> Callable[[Command], Command]:
    """Decorate a command to take a flag for each field of `config_type`, in place of its `**options`.

    The command receives only the options that were given. Values stay text, and the dataclass validates them.
    """
    options = {
        option.name: option
        for option in list_options(config_type)
        if not option.help.python_only and option.name not in excluded
    }

    def decorate_command(command: Command) -> Command:
        @wraps(command)
        def run_command(**arguments: Any) -> None:
            values = {name: arguments.pop(name) for name in options}
            command(
                **arguments, **{name: _parse_value(options[name], value) for name, value in values.items() if value}
            )

        parameters = [item for item in inspect.signature(command).parameters.values() if item.kind != item.VAR_KEYWORD]
        parameters += map(_create_parameter, options.values())
        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run_command

    return decorate_command


def _create_parameter(option: Option) -> inspect.Parameter:
    """Return a flag for a boolean field, a repeatable option for a collection, and else an option with one value."""
    is_flag, is_repeated = isinstance(option.default, bool), isinstance(option.default, Mapping | tuple)
    value_type: Any = bool if is_flag else list[str] | None if is_repeated else str | None
    text = option.help.text + " May be repeated." * is_repeated
    flag = typer.Option(f"--{option.name.replace('_', '-')}", metavar=option.help.metavar or None, help=text)
    default = False if is_flag else None
    return inspect.Parameter(
        option.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[value_type, flag]
    )


def _parse_value(option: Option, value: Any) -> Any:
    """Convert the repeated KEY=VALUE texts of a mapping field to a dict, and return other values as they are."""
    if not isinstance(option.default, Mapping):
        return value
    if malformed := [pair for pair in value if not all(pair.rpartition("="))]:
        raise InputError(f"--{option.name.replace('_', '-')} takes {option.help.metavar}, got {malformed[0]!r}.")
    return dict(pair.rsplit("=", 1) for pair in value)
