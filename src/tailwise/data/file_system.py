"""Listing directories and recognising image files."""

import heapq
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import batched, chain
from pathlib import Path
from typing import Any

from tailwise.data.decoders.registry import SIGNATURE_LENGTH, find_decoder_name
from tailwise.utils.errors import InputError

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif", ".dcm", ".dicom"),
)
_NON_IMAGE_SUFFIXES = (
    *(".txt", ".xml", ".json", ".csv", ".parquet", ".py", ".pyc"),
    # These have image signatures, but are backups, partial downloads, overviews or camera raw files.
    *(".bak", ".orig", "~", ".tmp", ".part", ".crdownload", ".ovr", ".msk", ".thm"),
    *(".arw", ".cr2", ".dng", ".nef", ".pef", ".srw"),
)
_SYSTEM_NAMES = {
    *("__macosx", "__pycache__", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "dicomdir"),
    *("$recycle.bin", "system volume information", "@eadir", "lost+found"),
}
_SORT_CHUNK_SIZE = 50_000


def has_image_suffix(name: str) -> bool:
    """Return whether `name` ends in the suffix of a supported image format."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_image_file(path: str) -> bool:
    """Return whether `path` has an image suffix or, if its suffix is unknown, an image signature."""
    if has_image_suffix(path):
        return True
    try:
        if path.lower().endswith(_NON_IMAGE_SUFFIXES) or not Path(path).is_file():
            return False
        with Path(path).open("rb", buffering=0) as file:
            return find_decoder_name(file.read(SIGNATURE_LENGTH)) is not None
    except OSError:
        return False


def list_entries(directory: str | Path) -> list[os.DirEntry[str]]:
    """Return the entries of `directory` sorted by name, without hidden and operating system files."""
    return sorted(_scan_entries(directory), key=lambda entry: entry.name)


def list_subdirectories(directory: str | Path) -> list[Path]:
    """Return the direct subdirectories of `directory`, sorted by name."""
    return [Path(entry.path) for entry in list_entries(directory) if entry.is_dir()]


def iter_files(directory: str | Path, ancestors: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield every file below `directory` in sorted order. Symbolic links are followed, except into a cycle."""
    real_path = os.path.realpath(directory)
    if any((ancestor + os.sep).startswith(real_path.rstrip(os.sep) + os.sep) for ancestor in ancestors):
        return
    for path, is_directory in _sort_records([entry.path, entry.is_dir()] for entry in _scan_entries(directory)):
        if is_directory:
            yield from iter_files(path, (*ancestors, real_path))
        else:
            yield path


def iter_image_files(directory: str | Path) -> Iterator[str]:
    """Yield every image file below `directory` in sorted order."""
    return filter(is_image_file, iter_files(directory))


def _scan_entries(directory: str | Path) -> Iterator[os.DirEntry[str]]:
    try:
        with os.scandir(directory) as scan:
            yield from (entry for entry in scan if entry.name[0] != "." and entry.name.lower() not in _SYSTEM_NAMES)
    except OSError as error:
        raise InputError(f"Cannot open the directory {directory}: {error.strerror}.") from error


def _sort_records(records: Iterable[list[Any]]) -> Iterator[list[Any]]:
    """Sort lists of JSON values. Each full chunk of `_SORT_CHUNK_SIZE` waits in a temporary file."""
    with ExitStack() as stack:
        chunks: list[Iterable[list[Any]]] = []
        for chunk in map(sorted, batched(records, _SORT_CHUNK_SIZE)):
            if len(chunk) < _SORT_CHUNK_SIZE:
                chunks.append(chunk)
                continue
            file = stack.enter_context(tempfile.TemporaryFile("w+", encoding="ascii"))
            file.writelines(f"{json.dumps(block)}\n" for block in batched(chunk, 100))
            file.seek(0)
            chunks.append(chain.from_iterable(map(json.loads, file)))
        yield from heapq.merge(*chunks)
