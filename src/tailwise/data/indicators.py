"""Indicator cells, which say for one label whether an image has it: 1, 0, or −1 for uncertain."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from tailwise.data import findings as kinds
from tailwise.data.samples import ImageSet, Sample

_BLANK_CELLS = ("", "na", "nan", "n/a", "null", "-")
_WORD_VALUES = {
    **dict.fromkeys(("true", "wahr", "vrai", "yes", "ja", "oui", "y", "x", "✓", "✔"), 1),
    **dict.fromkeys(("false", "falsch", "faux", "no", "nein", "non", "n", *_BLANK_CELLS), 0),
}


class RowLabels(NamedTuple):
    """The label fields of a `Sample`."""

    label: str = ""
    label_set: tuple[str, ...] | None = None
    uncertain_labels: tuple[str, ...] = ()

    def apply_to(self, sample: Sample) -> Sample:
        """Return `sample` with these labels."""
        return sample._replace(**self._asdict())


@lru_cache(maxsize=1024)
def parse_indicator(cell: str) -> int | None:
    """Return 1, 0 or −1, or None if `cell` is no indicator value. A blank is 0."""
    if cell.lower() in _WORD_VALUES:
        return _WORD_VALUES[cell.lower()]
    try:
        number = float(cell.replace(",", ".").replace("−", "-"))
    except ValueError:
        return None
    return int(number) if number in (1, 0, -1) else None


def create_row_labels(names: Sequence[str], values: Sequence[int | None]) -> RowLabels:
    """Return the labels of one row of indicator values."""
    positives, uncertain = (tuple(n for n, v in zip(names, values, strict=True) if v == sign) for sign in (1, -1))
    return RowLabels(";".join(positives), positives, uncertain)


def convert_indicator_rows(
    names: Sequence[str], cell_rows: Sequence[Sequence[str]], locations: Sequence[str], image_set: ImageSet
) -> list[RowLabels]:
    """Return the labels of rows with one indicator cell for each of `names`, and add the findings to `image_set`."""
    rows = [list(map(parse_indicator, cells)) for cells in cell_rows]
    if all(map(all, rows)) and any(-1 in row for row in rows):
        image_set.findings[kinds.SIGNED_COLUMNS] += names
        rows = [[int(value == 1) for value in row] for row in rows]
    image_set.indicator_labels |= dict.fromkeys(names)
    image_set.findings[kinds.BLANK_ENTRIES] += [
        f"{location} ({name})"
        for cells, location in zip(cell_rows, locations, strict=True)
        for name, cell in zip(names, cells, strict=True)
        if cell.lower() in _BLANK_CELLS
    ]
    return [create_row_labels(names, row) for row in rows]


def are_indicator_vectors(lists: Sequence[Sequence[str]]) -> bool:
    """Return whether all `lists` have one length above 1 and only numbers, booleans or blanks as indicators."""
    cells = {cell.lower() for items in lists for cell in items}
    is_numeric = all(cell in ("", "nan", "true", "false") or cell.lstrip("-")[:1].isdigit() for cell in cells)
    has_one_length = len(set(map(len, lists))) == 1 and len(lists[0]) > 1
    return has_one_length and is_numeric and None not in map(parse_indicator, cells)
