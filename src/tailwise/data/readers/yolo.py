"""YOLO: one text file of boxes per image, with class names in `data.yaml` or `classes.txt`."""

import math
import os
from pathlib import Path
from typing import Any

from tailwise.data.boxes import create_box_sample, scale_relative_boxes
from tailwise.data.file_system import iter_image_files, list_entries
from tailwise.data.labels import format_cell
from tailwise.data.readers.base import ReadRequest, is_directory, is_file_with_suffix
from tailwise.data.readers.layout import (
    get_dataset_root,
    has_class_directories,
    infer_split,
    list_annotation_files,
    report_malformed_file,
)
from tailwise.data.samples import SPLIT_ALIASES, Box, ImageSet, Sample
from tailwise.data.tables.delimited import read_text
from tailwise.data.tables.table import MAX_HEADER_BYTES, check_file_size
from tailwise.utils.errors import InputError

NO_BOXES = "images with no boxes, left out"
NO_IMAGE = "label files whose image was not found, left out"
MAX_CONFIG_BYTES = 2**20
_CLASS_FILE_NAMES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
_MAX_RELATIVE_COORDINATE = 1.5


def can_read(request: ReadRequest) -> bool:
    """Return whether the source is a YAML file, or a directory that has YOLO label files and no class directories."""
    if is_directory(request.data):
        return not has_class_directories(request.data) and any(map(_is_label_file, _list_label_files(request.data)))
    return is_file_with_suffix(request.data, ".yaml", ".yml")


def read_samples(request: ReadRequest) -> ImageSet:
    """Read each line as one box. A polygon or an oriented box is read as its bounding box."""
    request.reject_column_options(f"{request.data} is a YOLO data set")
    root = get_dataset_root(request.data) if request.data.is_dir() else request.data.parent
    config = _read_config(request.data) if request.data.is_file() else _find_config(root)
    if (path := _resolve_entry(root, config.get("path"))) and path.is_dir():
        root = path
    label_paths = set(_list_label_files(root))
    class_names = _get_class_names(config, [root, *sorted({path.parent for path in label_paths})], request)
    image_root = request.get_image_directory(root)
    image_set, used_paths = ImageSet(), set()
    for image, split in _list_images(image_root, config).items():
        candidates = _list_label_candidates(Path(image), image_root, root)
        label_path = next((path for path in candidates if path in label_paths or path.is_file()), None)
        used_paths.add(label_path)
        lines = _read_label_file(label_path, class_names, "kpt_shape" in config) if label_path else []
        if not lines:
            image_set.findings[NO_BOXES].append(image)
            continue
        boxes = scale_relative_boxes([box for _, _, box in lines], [image] * len(lines))
        for (location, label, _), box in zip(lines, boxes, strict=True):
            image_set.samples.append(create_box_sample(Sample(image, image, label, split), box, location))
    image_set.findings[NO_IMAGE] += [str(path) for path in sorted(label_paths - used_paths) if _is_label_file(path)]
    if not image_set.samples:
        raise InputError(f"No image below {image_root} has YOLO boxes. If the images are elsewhere, use --images.")
    return image_set


def _list_label_files(root: Path) -> list[Path]:
    return [path for path in list_annotation_files(root, ".txt") if path.name not in _CLASS_FILE_NAMES]


def _is_label_file(path: Path) -> bool:
    with path.open("rb") as file:
        fields = file.readline(MAX_HEADER_BYTES).removeprefix(b"\xef\xbb\xbf").split()
    return len(fields) >= 5 and not b"".join(fields).strip(b"0123456789.-e")


def _find_config(root: Path) -> dict[str, Any]:
    paths = [Path(entry.path) for entry in list_entries(root) if entry.name.lower().endswith((".yaml", ".yml"))]
    return next((config for config in map(_read_config, paths) if "names" in config), {})


def _read_config(path: Path) -> dict[str, Any]:
    import yaml

    check_file_size(path, MAX_CONFIG_BYTES)
    try:
        # BaseLoader keeps every scalar as text, so that the classes `no` and `007` keep their names.
        config = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as YAML: {error}") from error
    return config if isinstance(config, dict) else {}


