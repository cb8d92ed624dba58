"""Validation of external values against typed dataclasses."""

import reprlib
from collections.abc import Hashable
from functools import cache
from typing import Any, cast

from tailwise.utils.errors import InputError

STRICT_FIELDS: Any = {"extra": "forbid", "allow_inf_nan": False}


def validate_as[T](target_type: type[T], values: Any, prefix: str = "") -> T:
    """Convert `values` to `target_type`, or raise `InputError` for the first invalid field, after `prefix`."""
    from pydantic import ValidationError  # Imported late to keep `--help` fast.

    try:
        return _get_adapter(cast(Hashable, target_type)).validate_python(values)
    except ValidationError as error:
        detail = error.errors()[0]
        cause = detail.get("ctx", {}).get("error")
        if isinstance(cause, InputError):
            raise InputError(f"{prefix}{cause}") from error
        # Pydantic appends the name of the union member that it tried.
        path = [str(key) for key in detail["loc"] if not str(key).startswith(("literal[", "constrained-"))]
        message = {"unexpected_keyword_argument": "there is no such option", "missing": "a value is required"}.get(
            detail["type"], f"{detail['msg'].lower()}, got {reprlib.repr(detail['input'])}"
        )
        raise InputError(f"{prefix}{'.'.join(path) or 'content'}: {message}.") from error


@cache
def _get_adapter(target_type: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(target_type)
