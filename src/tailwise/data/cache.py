"""The on-disk cache of arrays (decoded images, features and derived values), keyed by a hash of their inputs."""

import hashlib
import os
import stat
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from safetensors.numpy import load, save

from tailwise import __version__
from tailwise.utils.errors import InputError
from tailwise.utils.files import PARTIAL_SUFFIX, atomic_path, get_cache_directory

_SUFFIX = ".tailwise-entry"
_STALE_PARTIAL_SECONDS = 24 * 3600
_GROUP_AND_OTHER_BITS = 0o077


def get_directory() -> Path:
    """Return the cache directory, which may not exist yet."""
    return get_cache_directory()


def get_size_limit() -> int:
    """Return the size limit of the cache in bytes, from TAILWISE_CACHE_GB."""
    text = os.environ.get("TAILWISE_CACHE_GB", "20")
    try:
        return int(float(text) * 1e9)
    except (ValueError, OverflowError) as error:
        raise InputError(f"TAILWISE_CACHE_GB must be a number, got {text!r}.") from error


def compute_key(*inputs: object) -> str:
    """Return a 32-digit hexadecimal hash of `inputs`: of bytes as they are, of other values by `repr`."""
    digest = hashlib.sha256()
    for value in inputs:
        digest.update(value if isinstance(value, bytes) else repr(value).encode())
    return digest.hexdigest()[:32]


def list_names(pattern: str) -> list[str]:
    """Return the names of the entries that match the glob `pattern`."""
    return sorted(path.stem for path in get_directory().glob(f"{pattern}{_SUFFIX}"))


def load_array(name: str) -> np.ndarray | None:
    """Return the entry `name` memory-mapped, or None if it is missing or fails its checksum."""
    path = get_directory() / f"{name}{_SUFFIX}"
    try:
        with path.open("rb") as file:
            if _compute_checksum(file, path.stat().st_size - 4) != file.read():
                return None
        with suppress(OSError):
            os.utime(path)
        return np.load(path, mmap_mode="r", allow_pickle=False)
    except (OSError, ValueError):
        return None


def load_or_compute(key: Sequence[object], compute: Callable[[], dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Return the arrays of `compute`, which this release caches under `key`: all that they depend on."""
    name = compute_key(__version__, *key)
    if (content := load_array(name)) is not None:
        return load(content.tobytes())
    arrays = {field: np.ascontiguousarray(array) for field, array in compute().items()}
    save_array(name, np.frombuffer(save(arrays), np.uint8))
    evict_entries()
    return arrays


def save_array(name: str, array: np.ndarray) -> None:
    """Store `array` as the entry `name`."""
    save_rows(name, array.dtype, array.shape, lambda write: write(array.tobytes()))


def save_rows(
    name: str, dtype: np.dtype, shape: tuple[int, ...], write_rows: Callable[[Callable[[bytes], object]], object]
) -> None:
    """Store the array whose bytes `write_rows` passes to its argument, readable by the owner alone."""
    directory = get_directory()
    header = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with atomic_path(directory / f"{name}{_SUFFIX}") as partial:
            partial.touch(mode=0o600)
            # Not written through a memory map, where a full disk would raise SIGBUS.
            with partial.open("rb+") as file:
                np.lib.format.write_array_header_1_0(file, header)
                write_rows(file.write)
                byte_count = file.tell()
                file.seek(0)
                file.write(_compute_checksum(file, byte_count))
    except OSError as error:
        raise InputError(
            f"Cannot write to the cache directory {directory}: {error.strerror}. "
            "Set TAILWISE_CACHE_DIR to a writable directory."
        ) from error


def list_entries() -> dict[Path, os.stat_result]:
    """Return the status of every entry and partially written entry."""
    entries = {}
    for path in (*get_directory().glob(f"*{_SUFFIX}"), *get_directory().glob(f".*{PARTIAL_SUFFIX}")):
        with suppress(FileNotFoundError):  # Another process may be evicting too.
            entries[path] = path.stat()
    return entries


def evict_entries(limit: int | None = None) -> None:
    """Remove the least recently used entries down to `limit` bytes. A process that has one mapped keeps its data."""
    entries = list_entries()
    _restrict_permissions(entries)
    excess = sum(status.st_size for status in entries.values()) - (get_size_limit() if limit is None else limit)
    for path in sorted(entries, key=lambda path: entries[path].st_mtime):
        is_stale = time.time() - entries[path].st_mtime > _STALE_PARTIAL_SECONDS
        if (excess > 0) if path.suffix == _SUFFIX else (is_stale or limit == 0):
            with suppress(OSError):
                path.unlink()
                excess -= entries[path].st_size


def _restrict_permissions(entries: dict[Path, os.stat_result]) -> None:
    """Remove group and other access from existing entries, and from the directory if it holds nothing else."""
    directory, statuses = get_directory(), dict(entries)
    with suppress(OSError):
        status = directory.stat()
        is_shared = status.st_mode & stat.S_ISVTX  # Such as /tmp.
        if not is_shared and all(path in entries or path.name == "outputs" for path in directory.iterdir()):
            statuses[directory] = status
    for path, status in statuses.items():
        if status.st_mode & _GROUP_AND_OTHER_BITS:
            with suppress(OSError):  # The file may belong to another user.
                path.chmod(stat.S_IMODE(status.st_mode) & ~_GROUP_AND_OTHER_BITS)


def _compute_checksum(file: BinaryIO, byte_count: int) -> bytes:
    """Return the CRC-32 of the next `byte_count` bytes of `file`."""
    checksum = 0
    for offset in range(0, byte_count, 2**20):
        checksum = zlib.crc32(file.read(min(2**20, byte_count - offset)), checksum)
    return checksum.to_bytes(4)
