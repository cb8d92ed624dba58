"""The interface of a reader."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from tailwise.config.reader import ReaderOptions
from tailwise.data.samples import ImageSet
from tailwise.utils.errors import InputError


@dataclass(frozen=True)
class ReadRequest:
    """A data source, and how to read it."""

    data: Any
    """An existing `Path`, or an object in memory."""
    options: ReaderOptions
    name: str = "train"
    """The prefix of the sample names of an object in memory."""
    is_labelled: bool = True
    """False for prediction: labels, splits and groups are not needed, and a missing image stays a sample."""
    is_test_set: bool = False
    """True for `--test`, which shares the options of the training data but need not have the columns they name."""
    run_label_columns: Sequence[str] = ()
    """The `label_column` option of the run that the data will be scored with."""

    def select_label_columns(self, header: Collection[str]) -> list[str]:
        """Return the names in the `label_column` option, or else those of the run, if `header` has them all."""
        defaults = list(self.run_label_columns) if set(self.run_label_columns) <= set(header) else []
        return self.options.list_label_columns() or defaults

    def get_image_directory(self, default: Path) -> Path:
        """Return the directory that the `images` option names, or else `default`."""
        return Path(self.options.images).expanduser() if self.options.images else default

    def reject_column_options(self, description: str) -> None:
        """Raise `InputError` if an option names a column, for a source that has none."""
        for name in () if self.is_test_set else ("group", "label_column", "image_column"):
            if value := getattr(self.options, name):
                text = value if isinstance(value, str) else value[0]
                raise InputError(
                    f"--{name.replace('_', '-')} {text} names a column, but {description}, which has no columns. "
                    "Give a label table instead."
                )


class Reader(Protocol):
    """A source format. Each reader is a module that defines these two functions."""

    def can_read(self, request: ReadRequest) -> bool:
        """Return whether `request.data` is in this format."""

    def read_samples(self, request: ReadRequest) -> ImageSet:
        """Return the samples, with a finding for all that is left out. Raise `InputError` for invalid input."""


def is_file_with_suffix(data: Any, *suffixes: str) -> bool:
    """Return whether `data` is the path of a file with one of the lower-case `suffixes`."""
    return isinstance(data, Path) and data.suffix.lower() in suffixes and data.is_file()


def is_directory(data: Any) -> bool:
    """Return whether `data` is the path of a directory."""
    return isinstance(data, Path) and data.is_dir()
