"""A directory of class directories, with or without train, validation and test splits."""

from pathlib import Path

from tailwise.data.file_system import is_image_file, iter_files, iter_image_files, list_entries, list_subdirectories
from tailwise.data.masks import find_masks
from tailwise.data.readers.base import ReadRequest, is_directory
from tailwise.data.samples import NO_LABEL, SPLIT_ALIASES, ImageSet, Sample, normalize_text
from tailwise.utils.errors import InputError, format_truncated_list

NOT_IMAGES = "files that are not images, left out"
MASKS = "segmentation masks of other images, left out"


def can_read(request: ReadRequest) -> bool:
    """Return whether the source is a directory."""
    return is_directory(request.data)


def read_samples(request: ReadRequest) -> ImageSet:
    """Read `CLASS/`, `SPLIT/CLASS/` or `CLASS/SPLIT/` directories, each to any depth."""
    root, image_set = request.data, ImageSet()
    request.reject_column_options(f"{root} is a directory of class directories")
    children = _list_children(root, image_set)
    split_directories = [child for child in children if _get_split(child)]
    if _are_split_directories(split_directories, children):
        for child in children:
            if child in split_directories:
                for directory in _list_children(child, image_set):
                    _add_class(image_set, directory, directory.name, _get_split(child))
            else:
                image_set.findings[NO_LABEL] += iter_image_files(child)
    elif len(children) > 1 and all(map(_contains_only_splits, children)):
        for child in children:
            for directory in _list_children(child, image_set):
                _add_class(image_set, directory, child.name, _get_split(directory))
    else:
        for child in children:
            _add_class(image_set, child, child.name, "train")
    if not image_set.samples:
        tables = [entry.path for entry in list_entries(root) if entry.name.lower().endswith((".csv", ".xlsx", ".json"))]
        problem = "has images but no class directories" if image_set.findings[NO_LABEL] else "holds no images"
        hint = f" If a table gives the labels, name it instead: {format_truncated_list(tables)}." if tables else ""
        raise InputError(f"{root} {problem}. Put each class's images in a directory of its own.{hint}")
    return image_set


def _get_split(directory: Path) -> str:
    return SPLIT_ALIASES.get(normalize_text(directory.name).lower(), "")


def _contains_only_splits(directory: Path) -> bool:
    entries = [entry for entry in list_entries(directory) if entry.is_dir() or is_image_file(entry.path)]
    return bool(entries) and all(_get_split(Path(entry.path)) for entry in entries)


def _are_split_directories(candidates: list[Path], children: list[Path]) -> bool:
    """A class may be called `train`, so a name denotes a split only if the surrounding layout agrees."""
    if not candidates:
        return False
    others = [child for child in children if child not in candidates and any(iter_image_files(child))]
    if not others:
        return len(set(map(_get_split, candidates))) > 1 or bool(list_subdirectories(candidates[0]))
    if not any(map(list_subdirectories, candidates)):
        return False
    if len(candidates) == 1 and _could_be_split(candidates[0], others):
        raise InputError(
            f"{candidates[0]} could be one class, or a split that contains class directories. "
            "If it is a split, give that directory itself. If it is a class, rename it."
        )
    return len(candidates) > 1


def _could_be_split(directory: Path, others: list[Path]) -> bool:
    entries = list_entries(directory)
    has_only_directories = len(entries) > 1 and all(entry.is_dir() for entry in entries)
    return has_only_directories and (len(others) == 1 or not any(map(list_subdirectories, others)))


def _list_children(directory: Path, image_set: ImageSet) -> list[Path]:
    """Return the subdirectories, and report the images that lie beside them as unlabelled."""
    entries = list_entries(directory)
    image_set.findings[NO_LABEL] += [entry.path for entry in entries if entry.is_file() and is_image_file(entry.path)]
    return [Path(entry.path) for entry in entries if entry.is_dir()]


def _add_class(image_set: ImageSet, directory: Path, name: str, split: str) -> None:
    label, image_paths, paths = normalize_text(name), list[str](), list(iter_files(directory))
    for path in paths:
        (image_paths if is_image_file(path) else image_set.findings[NOT_IMAGES]).append(path)
    masks = find_masks(str(directory), image_paths)
    image_set.findings[MASKS] += sorted(masks)
    image_set.samples += [Sample(path, path, label, split) for path in image_paths if path not in masks]
    # A hidden Tailwise file marks a run directory that was written among the classes.
    if split == "train" and not paths and not any(directory.glob(".tailwise*")):
        image_set.empty_classes.append(label)
