"""The held-out images that a report shows, and their heat maps."""

import io
from base64 import b64encode
from typing import Any

import numpy as np
from PIL import Image

from tailwise.artifacts.evaluator import Evaluator
from tailwise.artifacts.outputs import StoredOutputs
from tailwise.data.samples import format_box_name
from tailwise.inference.heatmaps import overlay_heatmap
from tailwise.report.views.base import NO_CLASS
from tailwise.report.views.registry import VIEWS
from tailwise.utils.parallel import map_in_threads

SHOWN_MISTAKE_COUNT = 48
_MAX_HEATMAP_IMAGES = 32
_MAX_HEATMAP_EXAMPLES = 12
_MAX_HEATMAPS_PER_CLASS = 4
"""Of correct decisions. Mistakes take all other images."""
_MAX_NAMES_PER_CELL = 24
_MAX_NAME_LENGTH = 200
_SMALL_SIDE, _LARGE_SIDE = 112, 224
_MAX_THUMBNAIL_COUNT = 1200
_MAX_TOTAL_BYTES = 3_500_000


class _Decisions:
    """An evaluator's decisions, the most confident first. A cell holds those with one given and one predicted class."""

    def __init__(self, evaluator: Evaluator) -> None:
        outcomes = VIEWS[evaluator.task.name].list_outcomes(evaluator)
        order = (-outcomes[-1]).argsort(kind="stable")
        self.images, self.labels, self.predicted, self.confidence = (column[order] for column in outcomes)
        self.is_mistake = self.labels != self.predicted
        # A miss, or the label of `decide --unknown`, shows the map of the given class.
        has_map = (self.predicted != NO_CLASS) & (self.predicted < len(evaluator.manifest.classes))
        self.heatmap_classes = np.where(has_map, self.predicted, self.labels)
        cells = self.labels * (len(evaluator.classes) + 1) + self.predicted
        order = cells.argsort(kind="stable")
        self.ranks = np.empty(len(cells), int)
        self.ranks[order] = np.arange(len(cells)) - np.searchsorted(cells[order], cells[order])

    def compute_priorities(self) -> np.ndarray:
        """Return each decision's rank in its cell, or −1 for the most confident mistakes."""
        priorities = self.ranks.copy()
        priorities[np.flatnonzero(self.is_mistake)[:SHOWN_MISTAKE_COUNT]] = -1
        return priorities


def select_heatmap_keys(evaluator: Evaluator) -> np.ndarray:
    """Return (maps, 2): the image index and class index of each heat map to store, the most important first.

    They cover at most 32 images: the worst mistakes of each kind, and correct examples of each class.
    """
    decisions = _Decisions(evaluator)
    has_map = decisions.heatmap_classes < len(evaluator.manifest.classes)
    # Alternate between the cells, and between mistakes and examples, so that any prefix is a fair sample.
    order = np.flatnonzero(has_map)[decisions.ranks[has_map].argsort(kind="stable")]
    mistakes, examples = order[decisions.is_mistake[order]], order[~decisions.is_mistake[order]]
    examples = examples[decisions.ranks[examples] < _MAX_HEATMAPS_PER_CLASS][:_MAX_HEATMAP_EXAMPLES]
    positions = np.append(np.arange(len(mistakes)), np.arange(len(examples)))
    order = np.append(mistakes, examples)[positions.argsort(kind="stable")]
    images = _drop_repeats(decisions.images[order])[:_MAX_HEATMAP_IMAGES]
    order = order[np.isin(decisions.images[order], images)]
    return np.column_stack([decisions.images[order], decisions.heatmap_classes[order]]).astype(np.int64)


