"""Label texts that hold several labels: `rust;miner`, `Edema|Mass` or `['Drama', 'War']`."""

import ast
import re
import warnings
from collections import Counter
from collections.abc import Collection

from tailwise.config.reader import ReaderOptions
from tailwise.data.labels import format_cell, normalize_number
from tailwise.utils.errors import InputError

_QUOTED = r"'(?:[^'\\]|\\.)*'|\"(?:[^\"\\]|\\.)*\""
_QUOTED_LIST = re.compile(rf"[\[({{][\s,]*(?:(?:{_QUOTED})[\s,]*)*[\])}}]")
_BARE_LIST = re.compile(r"\[[^\[\]]*\]")
_NUMBERS = re.compile(r"(?:[-\d.\s]|True|False|nan)*")
_NUMPY_SCALAR = re.compile(r"np\.\w+\(('[^']*'|\"[^\"]*\"|[-\d.]+)\)")
_DECIMAL_NUMBER = re.compile(r"-?\d+,\d+")
_STRONG_SEPARATORS = (";", "|")
"""These are rare in a name."""


def parse_lists(texts: Collection[str]) -> dict[str, list[str]]:
    """Return the items of each text that is a list as Python, NumPy or JSON writes it."""
    lists = {}
    for text in texts:
        plain = _NUMPY_SCALAR.sub(r"\1", text)
        if _QUOTED_LIST.fullmatch(plain):
            lists[text] = [_parse_quoted(item) for item in re.findall(_QUOTED, plain)]
        elif _BARE_LIST.fullmatch(plain):
            items = plain[1:-1].split(None if _NUMBERS.fullmatch(plain[1:-1]) else ",")
            lists[text] = [normalize_number(format_cell(item.strip().removesuffix("."))) for item in items]
    return lists


def split_text(text: str, separator: str | None) -> list[str]:
    """Return the non-empty labels in `text`."""
    return list(filter(None, map(format_cell, text.split(separator) if separator else [text])))


def find_separator(texts: Collection[str], options: ReaderOptions, known_labels: Collection[str]) -> str | None:
    """Return the separator between the labels in `texts`, or None if each text is one label.

    Raise `InputError` if spaces or decimal commas may separate labels, and `options` do not say whether they do.
    """
    if options.task == "multiclass":
        return None
    is_multilabel = options.get_task() == "multilabel"
    known = {label.casefold() for label in known_labels}
    own_labels = known | {text.casefold() for text in texts}
    for separator in filter(None, (options.label_separator, *_STRONG_SEPARATORS, ",", " ")):
        parts_by_text = {text: split_text(text.casefold(), separator) for text in texts if text.casefold() not in known}
        combinations = {text: parts for text, parts in parts_by_text.items() if len(parts) > 1}
        part_counts = Counter(part for parts in parts_by_text.values() for part in set(parts))
        if separator == options.label_separator or (is_multilabel and separator in _STRONG_SEPARATORS):
            if any(separator in text for text in parts_by_text):
                return separator
            continue
        if not combinations:
            continue
        has_shared_part = max(part_counts.values()) > 1 or bool(known & part_counts.keys())
        if separator in _STRONG_SEPARATORS or (is_multilabel and separator == ","):
            if has_shared_part and (is_multilabel or not _are_taxonomy_paths(combinations, part_counts)):
                return separator
            continue
        examples = [text for text, parts in combinations.items() if own_labels.issuperset(parts)]
        # Names of several words have few words in common, and combinations far outnumber their labels.
        if not examples and len(texts) > 2 * len(part_counts) and _have_varied_lengths(parts_by_text):
            examples = list(combinations)
        if examples and not is_multilabel and (separator == " " or all(map(_DECIMAL_NUMBER.fullmatch, combinations))):
            raise InputError(
                f"The label {min(examples)!r} may be one class, or several labels. If {separator!r} separates labels, "
                f'add --label-separator "{separator}". If each image has one class, add --task multiclass.'
            )
        if examples:
            return separator
    return None


def _are_taxonomy_paths(combinations: dict[str, list[str]], part_counts: Counter[str]) -> bool:
    """Return whether all texts are such as `aves;corvidae;raven`: at least three ranks, of which the last is unique."""
    return all(len(parts) > 2 and part_counts[parts[-1]] == 1 for parts in combinations.values())


def _have_varied_lengths(parts_by_text: dict[str, list[str]]) -> bool:
    """Return whether the texts have at least three lengths, unlike names such as `red shirt` on one pattern."""
    return len(set(map(len, parts_by_text.values()))) > 2


def _parse_quoted(item: str) -> str:
    if "\\" not in item:
        return format_cell(item[1:-1])
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):  # An unknown escape stays as typed.
            # JSON escapes a slash, and writes a character past U+FFFF as two surrogates.
            text = ast.literal_eval(item.replace("\\/", "/"))
        return format_cell(text.encode("utf-16", "surrogatepass").decode("utf-16"))
    except (SyntaxError, ValueError) as error:
        raise InputError(f"The label {item} in a list is not a valid quoted text: {error}.") from error
