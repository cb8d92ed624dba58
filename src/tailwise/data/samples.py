"""Labelled samples, independent of the source format."""

import mmap
import re
import tempfile
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

NO_LABEL = "images with no label, left out"
UNLISTED_IMAGES = "images that the table does not name, left out"
SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class Box(NamedTuple):
    """A bounding box in pixels of the upright image, with the origin at its top left corner."""

    xmin: float
    ymin: float
    xmax: float
    ymax: float

    def __str__(self) -> str:
        return ",".join(f"{coordinate:.10g}" for coordinate in self)


@dataclass(frozen=True, slots=True)
class ImageRegion:
    """An image source that decodes to the crop around `box`."""

    image: Any
    box: Box
    location: str = ""
    """Where the box is defined, such as "row 5", for error messages."""


class Sample(NamedTuple):
    """One labelled example: a whole image, or one box of an image."""

    source: str | memoryview | ImageRegion
    """Input of `decode_images`: a file path, a file's content, or a region of either."""
    name: str
    """The file path or row of the image, followed by `[xmin,ymin,xmax,ymax]` for a box."""
    label: str
    """The class, or several labels joined by ";"."""
    split: str = "train"
    group: str = ""
    box: Box | None = None
    label_set: tuple[str, ...] | None = None
    """The labels of a sample that may have any number. Read them through `labels`."""
    uncertain_labels: tuple[str, ...] = ()
    """The labels that the sample is neither a positive nor a negative of."""

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of the sample's class, or of its positive labels."""
        return (self.label,) * bool(self.label) if self.label_set is None else self.label_set

    def replace_labels(self, labels: Iterable[str], uncertain_labels: Iterable[str] = ()) -> "Sample":
        """Return the sample with this set of labels, in a canonical order."""
        positives = set(labels) - {""}
        label_set, uncertain = tuple(sorted(positives)), tuple(sorted(set(uncertain_labels) - positives - {""}))
        return self._replace(label=";".join(label_set), label_set=label_set, uncertain_labels=uncertain)

    def rename_labels(self, new_names: Mapping[str, str]) -> "Sample":
        """Return the sample with its labels renamed. A label that is renamed to "" is removed."""
        if self.label_set is None:
            return self._replace(label=new_names.get(self.label, self.label))
        name_lists = (self.label_set, self.uncertain_labels)
        return self.replace_labels(*([new_names.get(name, name) for name in names] for names in name_lists))

    @property
    def path(self) -> str | None:
        """The path of the image file, or None for an image in memory or in Parquet."""
        image = get_image_source(self.source)
        return image if isinstance(image, str) else None

    @property
    def image_name(self) -> str:
        """`name` without the coordinates of a box."""
        return self.name.rpartition("[")[0] if self.box else self.name


@dataclass
class ImageSet:
    """The samples of a data source, and what its reader left out."""

    samples: list[Sample] = field(default_factory=list)
    findings: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """Maps the description of a problem to the names of the affected files or rows."""
    empty_classes: list[str] = field(default_factory=list)
    merged_spellings: list[list[str]] = field(default_factory=list)
    bands: tuple[int, ...] | None = None
    """The `bands` option that the source was read with."""
    has_label_texts: bool = False
    """Whether labels are cells or strings, which may hold several, rather than the names of directories."""
    has_annotator_rows: bool = False
    """Whether several rows for one image are several annotations, and so no sign of several labels."""
    indicator_labels: dict[str, None] = field(default_factory=dict)
    """The labels that have a column of 0 and 1, in order."""
    task: str = "multiclass"
    task_reason: str = ""
    """Why the data was detected as multi-label, as a phrase for the user."""

    @property
    def classes(self) -> list[str]:
        """The distinct labels, in natural sort order."""
        return sorted({label for sample in self.samples for label in sample.labels}, key=get_natural_sort_key)

    def select_splits(self, *splits: str) -> "ImageSet":
        """Return the subset of samples that belong to one of `splits`."""
        return replace(self, samples=[sample for sample in self.samples if sample.split in splits])

    def select_evaluation_split(self) -> "ImageSet":
        """Return the test split, or else the validation split, or else all samples."""
        return next((subset for name in ("test", "validation") if (subset := self.select_splits(name)).samples), self)


def get_image_source(source: Any) -> Any:
    """Return the source of the whole image: `source` itself, unless it is an `ImageRegion`."""
    return source.image if isinstance(source, ImageRegion) else source


def format_box_name(image_name: str, box: Box) -> str:
    """Return the `Sample.name` of one box of an image."""
    return f"{image_name}[{box}]"


def normalize_text(text: str) -> str:
    """Compose accents (macOS stores them decomposed), and strip whitespace and zero-width characters."""
    return unicodedata.normalize("NFC", text).strip().strip("\ufeff\u200b\0").strip()


def get_natural_sort_key(name: str) -> tuple[list[str], str]:
    """Return a sort key that orders embedded numbers by value, so that 2 precedes 10."""
    return [token.zfill(20) if token.isdigit() else token for token in re.split(r"(\d+)", name)], name


def spill_to_disk(contents: Iterable[bytes]) -> list[memoryview]:
    """Write `contents` to one memory-mapped temporary file, and return a view of each."""
    with tempfile.TemporaryFile() as file:
        offsets = [0]
        for content in contents:
            offsets.append(offsets[-1] + file.write(content))
        file.write(b"\0")  # An empty file cannot be mapped.
        file.flush()
        mapping = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return [mapping[start:end] for start, end in pairwise(offsets)]
