"""Public functions whose keyword arguments are the fields of an option dataclass.

The decorators rewrite the runtime signature and docstring. Type checkers see the same keywords, because a `ParamSpec`
captures them from the dataclass's constructor.
"""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Any, Concatenate, Protocol

from tailwise.config.options import list_options
from tailwise.utils.errors import check_choice


class TrainFunction[**P, R](Protocol):
    """A function of `data`, `out` and the options `P`."""

    def __call__(self, data: Any, out: str | Path, *args: P.args, **kwargs: P.kwargs) -> R: ...


def expose_options[**P, R](
    config_type: Callable[P, Any], *, has_defaults: bool = True
) -> Callable[[Callable[..., R]], Callable[Concatenate[Any, P], R]]:
    """Decorate `function(argument, **options)` to list the fields of `config_type` as its keywords.

    Without `has_defaults`, every default is shown as None.
    """
    return partial(_replace_keywords, config_type, has_defaults)


def expose_train_options[**P, R](config_type: Callable[P, Any]) -> Callable[[Callable[..., R]], TrainFunction[P, R]]:
    """Decorate `function(data, out, **options)` as `expose_options` does."""
    return partial(_replace_keywords, config_type, True)


def _replace_keywords(config_type: Any, has_defaults: bool, function: Callable[..., Any]) -> Any:
    """Return a wrapper that rejects unknown keywords, and passes on only those that the caller gave."""
    options, signature = list_options(config_type), inspect.signature(function)
    parameters = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
    parameters += [
        inspect.Parameter(
            option.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=option.default if has_defaults else None,
            annotation=option.annotation if has_defaults else option.annotation | None,
        )
        for option in options
    ]
    annotations = {parameter.name: parameter.annotation for parameter in parameters}

    @wraps(function)
    def call_function(*arguments: Any, **keywords: Any) -> Any:
        for name in keywords:
            check_choice("option", name, annotations)
        return function(*arguments, **keywords)

    descriptions = "".join(f"\n    {option.name}: {option.help.text}" for option in options)
    call_function.__doc__ = f"{inspect.getdoc(function)}\n\nOptions:{descriptions}"
    call_function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    call_function.__annotations__ = annotations | {"return": signature.return_annotation}
    return call_function
