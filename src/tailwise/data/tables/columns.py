"""The roles of a table's columns: image, split, group and box."""

import math
import re
import unicodedata
from collections.abc import Collection, Sequence

from tailwise.data.readers.base import ReadRequest
from tailwise.data.samples import SPLIT_ALIASES, Box
from tailwise.data.tables.table import BOX_COLUMNS, Table
from tailwise.utils.errors import InputError, format_truncated_list

IMAGE_NAMES = {
    *("image", "img", "file", "filename", "filepath", "path", "imagepath", "imgpath", "imagename"),
    *("imagefile", "imageid", "imgid", "fname", "photo", "picture"),
}
LABEL_NAMES = {
    *("label", "labels", "class", "classname", "labelname", "category", "target", "y"),
    *("diagnosis", "dx", "species", "breed", "defect", "defecttype", "disease"),
}
_SPLIT_NAMES = {"split", "part", "partition", "set", "subset", "usage", "phase", "isvalid"}
_CORNER_NAMES = (BOX_COLUMNS, ("x1", "y1", "x2", "y2"), ("x0", "y0", "x1", "y1"), ("left", "top", "right", "bottom"))
_EXTENT_NAMES = (("bboxx", "bboxy", "bboxwidth", "bboxheight"), ("bboxx", "bboxy", "bboxw", "bboxh"))


def normalize_name(name: str) -> str:
    """Return a column name in lower case, without spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


def find_named_column(header: Sequence[str], name: str, option: str) -> int:
    """Return the index of the column `name`, which was given as `option`."""
    matches = [index for index, other in enumerate(header) if other == name]
    matches = matches or [index for index, other in enumerate(header) if normalize_name(other) == normalize_name(name)]
    if len(matches) != 1:
        problem = "are several columns" if matches else "is no column"
        raise InputError(
            f"{option}: there {problem} named {name!r}. The columns are {format_truncated_list(header, 30)}."
        )
    return matches[0]


def choose_column(source: object, header: Sequence[str], candidates: Sequence[int], role: str) -> int:
    """Return the only candidate, or the only one with a conventional name for `role` ("image" or "label")."""
    for names in ({role}, IMAGE_NAMES if role == "image" else LABEL_NAMES):
        if named := [index for index in candidates if normalize_name(header[index]) in names]:
            candidates = named
            break
    if len(candidates) == 1:
        return candidates[0]
    choices = format_truncated_list((repr(header[index]) for index in candidates or range(len(header))), 30)
    raise InputError(
        f"Cannot tell which column of {source} holds the {role}s. Name one of {choices} with --{role}-column."
    )


def find_group_column(header: Sequence[str], request: ReadRequest) -> int | None:
    """Return the index of the `group` option's column. A test set or a prediction input need not have it."""
    name = request.options.group
    is_optional = request.is_test_set or not request.is_labelled
    if not name or (is_optional and normalize_name(name) not in map(normalize_name, header)):
        return None
    return find_named_column(header, name, "--group")


def find_box_columns(header: Sequence[str]) -> tuple[list[int], bool]:
    """Return the four box columns, or none, and whether the last two are a width and height instead of a corner."""
    names = [normalize_name(name) for name in header]
    for box_names in (*_CORNER_NAMES, *_EXTENT_NAMES):
        if set(box_names) <= set(names):
            return [names.index(name) for name in box_names], box_names in _EXTENT_NAMES
    return [], False


def parse_box(cells: Sequence[str], is_extent: bool) -> Box:
    """Parse four cells as a box. A cell that is not a number becomes NaN, which decoding reports by row."""
    left, top, third, fourth = map(_parse_coordinate, cells)
    return Box(left, top, *((round(left + third, 6), round(top + fourth, 6)) if is_extent else (third, fourth)))


def find_split_column(table: Table, excluded: Collection[int | None], label_names: Collection[str]) -> int | None:
    """Return the index of the column that assigns rows to splits, if there is one."""
    for column, name in enumerate(map(normalize_name, table.header)):
        if column in excluded or name in LABEL_NAMES or name in map(normalize_name, label_names):
            continue
        values = {value.lower() for value in table.get_values(column)}
        known = values & SPLIT_ALIASES.keys()
        if name in ("split", "isvalid") and values:
            return column
        if known and (name in _SPLIT_NAMES or (len(known) > 1 and known == values)):
            return column
    return None


def _parse_coordinate(cell: str) -> float:
    text = unicodedata.normalize("NFKC", cell).replace(" ", "")
    if "," in text and "." in text:  # The first of the two separates thousands.
        text = text.replace(min(",.", key=text.index), "")
    elif re.fullmatch(r"[1-9]\d?,\d{3}", text):  # 1,234 is ambiguous.
        return math.nan
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan
