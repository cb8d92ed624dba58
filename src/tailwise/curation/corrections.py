"""The corrections file: a table of `path` and `label` that relabels, adds or excludes images."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tailwise.data.samples import Box, normalize_text
from tailwise.utils.errors import InputError, format_truncated_list
from tailwise.utils.files import write_csv

NO_LABEL, EXCLUDE = "<none>", "<exclude>"
LABEL_SEPARATOR = ";"
_ESCAPED_FORMULA = re.compile(r"^'(?= *[=+\-@])")
_EMBEDDED_NAME = re.compile(r"(.+?\.parquet)(#\d+(?: \(.*\))?)", re.IGNORECASE)

type ImageKey = tuple[str, str]


@dataclass(frozen=True)
class Correction:
    """One row of a corrections file. An empty `label` is no decision."""

    path: str
    label: str
    box: Box | None = None
    other_cells: Mapping[str, str] = field(default_factory=dict)
    """The row's remaining cells, by column name."""

    @property
    def key(self) -> ImageKey:
        """The identity of the image or box."""
        return compute_image_key(self.path, self.box)


def compute_image_key(path: str, box: Box | None = None) -> ImageKey:
    """Return a value that is equal for all spellings of the path of one image, and differs between its boxes."""
    file_path, row_suffix = split_image_name(path)
    return normalize_text(os.path.normcase(os.path.realpath(file_path)) + row_suffix), str(box or "")


def split_image_name(name: str) -> tuple[str, str]:
    """Return the file that holds an image, and for a Parquet file the suffix that names its row, such as "#7"."""
    return (match[1], match[2]) if (match := _EMBEDDED_NAME.fullmatch(name)) else (name, "")


def read_corrections(path: Path, directories: Sequence[Path] = (), encoding: str | None = None) -> list[Correction]:
    """Return the rows of a CSV file or workbook.

    Relative paths are joined to the directory under which most of them exist: the working directory, that of the
    file, or one of `directories`.
    """
    header, rows = _read_table(path, encoding)
    corrections = [_parse_row(path, number, dict(zip(header, row, strict=False))) for number, row in rows]
    file_names = {split_image_name(row.path)[0] for row in corrections if not Path(row.path).is_absolute()}
    directory = max(
        (Path(), path.parent, *directories), key=lambda base: sum((base / name).exists() for name in file_names)
    )
    corrections = [replace(row, path=os.path.join(directory, row.path)) for row in corrections]  # noqa: PTH118
    labels: dict[ImageKey, str] = {}
    for row in corrections:
        if row.label and (label := labels.setdefault(row.key, row.label)) != row.label:
            raise InputError(
                f"{path} gives {row.path} two labels, {label!r} and {row.label!r}. Keep one row. Several labels of "
                f"one image are joined by `{LABEL_SEPARATOR}`."
            )
    return corrections


def write_corrections(path: Path, corrections: Iterable[Correction]) -> None:
    """Replace the CSV file `path` atomically."""
    rows = list(corrections)
    other_names = list({name: None for row in rows for name in row.other_cells})
    box_names = Box._fields if any(row.box for row in rows) else ()
    lines = (
        [row.path, row.label, *(row.other_cells.get(name, "") for name in other_names), *format_box_cells(row.box)]
        for row in rows
    )
    write_csv(path, [["path", "label", *other_names, *box_names], *lines])


def format_box_cells(box: Box | None) -> list[str]:
    """Return a box's four coordinates as cells, or no cells for a whole image."""
    return str(box).split(",") if box else []


def _read_table(path: Path, encoding: str | None) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Return the column names, and each non-empty row with its number."""
    from tailwise.data.tables.files import read_sheets

    if not path.is_file():
        raise InputError(f"The corrections file {path} does not exist.")
    sheets, _ = read_sheets(path, lambda cell: cell.lower() == "path", encoding)
    rows = [(number, row) for number, row in enumerate(next(iter(sheets.values()), []), 1) if any(row)]
    own_names = {"path", "label", "labels", *Box._fields}
    header = [name.lower() if name.lower() in own_names else name for name in (rows[0][1] if rows else [])]
    if "label" not in header:  # As `predict` names the column for a multi-label run.
        header = ["label" if name == "labels" else name for name in header]
    if header.count("path") != 1 or header.count("label") != 1:
        raise InputError(
            f"The corrections file {path} needs one column `path` and one column `label`. Its columns are: "
            f"{format_truncated_list(header, 12) or 'none'}."
        )
    if long_rows := [number for number, row in rows if any(row[len(header) :])]:
        raise InputError(
            f"Row {long_rows[0]} of {path} has more cells than the header. Put quotes around a value that contains "
            "the separator."
        )
    return header, rows[1:]


def _parse_row(path: Path, number: int, cells: dict[str, str]) -> Correction:
    cells = {name: _ESCAPED_FORMULA.sub("", cell) for name, cell in cells.items()}
    image_path, label, *coordinates = (cells.pop(name, "") for name in ("path", "label", *Box._fields))
    if not image_path:
        raise InputError(f"Row {number} of {path} has no path.")
    try:
        box = Box(*map(float, coordinates)) if any(coordinates) else None
    except ValueError as error:
        raise InputError(f"Row {number} of {path} needs four numbers as its box, got {coordinates}.") from error
    return Correction(image_path, label.lower() if label.lower() in (NO_LABEL, EXCLUDE) else label, box, cells)