def _get_class_names(config: dict[str, Any], directories: list[Path], request: ReadRequest) -> dict[int, str]:
    """Return the name of each class index. The result is empty if the data set does not name its classes."""
    names = config.get("names")
    if names is None:
        paths = [
            path for directory in directories for name in _CLASS_FILE_NAMES if (path := directory / name).is_file()
        ]
        names = read_text(paths[0], request.options.encoding).text.rstrip().splitlines() if paths else []
    with report_malformed_file(request.data, "a YOLO data set"):
        pairs = list(enumerate(names) if isinstance(names, list) else names.items())
        if not all(isinstance(name, str) and name.strip() for _, name in pairs):
            raise ValueError("each class name must be non-empty text")
        return {int(index): format_cell(name) for index, name in pairs}


def _list_images(root: Path, config: dict[str, Any]) -> dict[str, str]:
    """Return the split of each image: from the directories and lists in `config`, or else from directory names."""
    splits: dict[str, str] = {}
    for key, split in SPLIT_ALIASES.items():
        entries = config.get(key) or []
        for entry in entries if isinstance(entries, list) else [entries]:
            if (path := _resolve_entry(root, entry)) is None:
                continue
            if path.is_file():
                lines = read_text(path, "utf-8").text.splitlines()
                splits = {str(path.parent / line.strip()): split for line in lines if line.strip()} | splits
            elif path.is_dir():
                splits = dict.fromkeys(iter_image_files(path), split) | splits
    if splits:
        return dict(sorted(splits.items()))
    return {image: infer_split(Path(image).parent.relative_to(root)) or "train" for image in iter_image_files(root)}


def _resolve_entry(root: Path, entry: object) -> Path | None:
    """Return the existing path below `root` that a YAML value names. A file cannot direct the search elsewhere."""
    if not isinstance(entry, str):
        return None
    # Roboflow writes `../train/images` for a directory beside the YAML file.
    relative = os.path.relpath(root / entry.removeprefix("../"), root)
    return root / relative if Path(relative).parts[:1] != ("..",) and os.path.exists(root / relative) else None  # noqa: PTH110


def _list_label_candidates(image: Path, image_root: Path, root: Path) -> list[Path]:
    """Return the possible label files of an image: in the parallel `labels` directory, or beside it."""
    sibling = image.parent / f"{image.stem}.txt"
    head, separator, tail = f"{os.sep}{sibling}".rpartition(f"{os.sep}images{os.sep}")
    candidates = [Path(f"{head}{os.sep}labels{os.sep}{tail}"[1:])] * bool(separator) + [sibling]
    if sibling.is_relative_to(image_root):
        candidates += [directory / sibling.relative_to(image_root) for directory in (root / "labels", root)]
    return candidates


def _read_label_file(path: Path, class_names: dict[int, str], has_keypoints: bool) -> list[tuple[str, str, Box]]:
    """Return (location, label, box in fractions of the image size) for each line."""
    lines = []
    for number, line in enumerate(read_text(path, "utf-8").text.splitlines(), 1):
        if not line.strip():
            continue
        location = f"line {number} of {path}"
        try:
            class_index, *values = map(float, line.split())
            if has_keypoints or len(values) in (4, 5):  # A fifth value is a confidence.
                x, y, width, height = values = values[:4]
                box = Box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
            elif len(values) >= 6:
                xs, ys = values[: len(values) // 2 * 2 : 2], values[1::2]
                box = Box(min(xs), min(ys), max(xs), max(ys))
            else:
                raise ValueError(f"got {len(values) + 1} values")
        except ValueError as error:
            raise InputError(f"In YOLO's format, {location} must be `class x y width height` ({error}).") from error
        if all(value > _MAX_RELATIVE_COORDINATE and math.isfinite(value) for value in values):
            raise InputError(f"The coordinates in {location} are pixels, but YOLO's are fractions of the image size.")
        if not class_index.is_integer() or class_index < 0 or (class_names and class_index not in class_names):
            raise InputError(f"The class index {class_index:g} in {location} is not among the data set's classes.")
        lines.append((location, class_names.get(int(class_index), str(int(class_index))), box))
    return lines
