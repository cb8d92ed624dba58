"""The exception for invalid user input, and argument checks that several packages share."""

import difflib
import math
from collections.abc import Iterable
from numbers import Real


class InputError(ValueError):
    """The user's input is invalid. The command line prints the message alone and exits with status 2."""


def check_alpha(alpha: object) -> float:
    """Return `alpha` as a float, or raise `InputError` unless it is a positive finite number."""
    if isinstance(alpha, bool) or not isinstance(alpha, Real) or not 0 < float(alpha) < math.inf:
        raise InputError(f"alpha must be a positive finite number, got {alpha!r}.")
    return float(alpha)


def check_choice(parameter: str, value: str, choices: Iterable[str]) -> None:
    """Raise `InputError`, with the closest match as a hint, unless `value` is one of `choices`."""
    choices = list(choices)
    if value not in choices:
        matches = difflib.get_close_matches(str(value), choices, n=1)
        hint = f" Did you mean {matches[0]!r}?" if matches else ""
        raise InputError(f"Unknown {parameter} {value!r}.{hint} Choose from: {format_truncated_list(choices, 25)}.")


def format_truncated_list(items: Iterable[object], max_count: int = 5) -> str:
    """Join the first `max_count` items with commas, and append the number of the rest."""
    texts = [str(item) for item in items]
    return ", ".join(texts[:max_count]) + (f" and {len(texts) - max_count} more" if len(texts) > max_count else "")
