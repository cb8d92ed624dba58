"""An image directory with `metadata.csv` or `metadata.jsonl`, as the Hugging Face Hub lays it out."""

from pathlib import Path

from tailwise.data.file_system import list_subdirectories
from tailwise.data.readers.base import ReadRequest, is_directory
from tailwise.data.readers.json_lines import read_json_lines
from tailwise.data.readers.layout import has_class_directories, infer_split
from tailwise.data.samples import ImageSet
from tailwise.data.tables.columns import LABEL_NAMES, normalize_name
from tailwise.data.tables.conversion import convert_tables
from tailwise.data.tables.file_index import FileIndex
from tailwise.data.tables.files import read_table_file
from tailwise.data.tables.table import MAX_HEADER_BYTES

_FILE_NAMES = ("metadata.csv", "metadata.jsonl")


def can_read(request: ReadRequest) -> bool:
    """Return whether the source has a metadata file. Beside class directories, it must have a label column."""
    if not is_directory(request.data) or not (paths := _list_metadata_files(request.data)):
        return False
    if request.options.label_column or not has_class_directories(request.data):
        return True
    with paths[0].open("rb") as file:
        first_line = file.readline(MAX_HEADER_BYTES).decode(errors="replace")
    names = {normalize_name(field.partition(":")[0]) for field in first_line.split(",")}
    return "filename" in names and bool(names & LABEL_NAMES)


def read_samples(request: ReadRequest) -> ImageSet:
    """Read each metadata file. The split of an image comes from a column, or else from its directory's name."""
    root, tables = request.data, []
    for path in _list_metadata_files(root):
        index = FileIndex(request.get_image_directory(path.parent))
        if path.suffix == ".jsonl":
            table = read_json_lines(path, request.options.encoding)
        else:
            (table,) = read_table_file(path, index, request.options)
        table.split = infer_split(path.parent.relative_to(root)) or "train"
        if "file_name" in table.header:
            table.image_column = "file_name"
            column = table.header.index("file_name")
            splits = [infer_split(row[column].rpartition("/")[0]) for row in table.rows]
            if all(splits) and len(set(splits)) > 1 and "split" not in map(normalize_name, table.header):
                table.header.append("split")
                table.rows = [[*row, split] for row, split in zip(table.rows, splits, strict=True)]
        tables.append((table, index))
    return convert_tables(tables, request)


def _list_metadata_files(directory: Path, depth: int = 2) -> list[Path]:
    """Return the metadata file of `directory`, or else those of its `data` and split directories."""
    if paths := [directory / name for name in _FILE_NAMES if (directory / name).is_file()]:
        return paths[:1]
    children = [child for child in list_subdirectories(directory) if infer_split(child.name) or child.name == "data"]
    return [path for child in children if depth for path in _list_metadata_files(child, depth - 1)]
