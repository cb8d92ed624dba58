"""A run directory on disk. At every moment it holds a complete model, old or new, or is marked as unfinished.

New files are written to a staging directory, and one rename of that directory commits them. They are then moved into
the run directory one by one. Until that is done, readers look in the committed directory first.
"""

import json
import shutil
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from tailwise.utils.errors import InputError, format_truncated_list
from tailwise.utils.files import write_bytes

MANIFEST, METRICS, REPORT, MISTAKES = "model.json", "metrics.json", "report.html", "mistakes.csv"
WEIGHTS, GRAPH, INT8_GRAPH = "model.safetensors", "model.onnx", "model-int8.onnx"
VALIDATION_OUTPUTS, TEST_OUTPUTS = "validation.safetensors", "test.safetensors"
REFERENCES, FINGERPRINTS = "references.safetensors", "fingerprints.safetensors"
TRAINING_OUTPUTS, RECORD = "training.safetensors", "training.json"
HEATMAP_EXTENSIONS = {GRAPH: "heatmaps.pb", INT8_GRAPH: "heatmaps-int8.pb"}
_REQUIRED_NAMES = (WEIGHTS, GRAPH, VALIDATION_OUTPUTS, REFERENCES)
_OPTIONAL_NAMES = (INT8_GRAPH, TEST_OUTPUTS, FINGERPRINTS, TRAINING_OUTPUTS, RECORD, *HEATMAP_EXTENSIONS.values())
FILE_NAMES = (*_REQUIRED_NAMES, *_OPTIONAL_NAMES, METRICS, REPORT, MISTAKES, MANIFEST)
_FILE_LIST = ".tailwise-files"
"""One line for each file that Tailwise wrote: its name, and since format 2 its size and CRC-32."""
_OBSOLETE_LIST = "obsolete"

type Checksum = tuple[int, int]


def compute_checksum(content: bytes) -> Checksum:
    """Return the size in bytes and the CRC-32."""
    return len(content), zlib.crc32(content)


