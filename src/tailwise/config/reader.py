"""The options of every command that reads labelled data."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated

from tailwise.config.options import Help
from tailwise.utils.errors import InputError, check_choice
from tailwise.utils.validation import STRICT_FIELDS

TASK_NAMES = ("auto", "multiclass", "multilabel")


@dataclass(frozen=True, kw_only=True)
class ReaderOptions:
    """How to read a source, where the source itself is ambiguous."""

    __pydantic_config__ = STRICT_FIELDS

    group: Annotated[
        str | None, Help("A column such as patient or batch. No split separates images with one value.", "COLUMN")
    ] = None
    image_column: Annotated[str | None, Help("The table's column of file names or ids.", "NAME")] = None
    label_column: Annotated[
        str | Sequence[str], Help("The table's column of labels, or one label's column of 0 and 1.", "NAME")
    ] = ()
    task: Annotated[
        str,
        Help(
            "Whether an image has one class or any number of labels. Default: as the data shows.", "|".join(TASK_NAMES)
        ),
    ] = "auto"
    label_separator: Annotated[str | None, Help("The text between several labels in one cell.", "TEXT")] = None
    images: Annotated[
        str | None, Help("The directory of the table's images. Default: the table's directory.", "DIRECTORY")
    ] = None
    encoding: Annotated[str | None, Help("The table's text encoding, such as cp1250.", "NAME")] = None
    merge: Annotated[Mapping[str, str], Help("Read the label OLD as NEW.", "OLD=NEW")] = field(default_factory=dict)
    ignore: Annotated[
        Sequence[str], Help("Leave out the images of this class, or in multi-label data the label alone.", "LABEL")
    ] = ()
    bands: Annotated[
        str | Sequence[int | str] | int | None,
        Help("One to three bands of a multi-band image, counted from 1, to use as red, green and blue.", "1,2,3"),
    ] = None

    def __post_init__(self) -> None:
        self.parse_bands()
        check_choice("task", self.task, TASK_NAMES)
        if self.label_separator and self.task == "multiclass":
            raise InputError(f"label_separator={self.label_separator!r} needs multi-label data, got task='multiclass'.")

    def get_task(self) -> str:
        """Return `task`, which a label separator implies."""
        return "multilabel" if self.label_separator else self.task

    def list_label_columns(self) -> list[str]:
        """Return the distinct names in `label_column`."""
        names = [self.label_column] if isinstance(self.label_column, str) else self.label_column
        return list(dict.fromkeys(filter(None, names)))

    def parse_bands(self) -> tuple[int, ...] | None:
        """Return `bands` as 1-based band numbers, or None if the option is not set."""
        if self.bands is None:
            return None
        items = [self.bands] if isinstance(self.bands, str | int) else self.bands
        numbers = [number.strip() for item in items for number in str(item).split(",")]
        if not 1 <= len(numbers) <= 3 or not all(re.fullmatch("[1-9][0-9]{0,4}", number) for number in numbers):
            raise InputError(
                f"bands must be one to three band numbers, counted from 1, such as 4,3,2; got {self.bands!r}."
            )
        return tuple(map(int, numbers))
