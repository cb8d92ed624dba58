"""The inputs of `predict`, expanded to a stream of image sources."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from tailwise.config.reader import ReaderOptions
from tailwise.data.decoders.base import UnreadableImageError
from tailwise.data.file_system import is_image_file, iter_files, iter_image_files
from tailwise.data.readers import directories
from tailwise.data.readers.base import ReadRequest
from tailwise.data.readers.registry import find_reader, read_request
from tailwise.data.samples import Box
from tailwise.utils.errors import InputError


class PredictionInput(NamedTuple):
    """One image or box to classify. `source` is an input of `decode_images`."""

    path: str | None
    source: Any
    box: Box | None = None


def iter_prediction_inputs(
    inputs: Any, options: ReaderOptions, *, skipped: list[str] | None = None, prefer_boxes: bool = False
) -> Iterator[PredictionInput]:
    """Yield each image or box of `inputs`: one or many files, directories, tables, PIL images or arrays.

    The files in a directory that are not images are appended to `skipped`. With `prefer_boxes`, a directory of
    images with COCO, VOC or YOLO annotations yields its boxes. The boxes of one image are consecutive.
    """
    skipped = [] if skipped is None else skipped
    items = [inputs] if _is_single_input(inputs) else inputs
    is_only_input = isinstance(items, list | tuple) and len(items) == 1
    for item in items:
        if hasattr(item, "columns"):
            yield from _read_inputs(ReadRequest(item, options, is_labelled=False))
        elif not isinstance(item, str | os.PathLike):
            yield PredictionInput(None, item)
        elif Path(item).is_dir():
            yield from _iter_directory(os.fspath(item), options, skipped, prefer_boxes)
        else:
            yield from _read_file(os.fspath(item), options, is_only_input)


def _is_single_input(inputs: Any) -> bool:
    if isinstance(inputs, str | os.PathLike | Image.Image) or not isinstance(inputs, Iterable):
        return True
    shape: tuple[int, ...] = getattr(inputs, "shape", ())
    if len(shape) != 3:
        return len(shape) == 2
    is_tensor = hasattr(inputs, "detach")
    if shape[0 if is_tensor else 2] in (1, 3, 4):
        return True
    if shape[0] == 3:
        raise InputError(
            f"An array of shape {shape} could be one channel-first image or three grey images. "
            "Pass array.transpose(1, 2, 0) for one image, or list(array) for three."
        )
    return False


def _read_file(path: str, options: ReaderOptions, is_only_input: bool) -> list[PredictionInput]:
    """Among several inputs, as from a shell pattern, a file that is neither an image nor a box table is one error."""
    if is_image_file(path) or not find_reader(request := ReadRequest(Path(path), options, is_labelled=False)):
        return [PredictionInput(path, path)]
    try:
        items = _read_inputs(request)
        if not is_only_input and not any(item.box for item in items):
            raise InputError("a table without boxes is read only as the sole input")
    except InputError as error:
        if is_only_input:
            raise
        return [PredictionInput(path, UnreadableImageError(str(error).rstrip(".")))]
    return items


def _iter_directory(
    directory: str, options: ReaderOptions, skipped: list[str], prefer_boxes: bool
) -> Iterator[PredictionInput]:
    has_images = any(iter_image_files(directory))
    request = ReadRequest(Path(directory), options, is_labelled=False)
    if (prefer_boxes or not has_images) and find_reader(request) is not directories:
        items = _read_inputs(request)
        if not has_images or any(item.box for item in items):
            yield from items
            return
    for path in iter_files(directory):
        if is_image_file(path):
            yield PredictionInput(path, path)
        else:
            skipped.append(path)


def _read_inputs(request: ReadRequest) -> list[PredictionInput]:
    return [
        PredictionInput(sample.path or sample.image_name, sample.source, sample.box)
        for sample in read_request(request).samples
    ]
