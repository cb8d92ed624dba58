"""Heat maps by occlusion, for a graph that gives none, and drawing a heat map over its image."""

from collections.abc import Callable
from itertools import pairwise, product

import numpy as np
from PIL import Image

_OCCLUSION_GRID_SIZE = 7
_COLOR_STOPS = np.array([(120, 20, 160, 0), (220, 40, 70, 90), (255, 140, 20, 150), (255, 250, 120, 190)])
"""RGBA from cold to hot. Lightness rises throughout, so the order is readable without colour vision."""
_MIN_OVERLAY_SIDE = 224


def compute_occlusion_heatmaps(compute_logits: Callable[[np.ndarray], np.ndarray], pixels: np.ndarray) -> np.ndarray:
    """Return (classes, 7, 7): how far each logit falls when a cell of `pixels` takes the image's mean colour."""
    row_ranges, column_ranges = (
        list(pairwise(np.linspace(0, side, _OCCLUSION_GRID_SIZE + 1).round().astype(int))) for side in pixels.shape[:2]
    )
    logits, fill, drops = compute_logits(pixels[None])[0], pixels.mean((0, 1)).round(), []
    for (top, bottom), (left, right) in product(row_ranges, column_ranges):
        occluded = pixels.copy()
        occluded[top:bottom, left:right] = fill
        drops.append(logits - compute_logits(occluded[None])[0])
    return np.stack(drops, 1).reshape(-1, _OCCLUSION_GRID_SIZE, _OCCLUSION_GRID_SIZE)


def overlay_heatmap(image: Image.Image, heatmap: np.ndarray) -> Image.Image:
    """Return `image` in RGB under `heatmap` (rows, columns), coloured from its median to its maximum.

    An image under 224 pixels on its longer side is enlarged first.
    """
    factor = max(1, _MIN_OVERLAY_SIDE // max(image.size))
    image = image.convert("RGB").resize((image.width * factor, image.height * factor), Image.Resampling.NEAREST)
    excess = np.maximum(heatmap.astype(np.float32) - np.median(heatmap), 0)
    levels = Image.fromarray((255 * excess / max(excess.max(), 1e-12)).round().astype(np.uint8))
    levels = levels.resize(image.size, Image.Resampling.BICUBIC)
    positions = np.linspace(0, 255, len(_COLOR_STOPS))
    palette = np.column_stack([np.interp(np.arange(256), positions, channel) for channel in _COLOR_STOPS.T])
    levels.putpalette(palette.round().astype(np.uint8).tobytes(), "RGBA")
    colors = levels.convert("RGBA")
    image.paste(colors, mask=colors)
    return image
