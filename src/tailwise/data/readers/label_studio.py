"""Label Studio's JSON, JSON-MIN and CSV exports, with choices or rectangles."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tailwise.data.boxes import scale_box
from tailwise.data.readers.base import ReadRequest, is_file_with_suffix
from tailwise.data.readers.layout import report_malformed_file
from tailwise.data.samples import Box, ImageSet
from tailwise.data.tables.conversion import convert_tables
from tailwise.data.tables.file_index import FileIndex
from tailwise.data.tables.files import read_table_file
from tailwise.data.tables.table import BOX_COLUMNS, MAX_HEADER_BYTES, create_table, read_json
from tailwise.utils.errors import InputError

_METADATA_KEYS = {"id", "annotation_id", "annotator", "created_at", "updated_at", "lead_time", "agreement"}
_Record = dict[str, Any]


def can_read(request: ReadRequest) -> bool:
    """Return whether the source is a JSON file, or a CSV file with the columns that Label Studio adds."""
    if is_file_with_suffix(request.data, ".csv", ".tsv"):
        with request.data.open("rb") as file:
            header = file.readline(MAX_HEADER_BYTES)
        return b"annotation_id" in header and b"annotator" in header
    return is_file_with_suffix(request.data, ".json")


def read_samples(request: ReadRequest) -> ImageSet:
    """Read each choice as the label of its image, and each rectangle as one box."""
    path, records, unlabelled_locations = request.data, [], set()
    index = FileIndex(request.get_image_directory(path.parent))
    with report_malformed_file(path, "COCO JSON or a Label Studio export"):
        for location, task in _read_tasks(request, index):
            if not _is_annotated(task):
                unlabelled_locations.add(location)
            for record in _flatten_task(task):
                records += [(location, row) for row in _expand_results(record)]
    names = {name for _, record in records for name in record}
    # The result column is named by the labelling template, and its default for choices is `choice`.
    label_column = "choice" if "choice" in names and not names & {"label", *BOX_COLUMNS} else None
    table = create_table(str(path), records, label_column=label_column, unlabelled_locations=unlabelled_locations)
    return replace(convert_tables([(table, index)], request), has_annotator_rows=True)


def _read_tasks(request: ReadRequest, index: FileIndex) -> list[tuple[str, _Record]]:
    if request.data.suffix.lower() != ".json":
        (table,) = read_table_file(request.data, index, request.options)
        return [
            (location, dict(zip(table.header, map(_parse_json_cell, row), strict=True)))
            for location, row in zip(table.locations, table.rows, strict=True)
        ]
    tasks = read_json(request.data)
    if not isinstance(tasks, list):
        raise InputError(f"{request.data} is neither COCO JSON nor a list of Label Studio tasks.")
    return [(f"task {task.get('id', position)}", task) for position, task in enumerate(tasks, 1)]


def _parse_json_cell(cell: str) -> Any:
    return json.loads(cell) if cell.startswith(('{"choices"', '[{"')) else cell


def _is_annotated(task: _Record) -> bool:
    """Return whether a task was submitted, with or without a result. A plain JSON table has no task id."""
    if isinstance(task.get("data"), dict):
        return bool(_list_annotations(task))
    return task.get("annotation_id") not in (None, "") or not ("id" in task or "annotation_id" in task)


def _list_annotations(task: _Record) -> list[_Record]:
    return [annotation for annotation in task.get("annotations", ()) if not annotation.get("was_cancelled")]


def _flatten_task(task: _Record) -> Iterator[_Record]:
    """Yield a task in the JSON-MIN form: one record per annotation, with each result under its control's name."""
    if not isinstance(task.get("data"), dict):
        yield {name: value for name, value in task.items() if name not in _METADATA_KEYS}
        return
    for annotation in _list_annotations(task) or [{}]:
        record, rectangles = dict(task["data"]), dict[str, list[_Record]]()
        for result in annotation.get("result", ()):
            value, name = result.get("value", {}), result.get("from_name", "choice")
            if "choices" in value:
                record[name] = {"choices": value["choices"]}
            elif "rectanglelabels" in value:
                rectangles.setdefault(name, []).append(result | value)
        yield record | rectangles


def _expand_results(record: _Record) -> list[_Record]:
    """Return one row per rectangle, or else one row. Several choices stay a list."""
    row, rectangles = {}, []
    for name, value in record.items():
        if isinstance(value, list) and value and isinstance(value[0], dict) and "rectanglelabels" in value[0]:
            rectangles += value
        else:
            row[name] = _unwrap_list(value["choices"]) if isinstance(value, dict) and "choices" in value else value
    return [
        row | {"label": _unwrap_list(rectangle["rectanglelabels"])} | _convert_rectangle(rectangle)._asdict()
        for rectangle in rectangles
    ] or [row]


def _unwrap_list(values: list[Any]) -> Any:
    return values if len(values) > 1 else next(iter(values), None)


def _convert_rectangle(rectangle: _Record) -> Box:
    """Return the bounding box in pixels of a rectangle in percent, rotated clockwise about its top left corner."""
    size = (rectangle["original_height"], rectangle["original_width"])
    left, top, width, height = scale_box(Box(*(rectangle[key] / 100 for key in ("x", "y", "width", "height"))), size)
    angle = math.radians(rectangle.get("rotation", 0))
    corners = [(x, y) for x in (0, width) for y in (0, height)]
    xs = [round(left + x * math.cos(angle) - y * math.sin(angle), 2) for x, y in corners]
    ys = [round(top + x * math.sin(angle) + y * math.cos(angle), 2) for x, y in corners]
    return Box(min(xs), min(ys), max(xs), max(ys))