def create_thumbnails(evaluator: Evaluator, pixels: np.ndarray, row_indices: np.ndarray) -> list[bytes]:
    """Return a JPEG of `pixels[row]` for the images that a report is likely to show, and empty bytes for the rest.

    The run directory stores them, because `decide` redraws the report without the images.
    """
    decisions, heatmap_images = _Decisions(evaluator), select_heatmap_keys(evaluator)[:, 0]
    images = np.append(heatmap_images, decisions.images[decisions.compute_priorities().argsort(kind="stable")])
    images, thumbnails, total_bytes = _drop_repeats(images)[:_MAX_THUMBNAIL_COUNT], [b""] * len(row_indices), 0

    def encode_image(index: int) -> bytes:
        return encode_thumbnail(pixels[row_indices[index]], _LARGE_SIDE if index in heatmap_images else _SMALL_SIDE)

    for index, thumbnail in zip(images, map_in_threads(encode_image, images, chunk_size=16), strict=True):
        if (total_bytes := total_bytes + len(thumbnail)) > _MAX_TOTAL_BYTES:
            break
        thumbnails[index] = thumbnail
    return thumbnails


def encode_thumbnail(pixels: np.ndarray, max_side: int = _LARGE_SIDE) -> bytes:
    """Return a JPEG of uint8 `pixels`, (height, width, 3), reduced to at most `max_side` pixels a side."""
    image = Image.fromarray(pixels)
    image.thumbnail((max_side, max_side), Image.Resampling.BILINEAR)
    image.save(buffer := io.BytesIO(), "JPEG", quality=75)
    return buffer.getvalue()


def list_gallery_records(evaluator: Evaluator) -> list[dict[str, Any]]:
    """Return the decisions that the page's script displays, the most confident first."""
    stored, decisions = evaluator.stored, _Decisions(evaluator)
    heatmaps = dict(zip(map(tuple, stored.heatmap_keys.tolist()), stored.heatmaps, strict=True))
    # A new rule moves images to other cells. One without a thumbnail is still listed by name.
    has_thumbnail = np.array([bool(_get_thumbnail(stored, index)) for index in range(len(stored.names))], bool)
    priorities = decisions.compute_priorities()
    is_listed = has_thumbnail[decisions.images] | (priorities < _MAX_NAMES_PER_CELL)
    priorities[np.isin(decisions.images, stored.heatmap_keys[:, 0])] = -1
    indices = np.flatnonzero(is_listed)[priorities[is_listed].argsort(kind="stable")[: 2 * _MAX_THUMBNAIL_COUNT]]
    records = []
    for index in np.sort(indices):
        image_index, heatmap_class = int(decisions.images[index]), int(decisions.heatmap_classes[index])
        heatmap = heatmaps.get((image_index, heatmap_class)) if has_thumbnail[image_index] else None
        records.append(
            {
                "image": image_index,
                "label": int(decisions.labels[index]),
                "predicted": int(decisions.predicted[index]),
                "confidence": round(float(decisions.confidence[index]), 3),
                "overlay": "" if heatmap is None else _encode_overlay(stored.thumbnails[image_index], heatmap),
            }
        )
    return records


def describe_image(stored: StoredOutputs, index: int) -> dict[str, str]:
    """Return an image's name, with its box, and its thumbnail in Base64, for the page's script."""
    box = stored.get_box(index)
    name = format_box_name(stored.names[index], box) if box else stored.names[index]
    return {"name": name[-_MAX_NAME_LENGTH:], "jpeg": b64encode(_get_thumbnail(stored, index)).decode()}


def _get_thumbnail(stored: StoredOutputs, index: int) -> bytes:
    """Return an image's JPEG, or empty bytes if none is stored."""
    return stored.thumbnails[index] if stored.thumbnails else b""


def _encode_overlay(thumbnail: bytes, heatmap: np.ndarray) -> str:
    # On a colour image, the map's spots could be taken for part of the picture.
    overlay = overlay_heatmap(Image.open(io.BytesIO(thumbnail), formats=["JPEG"]).convert("L"), heatmap)
    return b64encode(encode_thumbnail(np.asarray(overlay))).decode()


def _drop_repeats(values: np.ndarray) -> np.ndarray:
    """Return the first occurrence of each value, in order."""
    return values[np.sort(np.unique(values, return_index=True)[1])]
