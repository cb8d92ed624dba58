"""A model's stored outputs for validation or test images. `decide` and the report need nothing else."""

import json
from dataclasses import dataclass, field
from itertools import compress, pairwise
from typing import Self

import numpy as np
from safetensors.numpy import load, save

from tailwise.data.samples import Box


@dataclass(frozen=True, kw_only=True)
class StoredOutputs:
    """The content of the validation, test or training .safetensors file. The arrays have one row for each image."""

    logits: np.ndarray
    """(images, classes): the graph's outputs, before calibration."""
    labels: np.ndarray
    """The task's targets, over the model's classes followed by `unknown_classes`."""
    groups: np.ndarray
    novelty: np.ndarray
    names: list[str]
    boxes: np.ndarray = field(default_factory=lambda: np.empty((0, 4)))
    """(images, 4): xmin, ymin, xmax and ymax, or no rows for whole images."""
    thumbnails: list[bytes] = field(default_factory=list)
    """Of validation images: a JPEG for those that the report is likely to show, and empty bytes for the rest."""
    heatmaps: np.ndarray = field(default_factory=lambda: np.empty((0, 1, 1), np.float16))
    """(maps, rows, columns): those that the report shows."""
    heatmap_keys: np.ndarray = field(default_factory=lambda: np.empty((0, 2), np.int64))
    """(maps, 2): the image index and the class index of each of `heatmaps`."""
    image_statistics: np.ndarray = field(default_factory=lambda: np.empty((0, 0), np.float32))
    """(images, statistics): brightness, sharpness and so on, for drift detection. No rows before format 3."""
    embeddings: np.ndarray = field(default_factory=lambda: np.empty((0, 1), np.float16))
    """(images, dimensions), of unit length. Only training.safetensors has them."""
    label_error_scores: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))
    """The probability that each image's label is wrong, or NaN if unknown. Only training.safetensors has them."""
    unknown_classes: list[str] = field(default_factory=list)
    leaked_count: int = 0
    """The number of further images that were left out because their source is among the training images."""

    def get_box(self, index: int) -> Box | None:
        """Return the box of one row, or None for a whole image."""
        return Box(*self.boxes[index].tolist()) if len(self.boxes) and np.isfinite(self.boxes[index]).all() else None

    def select_images(self, mask: np.ndarray) -> Self:
        """Return the outputs of the images where `mask` is true, without boxes, thumbnails or heat maps."""
        arrays = {name: getattr(self, name)[mask] for name in ("logits", "labels", "groups", "novelty")}
        return type(self)(**arrays, names=list(compress(self.names, mask)), unknown_classes=self.unknown_classes)

    def encode_safetensors(self) -> bytes:
        """Serialise the outputs."""
        arrays = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        for name in _JSON_FIELDS:
            arrays[name] = np.frombuffer(json.dumps(getattr(self, name)).encode(), np.uint8)
        arrays["thumbnails"] = np.frombuffer(b"".join(self.thumbnails), np.uint8)
        arrays["thumbnail_ends"] = np.cumsum([0, *map(len, self.thumbnails)])
        return save({name: np.ascontiguousarray(array) for name, array in arrays.items()})

    @classmethod
    def decode_safetensors(cls, content: bytes) -> Self:
        """Deserialise the outputs. A field that the file lacks takes its default."""
        arrays = load(content)
        values = {name: json.loads(arrays.pop(name).tobytes()) for name in _JSON_FIELDS if name in arrays}
        jpegs = arrays.pop("thumbnails").tobytes()
        values["thumbnails"] = [jpegs[start:end] for start, end in pairwise(arrays.pop("thumbnail_ends"))]
        values.update(arrays)
        return cls(**values)


_JSON_FIELDS = ("names", "unknown_classes", "leaked_count")