class RunDirectory:
    """Checked reads and atomic writes of a run directory's files."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.checkpoint_directory = self.path / ".tailwise-unfinished"
        self._staging_directory = self.path / ".tailwise-staged"
        self._committed_directory = self.path / ".tailwise-ready"

    def get_file_path(self, name: str) -> Path:
        """Return the path of the current version of a file."""
        committed_path = self._committed_directory / name
        return committed_path if committed_path.exists() else self.path / name

    @property
    def has_model(self) -> bool:
        """Whether the directory holds a finished model."""
        return self.get_file_path(MANIFEST).exists()

    def check_has_model(self) -> None:
        """Raise `InputError` with the reason if the directory holds no finished model."""
        if self.has_model:
            return
        if self.checkpoint_directory.exists():
            raise InputError(f"The run in {self.path} is unfinished. Repeat its train command with --resume.")
        problem = f"is not a run directory: it has no {MANIFEST}" if self.path.exists() else "does not exist"
        raise InputError(f"{self.path} {problem}.")

    def check_file_sizes(self, checksums: Mapping[str, Checksum]) -> None:
        """Raise `InputError` unless every file of the manifest's `checksums` exists with its size."""
        for name in {*_REQUIRED_NAMES, *checksums}:
            if name not in FILE_NAMES or name not in checksums:
                raise self.create_damage_error(MANIFEST)
            if not (path := self.get_file_path(name)).is_file() or path.stat().st_size != checksums[name][0]:
                raise self.create_damage_error(name)

    def read_file(self, name: str, checksums: Mapping[str, Checksum]) -> bytes:
        """Return a file's content, verified against the manifest's `checksums`."""
        self.check_file_sizes(checksums)
        content = self.get_file_path(name).read_bytes()
        if compute_checksum(content) != checksums[name]:
            raise self.create_damage_error(name)
        return content

    def create_damage_error(self, name: str) -> InputError:
        """Return the error for a file that fails a check."""
        return InputError(f"{self.path / name} is missing, damaged or replaced. Copy the whole run directory again.")

    def check_no_foreign_files(self) -> None:
        """Raise `InputError` if a new run would replace a file that Tailwise did not write."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"--out must name a directory, but {self.path} is a file.")
        own_files = self._read_file_list()
        if foreign_names := [name for name in FILE_NAMES if (self.path / name).exists() and name not in own_files]:
            names = format_truncated_list(foreign_names)
            raise InputError(f"{self.path} holds {names}, which Tailwise did not write. Choose another --out.")

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Hold the single writer's lock, after completing any commit of a killed writer."""
        from filelock import FileLock, Timeout

        self.path.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(self.path / ".tailwise-lock", timeout=0):
                self._move_committed_files()
                yield
        except Timeout as error:
            raise InputError(f"Another Tailwise process is writing to {self.path}.") from error

    def commit_files(self, files: Mapping[str, bytes], kept_checksums: Mapping[str, Checksum]) -> None:
        """Write all of `files` or none, and delete Tailwise's other files except those in `kept_checksums`.

        A file that differs from what Tailwise wrote is backed up before it is replaced or deleted.
        """
        from tailwise.utils.outputs import create_backup

        own_files = self._read_file_list()
        checksums = {**kept_checksums, **{name: compute_checksum(content) for name, content in files.items()}}
        obsolete_names = own_files.keys() - checksums.keys()
        file_list = "\n".join(f"{name} {size} {crc}" for name, (size, crc) in sorted(checksums.items()))
        lists = {_FILE_LIST: file_list.encode(), _OBSOLETE_LIST: "\n".join(obsolete_names).encode()}
        shutil.rmtree(self._staging_directory, ignore_errors=True)
        try:
            for name, content in {**files, **lists}.items():
                write_bytes(self._staging_directory / name, content)
            for name in sorted({*files, *obsolete_names}):
                path = self.path / name
                if path.exists() and compute_checksum(path.read_bytes()) not in (
                    own_files.get(name),
                    checksums.get(name),
                ):
                    create_backup(path)
            self._staging_directory.rename(self._committed_directory)
        finally:
            shutil.rmtree(self._staging_directory, ignore_errors=True)
        self._move_committed_files()

    def _move_committed_files(self) -> None:
        if not self._committed_directory.exists():
            return
        for name in (_FILE_LIST, *FILE_NAMES):
            with suppress(FileNotFoundError):
                (self._committed_directory / name).replace(self.path / name)
        with suppress(FileNotFoundError):
            for name in set((self._committed_directory / _OBSOLETE_LIST).read_text("utf-8").split()) & set(FILE_NAMES):
                (self.path / name).unlink(missing_ok=True)
        shutil.rmtree(self._committed_directory)

    def _read_file_list(self) -> dict[str, Checksum | None]:
        """Return the files that Tailwise wrote, each with its checksum where that is known."""
        own_files: dict[str, Checksum | None] = {}
        # The manifest suffices for a copy that lost its hidden files.
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            checksums = json.loads(self.get_file_path(MANIFEST).read_bytes())["files"]
            own_files = {name: (checksums[name][0], checksums[name][1]) for name in (*_REQUIRED_NAMES, *checksums)}
            own_files |= dict.fromkeys((METRICS, REPORT, MISTAKES, MANIFEST))
        with suppress(FileNotFoundError, ValueError):
            for name, *numbers in map(str.split, self.get_file_path(_FILE_LIST).read_text("utf-8").splitlines()):
                own_files[name] = (int(numbers[0]), int(numbers[-1])) if numbers else own_files.get(name)
        return {name: checksum for name, checksum in own_files.items() if name in FILE_NAMES}


def check_not_run_file(path: Path) -> None:
    """Raise `InputError` if `path` is the name of one of a run directory's own files."""
    resolved_path = path.resolve()
    if resolved_path.name.lower() in FILE_NAMES and RunDirectory(resolved_path.parent).has_model:
        raise InputError(f"--out {path} is a file of the run in {resolved_path.parent}. Choose another name.")
