"""The normalization of label values, so that every format gives the same class names."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from tailwise.data.samples import ImageSet, normalize_text

_SPREADSHEET_ERRORS = {"#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#SPILL!", "#CALC!"}
_WHOLE_NUMBER = re.compile(r"(0|-?[1-9][0-9]*)\.0+")


def format_cell(value: object) -> str:
    """Return a cell's value as text. None, NaN and spreadsheet errors such as #N/A become the empty string.

    A collection becomes a JSON list of texts.
    """
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if (items := list_items(value)) is not None:
        cells = [format_cell(int(item) if isinstance(item, bool) else item) for item in items]
        return json.dumps(cells, ensure_ascii=False)
    text = normalize_text(str(int(value) if isinstance(value, float) and value.is_integer() else value))
    return "" if text in _SPREADSHEET_ERRORS else text


def list_items(value: Any) -> list[Any] | None:
    """Return the items of a list, tuple, set, array or tensor, or None for any other value."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, list | tuple | set | frozenset) else None


def normalize_number(text: str) -> str:
    """Remove a zero fraction from a whole number: `1.0` becomes `1`. `007` and `1.10` are unchanged."""
    return match[1] if (match := _WHOLE_NUMBER.fullmatch(text)) else text


def format_label(value: object, class_names: Sequence[object] | None) -> str:
    """Return the class name of a label or class index. An index outside `class_names`, such as -1, is no label."""
    if class_names is not None and isinstance(value, int | float) and float(value).is_integer():
        value = class_names[int(value)] if 0 <= value < len(class_names) else None
    return format_cell(value)


def merge_spellings(image_set: ImageSet, *, ignore_case: bool = True) -> None:
    """Merge labels that differ by a zero fraction, and record them in `merged_spellings`.

    `ignore_case` also merges differences of letter case and spaces, except in short codes such as `Aa` and `AA`.
    """
    spellings = defaultdict(list)
    for label, _ in Counter(label for sample in image_set.samples for label in sample.labels).most_common():
        key = normalize_number(label)
        spellings[" ".join(key.split()).casefold() if ignore_case and len(key) > 2 else key].append(label)
    canonical = {label: normalize_number(labels[0]) for labels in spellings.values() for label in labels}
    image_set.samples = [sample.rename_labels(canonical) for sample in image_set.samples]
    image_set.merged_spellings = [
        list(dict.fromkeys([canonical[labels[0]], *labels])) for labels in spellings.values() if len(labels) > 1
    ]
