"""Pascal VOC: one XML file of boxes per image."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from tailwise.data.readers.base import ReadRequest, is_directory, is_file_with_suffix
from tailwise.data.readers.layout import (
    get_dataset_root,
    has_class_directories,
    infer_split,
    list_annotation_files,
    report_malformed_file,
)
from tailwise.data.samples import SPLIT_ALIASES, ImageSet
from tailwise.data.tables.conversion import convert_tables
from tailwise.data.tables.delimited import read_text
from tailwise.data.tables.file_index import FileIndex, MatchMode, split_path
from tailwise.data.tables.table import BOX_COLUMNS, MAX_HEADER_BYTES, check_file_size, create_table

MAX_XML_BYTES = 20 * 2**20


def can_read(request: ReadRequest) -> bool:
    """Return whether the source is an XML file, or a directory that has VOC files and no class directories."""
    if is_directory(request.data):
        return not has_class_directories(request.data) and any(_iter_voc_files(request.data))
    return is_file_with_suffix(request.data, ".xml")


def read_samples(request: ReadRequest) -> ImageSet:
    """Read each `object` as one box. Splits come from `ImageSets/Main`, or else from directory names."""
    directory = request.data if request.data.is_dir() else request.data.parent
    root = get_dataset_root(directory)
    index, splits = FileIndex(request.get_image_directory(root)), _read_split_lists(root)
    records = []
    for path in _iter_voc_files(directory) if request.data.is_dir() else [request.data]:
        parent = path.parent.relative_to(directory)
        shared = {"split": splits.get(path.stem) or infer_split(parent) or "train", "directory": parent.as_posix()}
        records += [(location, record | shared) for location, record in _read_objects(path, index)]
    table = create_table(str(request.data), records, image_column="filename", label_column="name")
    return convert_tables([(table, index)], request)


def _iter_voc_files(root: Path) -> Iterator[Path]:
    for path in list_annotation_files(root, ".xml"):
        with path.open("rb") as file:
            # An empty or damaged file in a data set is reported when it is parsed.
            if b"<annotation" in file.read(MAX_HEADER_BYTES) or path.parent.name.lower() == "annotations":
                yield path


def _read_objects(path: Path, index: FileIndex) -> list[tuple[str, dict[str, Any]]]:
    check_file_size(path, MAX_XML_BYTES)
    with report_malformed_file(path, "Pascal VOC XML"):
        annotation = ElementTree.fromstring(path.read_bytes())
        if annotation.tag != "annotation":
            raise ValueError(f"the root element is <{annotation.tag}>, not <annotation>")
    file_name = "".join(split_path(annotation.findtext("filename", ""))[-1:])
    # `filename` is stale after a rename, so an image with the stem of the XML file takes precedence.
    is_current = file_name.rpartition(".")[0] == path.stem and index.find_files(file_name, MatchMode())
    if not is_current and (not file_name or index.find_files(path.stem, MatchMode())):
        file_name = path.stem
    return [
        (
            f"object {number} of {path.name}",
            {"filename": file_name, "name": element.findtext("name")}
            | {name: element.findtext(f"bndbox/{name}") for name in BOX_COLUMNS},
        )
        for number, element in enumerate(annotation.iterfind("object"), 1)
    ]


def _read_split_lists(root: Path) -> dict[str, str]:
    """Return the split of each image id that `ImageSets/Main` lists."""
    paths = {root / "ImageSets" / "Main" / f"{name}.txt": split for name, split in SPLIT_ALIASES.items()}
    return {
        line.strip(): split
        for path, split in paths.items()
        if path.is_file()
        for line in read_text(path, "utf-8").text.splitlines()
    }
