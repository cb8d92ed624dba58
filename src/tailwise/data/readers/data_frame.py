"""A pandas `DataFrame`, with a column of file names or of images."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tailwise.data.labels import format_cell
from tailwise.data.readers.base import ReadRequest
from tailwise.data.readers.embedded import collect_samples, serialize_image
from tailwise.data.samples import ImageSet
from tailwise.data.tables.conversion import convert_tables
from tailwise.data.tables.file_index import FileIndex
from tailwise.data.tables.table import create_table


def can_read(request: ReadRequest) -> bool:
    """Return whether the source has the interface of a `DataFrame`."""
    return hasattr(request.data, "columns") and hasattr(request.data, "iloc")


def read_samples(request: ReadRequest) -> ImageSet:
    """Read the frame as a label table. Without the `images` option, paths are relative to the working directory."""
    frame = request.data.rename(columns=str)
    if any(name and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    records = frame.astype(object).where(frame.notna(), None).to_dict("records")
    image_names = {name for record in records[:100] for name, value in record.items() if _is_image(value)}
    if image_names:
        return _read_embedded_images(records, image_names, request)
    table = create_table("the DataFrame", ((f"row {number}", record) for number, record in enumerate(records)))
    # The working directory may be very large, so it is not searched.
    index = FileIndex(request.get_image_directory(Path()), scan=bool(request.options.images))
    return convert_tables([(table, index)], request)


def _is_image(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray) and value.ndim > 1
    return is_array or isinstance(value, Image.Image | bytes) or (isinstance(value, dict) and "bytes" in value)


def _read_embedded_images(records: list[dict[str, Any]], image_names: set[str], request: ReadRequest) -> ImageSet:
    import pyarrow as pa

    from tailwise.data.tables.arrow import BATCH_ROW_COUNT, iter_arrow_samples

    def encode_cell(name: str, value: Any) -> Any:
        if name not in image_names:
            return format_cell(value)
        return value if value is None or isinstance(value, bytes | dict) else serialize_image(value)

    table = pa.Table.from_pylist([{name: encode_cell(name, value) for name, value in row.items()} for row in records])
    batches, image_set = table.to_batches(BATCH_ROW_COUNT), ImageSet()
    rows = iter_arrow_samples(Path(request.name), table.schema, lambda names: batches, "train", request, image_set)
    return collect_samples(rows, image_set)
