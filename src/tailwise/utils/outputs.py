"""Output files that replace an earlier output, but never destroy a user's file or a user's edits."""

import hashlib
import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tailwise.utils.errors import InputError
from tailwise.utils.files import atomic_path, get_cache_directory
from tailwise.utils.terminal import log_warning


@contextmanager
def protected_path(path: Path, *, overwrite: bool = False) -> Iterator[Path]:
    """Like `atomic_path`, but back up an existing file unless it is exactly what Tailwise last wrote there.

    The digest of each output is recorded in the cache directory. A lost record only causes an unneeded backup.
    """
    if path.exists() and not path.is_file():
        raise InputError(f"The output {path} exists and is not a regular file. Choose another path.")
    path = path.resolve()
    with atomic_path(path) as temporary_path:
        temporary_path.touch()  # An unwritable directory fails now, not after the work.
        yield temporary_path
        digest = _compute_file_digest(temporary_path)
        if path.exists() and not overwrite and not is_unedited_output(path) and _compute_file_digest(path) != digest:
            create_backup(path)
    with suppress(OSError):
        get_cache_directory().mkdir(0o700, parents=True, exist_ok=True)
        (record_path := _get_record_path(path)).parent.mkdir(0o700, exist_ok=True)
        record_path.touch(0o600)
        record_path.write_text(digest)


def is_unedited_output(path: Path) -> bool:
    """Return whether `path` holds exactly what `protected_path` last wrote there."""
    with suppress(OSError):
        return _get_record_path(path).read_text() == _compute_file_digest(path)
    return False


def write_protected(path: Path, content: bytes) -> None:
    """Write `content` through `protected_path`."""
    with protected_path(path) as temporary_path:
        temporary_path.write_bytes(content)


def create_backup(path: Path) -> None:
    """Copy `name.ext` to the first free `name.backup-N.ext`, and log both names."""
    candidates = (path.with_stem(f"{path.stem}.backup-{number}") for number in itertools.count(1))
    backup_path = next(candidate for candidate in candidates if not os.path.lexists(candidate))
    with atomic_path(backup_path) as temporary_path:
        shutil.copy2(path, temporary_path)
    log_warning(f"{path} may hold your edits, so a backup is kept as {backup_path}.")


def _compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of a file, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _get_record_path(path: Path) -> Path:
    return get_cache_directory() / "outputs" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]
