"""COCO JSON: one file, or a directory with one file per split."""

from pathlib import Path
from typing import Any

from tailwise.data.labels import format_cell
from tailwise.data.readers.base import ReadRequest, is_directory, is_file_with_suffix
from tailwise.data.readers.layout import (
    get_dataset_root,
    has_class_directories,
    infer_split,
    list_annotation_files,
    report_malformed_file,
)
from tailwise.data.samples import ImageSet
from tailwise.data.tables.columns import parse_box
from tailwise.data.tables.conversion import convert_tables
from tailwise.data.tables.file_index import FileIndex
from tailwise.data.tables.table import MAX_JSON_BYTES, Table, create_table, read_json
from tailwise.utils.errors import InputError, format_truncated_list

CROWDS = "crowd annotations, left out"


def can_read(request: ReadRequest) -> bool:
    """Return whether the source is a COCO file, or a directory that has one and no class directories."""
    if is_directory(request.data):
        return not has_class_directories(request.data) and bool(_list_coco_files(request.data))
    return is_file_with_suffix(request.data, ".json") and _is_coco_file(request.data)


def read_samples(request: ReadRequest) -> ImageSet:
    """Read each annotation as one box, or as the label of its whole image if no annotation has a `bbox`."""
    paths = {"train": request.data}
    if request.data.is_dir():
        files = _list_coco_files(request.data)
        paths = {infer_split(path.relative_to(request.data)) or "train": path for path in files}
        if len(paths) < len(files):
            raise InputError(
                f"{request.data} has several COCO files for one split. Give one of {format_truncated_list(files)}."
            )
    crowds: list[str] = []
    roots = {split: request.get_image_directory(get_dataset_root(path.parent)) for split, path in paths.items()}
    indices = {root: FileIndex(root) for root in set(roots.values())}
    tables = [(_read_table(path, split, crowds), indices[roots[split]]) for split, path in paths.items()]
    image_set = convert_tables(tables, request)
    image_set.findings[CROWDS] += crowds
    return image_set


def _list_coco_files(root: Path) -> list[Path]:
    paths = list(filter(_is_coco_file, list_annotation_files(root, ".json")))
    return [path for path in paths if path.name.startswith("instances_")] or paths


def _is_coco_file(path: Path) -> bool:
    if path.stat().st_size > MAX_JSON_BYTES:
        return True  # `read_json` then reports the limit.
    content = path.read_bytes()
    return (
        content.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")
        and b'"images"' in content
        and b'"annotations"' in content
    )


def _read_table(path: Path, split: str, crowds: list[str]) -> Table:
    content, records = read_json(path), []
    with report_malformed_file(path, "COCO JSON"):
        images = {str(image["id"]): image for image in content["images"]}
        class_names = {str(category["id"]): category["name"] for category in content.get("categories", ())}
        for position, annotation in enumerate(content["annotations"], 1):
            location = f"annotation {annotation.get('id', position)}"
            if annotation.get("iscrowd"):
                crowds.append(f"{location} of {path}")
                continue
            image = images.get(str(annotation["image_id"]), {})
            # The image's own fields are kept for --group, and the file's stem names the directory of its images.
            record: dict[str, Any] = {
                name: value for name, value in image.items() if name not in ("id", "width", "height")
            }
            record["label"] = class_names.get(str(annotation.get("category_id")))
            record["directory"] = path.stem.rpartition("_")[2]
            if annotation.get("bbox"):
                record |= parse_box([format_cell(value) for value in annotation["bbox"]], is_extent=True)._asdict()
            records.append((location, record))
    return create_table(str(path), records, split=split, image_column="file_name", label_column="label")
