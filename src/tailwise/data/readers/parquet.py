"""Parquet files with embedded images, in the Hugging Face Hub's layout."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from tailwise.data.file_system import iter_files, iter_image_files, list_subdirectories
from tailwise.data.readers.base import ReadRequest, is_directory, is_file_with_suffix
from tailwise.data.readers.embedded import collect_samples
from tailwise.data.readers.layout import infer_split
from tailwise.data.samples import SPLIT_ALIASES, ImageSet, Sample
from tailwise.utils.errors import InputError, format_truncated_list

UNKNOWN_SPLIT = "files of no known split, left out"


def can_read(request: ReadRequest) -> bool:
    """Return whether the source is a Parquet file, or a directory of them without class or split directories."""
    if not is_directory(request.data):
        return is_file_with_suffix(request.data, ".parquet")
    names = [directory.name for directory in list_subdirectories(request.data) if any(iter_image_files(directory))]
    return len(names) < 2 and not SPLIT_ALIASES.keys() & names and bool(_list_shards(request.data))


def read_samples(request: ReadRequest) -> ImageSet:
    """Read every shard. The split of a shard comes from its path."""
    root = request.data if request.data.is_dir() else request.data.parent
    splits = {path: infer_split(path.relative_to(root)) for path in _list_shards(request.data)}
    subsets = sorted({path.parent for path, split in splits.items() if split == "train"})
    if len(subsets) > 1:
        raise InputError(f"{root} holds several data sets. Give one of {format_truncated_list(subsets)}.")
    known = {path: split for path, split in splits.items() if split} or dict.fromkeys(splits, "train")
    image_set = ImageSet()
    rows = (row for path, split in known.items() for row in _iter_shard_samples(path, split, request, image_set))
    collect_samples(rows, image_set)
    image_set.findings[UNKNOWN_SPLIT] += [str(path) for path in splits if path not in known]
    return image_set


def _list_shards(path: Path) -> list[Path]:
    return [Path(file) for file in iter_files(path) if file.lower().endswith(".parquet")] if path.is_dir() else [path]


def _iter_shard_samples(
    path: Path, split: str, request: ReadRequest, image_set: ImageSet
) -> Iterator[tuple[Sample, bytes]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    from tailwise.data.tables.arrow import BATCH_ROW_COUNT, iter_arrow_samples

    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            read_batches = partial(file.iter_batches, BATCH_ROW_COUNT, None)
            yield from iter_arrow_samples(path, file.schema_arrow, read_batches, split, request, image_set)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from error
