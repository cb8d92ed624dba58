"""Statistics of an image's pixels that change with the camera, the focus and the lighting."""

from itertools import batched

import numpy as np

STATISTICS = {
    "brightness": ("darker", "brighter"),
    "highlights": ("darker in the highlights", "brighter in the highlights"),
    "shadows": ("darker in the shadows", "brighter in the shadows"),
    "contrast": ("lower in contrast", "higher in contrast"),
    "sharpness": ("more blurred", "sharper or noisier"),
    "noise": ("smoother", "noisier"),
    "red cast": ("greener in colour", "redder in colour"),
    "blue cast": ("yellower in colour", "bluer in colour"),
    "saturation": ("less saturated in colour", "more saturated in colour"),
    "edge orientation": ("rotated, or blurred by motion",) * 2,
    "vertical gradient": ("framed or lit differently",) * 2,
    "horizontal gradient": ("framed or lit differently",) * 2,
    "centre brightness": ("framed or lit differently",) * 2,
}
"""The columns of `compute_image_statistics`, each with the description of a lower and of a higher value."""
_BATCH_PIXELS = 100_000
_SAMPLED_LINE_COUNT = 48
"""Rows and columns are subsampled to about this many, so that the time hardly depends on the image size."""
_EPSILON = 0.1
"""In grey levels."""


def compute_image_statistics(pixels: np.ndarray, row_indices: np.ndarray | None = None) -> np.ndarray:
    """Return float32 (images, statistics) for uint8 `pixels`, (images, height, width, 3), or for some of its rows."""
    indices = np.arange(len(pixels)) if row_indices is None else row_indices
    batch_size = _BATCH_PIXELS // (pixels.shape[1] * pixels.shape[2]) + 1
    batches = [_compute_batch_statistics(pixels[list(batch)]) for batch in batched(indices, batch_size)]
    return np.concatenate([np.empty((0, len(STATISTICS))), *batches], dtype=np.float32)


def _compute_batch_statistics(pixels: np.ndarray) -> np.ndarray:
    if min(pixels.shape[1:3]) < 5:  # Too small for the differences below.
        pixels = pixels.repeat(5, 1).repeat(5, 2)
    row_step, column_step = (max(1, length // _SAMPLED_LINE_COUNT) for length in pixels.shape[1:3])
    red, green, blue = np.moveaxis(pixels[:, ::row_step, ::column_step], 3, 0).astype(np.float32, order="C")
    grey = (red + 2 * green + blue) / 4
    brightness, contrast = grey.mean((1, 2)), grey.std((1, 2)) + _EPSILON
    shadows, highlights = _compute_quantiles(grey, (0.02, 0.98))
    chroma = np.maximum(np.maximum(red, green), blue) - np.minimum(np.minimum(red, green), blue)
    colours = [values.mean((1, 2)) / (brightness + 1) for values in (red - green, blue - (red + green) / 2, chroma)]

    # Second differences of the green band, along whole rows and whole columns.
    lines = [pixels[:, ::row_step, :, 1].astype(np.float32), pixels[:, :, ::column_step, 1].mT.astype(np.float32)]
    fine, coarse = ([_compute_curvature(values, step) for values in lines] for step in (1, 2))
    fine_means, coarse_means = (
        np.array([values.mean((1, 2)) for values in pair]) + _EPSILON for pair in (fine, coarse)
    )
    sharpness = np.log(fine_means / coarse_means).mean(0)
    noise = np.mean([np.log1p(values).mean((1, 2)) for values in fine], 0)

    rows, columns = (np.linspace(-1, 1, length, dtype=np.float32) for length in grey.shape[1:])
    patterns = (rows[:, None], columns, -(rows[:, None] ** 2) - columns**2)
    layout = [((grey - brightness[:, None, None]) * pattern).mean((1, 2)) / contrast for pattern in patterns]
    orientation = np.log(coarse_means[0] / coarse_means[1])
    return np.column_stack(
        [brightness, highlights, shadows, contrast, sharpness, noise, *colours, orientation, *layout]
    )


def _compute_quantiles(images: np.ndarray, fractions: tuple[float, ...]) -> np.ndarray:
    """Return (fractions, images)."""
    values = np.sort(images.reshape(len(images), -1))
    return values[:, [int(fraction * values.shape[1]) for fraction in fractions]].T


def _compute_curvature(lines: np.ndarray, step: int) -> np.ndarray:
    return np.abs(lines[..., 2 * step :] + lines[..., : -2 * step] - 2 * lines[..., step:-step])
