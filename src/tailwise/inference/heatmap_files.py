"""The pictures and arrays that `predict --heatmaps` writes, and the server's heat map picture."""

import hashlib
import io
import itertools
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tailwise.artifacts.manifest import Manifest
from tailwise.data.crops import DEFAULT_BOX_MARGIN, compute_crop_window
from tailwise.data.decoders.base import UnreadableImageError
from tailwise.data.decoders.registry import open_image
from tailwise.data.decoding import Preprocessing, decode_images
from tailwise.data.inputs import PredictionInput
from tailwise.data.samples import ImageRegion, get_image_source
from tailwise.inference.heatmaps import overlay_heatmap
from tailwise.inference.predictor import ImageResult
from tailwise.utils.files import encode_text

_LONGER_SIDE_RANGE = (224, 768)
"""In pixels, of a picture."""
_MAX_NAME_PART_BYTES = 60


def render_heatmaps(manifest: Manifest, source: Any, result: ImageResult) -> dict[str, bytes]:
    """Return a PNG overlay for each predicted class, or for the most probable class if none is predicted."""
    assert result.heatmaps is not None
    names = [name for name in result.labels if name in manifest.classes]
    image, pictures = decode_preview(source, manifest.preprocessing) or Image.fromarray(result.pixels), {}
    for name in names or [manifest.classes[result.probabilities.argmax()]]:
        picture = overlay_heatmap(image, result.heatmaps[manifest.classes.index(name)])
        picture.save(buffer := io.BytesIO(), "PNG", compress_level=1)
        pictures[name] = buffer.getvalue()
    return pictures


def write_heatmap_files(directory: Path, manifest: Manifest, item: PredictionInput, result: ImageResult) -> None:
    """Write the pictures of `render_heatmaps`, and every class's map as a .npy array. No file is replaced."""
    if result.error:
        return
    path, box = Path(str(item.path)), item.box or ""
    digest = hashlib.sha256(encode_text(f"{item.path}\0{box}")).hexdigest()[:8]
    stem = "_".join(filter(None, [_sanitize_name(path.parent.name), _sanitize_name(path.stem), digest]))
    directory.mkdir(parents=True, exist_ok=True)
    np.save(buffer := io.BytesIO(), np.asarray(result.heatmaps, np.float32))
    _create_file(directory / f"{stem}.npy", buffer.getvalue())
    for name, content in render_heatmaps(manifest, item.source, result).items():
        # The index separates class names that differ only in case or in replaced characters.
        _create_file(directory / f"{stem}_{manifest.classes.index(name)}_{_sanitize_name(name)}.png", content)


def decode_preview(
    source: Any, preprocessing: Preprocessing, side_range: tuple[int, int] = _LONGER_SIDE_RANGE
) -> Image.Image | None:
    """Return the image or crop at its own aspect ratio, with its longer side in `side_range`. None if unreadable."""
    try:
        with open_image(get_image_source(source)) as (decoder, _):
            height, width = decoder.size
        if isinstance(source, ImageRegion):
            margin = DEFAULT_BOX_MARGIN if preprocessing.box_margin is None else preprocessing.box_margin
            left, top, right, bottom = compute_crop_window(source, (height, width), margin)
            height, width = bottom - top, right - left
    except UnreadableImageError:
        return None
    scale = np.clip(max(height, width), *side_range) / max(height, width)
    size = max(1, round(height * scale)), max(1, round(width * scale))
    (image,) = decode_images([source], replace(preprocessing, size=size))
    return None if image.pixels is None else Image.fromarray(image.pixels)


def _sanitize_name(text: str) -> str:
    """Keep letters and digits, and join them by hyphens, so that the text is part of a valid name on any system."""
    return "-".join(re.findall(r"\w+", text)).encode()[:_MAX_NAME_PART_BYTES].decode(errors="ignore")


def _create_file(path: Path, content: bytes) -> None:
    """Write `content` to the first free one of `name.ext`, `name-2.ext`, ..., unless one of them holds it already."""
    for number in itertools.count(1):
        candidate = path if number == 1 else path.with_stem(f"{path.stem}-{number}")
        try:
            with candidate.open("xb") as file:
                file.write(content)
                return
        except FileExistsError:
            if candidate.is_file() and candidate.stat().st_size == len(content) and candidate.read_bytes() == content:
                return
