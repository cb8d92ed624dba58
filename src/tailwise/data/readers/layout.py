"""Conventions of data set directories that several readers share."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tailwise.data.file_system import iter_image_files, list_entries, list_subdirectories
from tailwise.data.samples import SPLIT_ALIASES
from tailwise.utils.errors import InputError

_HUB_SPLIT_ALIASES = {**SPLIT_ALIASES, "eval": "test", "evaluation": "test"}
_LAYOUT_NAME = re.compile(r"(jpeg|png)?images?|imgs?|data|obj.*|annotations?|labels?|masks|segmentation.*|visuali.*")


def infer_split(relative_path: str | Path) -> str:
    """Return the split that the last split word in a path names, by the Hub's conventions, or "" if there is none."""
    words = re.split(r"[^a-z]+", str(relative_path).lower())
    return next((_HUB_SPLIT_ALIASES[word] for word in reversed(words) if word in _HUB_SPLIT_ALIASES), "")


def has_class_directories(root: Path) -> bool:
    """Return whether `root`, or a split directory in it, has several image directories that could be classes."""
    directories = [path for path in list_subdirectories(root) if not _LAYOUT_NAME.fullmatch(path.name.lower())]
    splits = [path for path in directories if infer_split(path.name)]
    class_count = sum(any(iter_image_files(path)) for path in directories if path not in splits)
    return class_count > 1 or any(map(has_class_directories, splits))


def list_annotation_files(root: Path, suffix: str) -> list[Path]:
    """Return the files with `suffix` in `root`, and in its split, image, label and annotation directories."""
    files = []
    for entry in list_entries(root):
        if entry.name.lower().endswith(suffix) and entry.is_file():
            files.append(Path(entry.path))
        elif entry.is_dir() and (infer_split(entry.name) or _LAYOUT_NAME.fullmatch(entry.name.lower())):
            is_cycle = root.resolve().is_relative_to(Path(entry.path).resolve())
            files += [] if is_cycle else list_annotation_files(Path(entry.path), suffix)
    return files


def get_dataset_root(directory: Path) -> Path:
    """Return the directory that holds the images of the annotations in `directory`."""
    absolute = directory.absolute()
    if absolute.name.lower() not in ("annotations", "annotation", "labels"):
        return directory
    return directory.parent if directory.name else absolute.parent


@contextmanager
def report_malformed_file(path: Path, format_name: str) -> Iterator[None]:
    """Convert the exceptions that a missing key or a value of the wrong type causes to `InputError`."""
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, SyntaxError, RecursionError) as error:
        cause = f"the key {error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{path} cannot be read as {format_name}: {cause}.") from error
