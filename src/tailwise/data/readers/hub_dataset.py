"""A Hugging Face `datasets.Dataset` in memory."""

from pathlib import Path
from typing import Any

from tailwise.data.readers.base import ReadRequest
from tailwise.data.readers.embedded import collect_samples
from tailwise.data.samples import ImageSet


def can_read(request: ReadRequest) -> bool:
    """Return whether the source has the interface of a `datasets.Dataset`."""
    return hasattr(request.data, "features") and hasattr(request.data, "with_format")


def read_samples(request: ReadRequest) -> ImageSet:
    """Read the encoded images from the data set's Arrow table, without its transforms."""
    from tailwise.data.tables.arrow import BATCH_ROW_COUNT, iter_arrow_samples

    def read_batches(names: list[str]) -> Any:
        return request.data.select_columns(names).with_format("arrow").iter(BATCH_ROW_COUNT)

    schema, image_set = request.data.features.arrow_schema, ImageSet()
    rows = iter_arrow_samples(Path(request.name), schema, read_batches, "train", request, image_set)
    return collect_samples(rows, image_set)
