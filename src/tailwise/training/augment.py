"""Augmentation of whole batches on the training device, with independent random draws for each image."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from tailwise.config.recipe import Recipe
from tailwise.losses.stages import Criterion, build_mixup_loss


def augment_batch(pixels: Tensor, recipe: Recipe, sort_flips: bool = False) -> tuple[Tensor, Tensor]:
    """Return augmented float pixels (N, height, width, 3), and the 0/1 mask (N, recipe.mirrors) of their flips.

    `sort_flips` puts equal flips next to each other, so that most images are mixed with one of the same mask.
    """
    count, height, width, _ = pixels.shape
    device = pixels.device
    flip_mask = torch.rand(count, recipe.mirrors, device=device) < (0 if recipe.flip == "never" else 0.5)
    if sort_flips:
        flip_mask = flip_mask[(flip_mask * 2 ** torch.arange(recipe.mirrors, device=device)).sum(1).argsort()]
    max_shift = round(recipe.shift * min(height, width))
    shifts = torch.randint(-max_shift, max_shift + 1, (2, count, 1), device=device)
    rows, columns = (torch.arange(height, device=device) + shifts[0], torch.arange(width, device=device) + shifts[1])
    columns = torch.where(flip_mask[:, :1], columns.flip(1), columns)
    if recipe.mirrors > 1:
        rows = torch.where(flip_mask[:, 1:], rows.flip(1), rows)
    clamped_rows, clamped_columns = rows.clamp(0, height - 1), columns.clamp(0, width - 1)
    # One gather shifts, pads and flips.
    row_offsets = (torch.arange(count, device=device)[:, None] * height + clamped_rows) * width
    source_indices = row_offsets[:, :, None] + clamped_columns[:, None]
    images = pixels.reshape(-1, 3).index_select(0, source_indices.flatten()).view(pixels.shape).float()
    if recipe.padding == "black":
        images *= ((rows == clamped_rows)[:, :, None] & (columns == clamped_columns)[:, None])[..., None]
    if recipe.warp:
        images[::2] = _apply_random_affine(images[::2], recipe.warp)
    if recipe.saturation:
        saturation = 1 + recipe.saturation * torch.randn(count, 1, 1, 1, device=device)
        images = torch.lerp(images.mean(3, keepdim=True), images, saturation)
    if recipe.jitter:
        contrast, brightness = recipe.jitter * torch.randn(2, count, 1, 1, 1, device=device)
        images = images * (1 + contrast) + (48 * brightness - 128 * contrast)
    return images, flip_mask.float()


def apply_cutmix(images: Tensor, labels: Tensor, criterion: Criterion) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """As `mixup`, but a box of each image (N, height, width, 3) is copied from the previous one (Yun et al., 2019)."""
    area, *center = torch.rand(3).tolist()
    box = [
        slice(round(length * max(middle - area**0.5 / 2, 0)), round(length * (middle + area**0.5 / 2)))
        for length, middle in zip(images.shape[1:3], center, strict=True)
    ]
    mixed = images.clone()
    mixed[:, *box] = pasted = images[:, *box].roll(1, 0)
    return mixed, build_mixup_loss(criterion, labels, 1 - pasted.numel() / images.numel())


def _apply_random_affine(images: Tensor, magnitude: float) -> Tensor:
    """Rotate by up to `magnitude` radians, and scale by a log factor of up to `magnitude`."""
    count, height, width, _ = images.shape
    angle, log_scale, log_aspect = magnitude * (2 * torch.rand(3, count, device=images.device) - 1)
    x_scale, y_scale = log_scale.exp(), (log_scale + log_aspect / 2).exp()
    sine, cosine = angle.sin(), angle.cos()
    entries = (x_scale * cosine, -sine * height / width, sine * width / height, y_scale * cosine)
    matrices = F.pad(torch.stack(entries, 1).view(count, 2, 2), (0, 1))
    grid = F.affine_grid(matrices, [count, 3, height, width], align_corners=False)
    warped = F.grid_sample(images.permute(0, 3, 1, 2), grid, padding_mode="reflection", align_corners=False)
    return warped.permute(0, 2, 3, 1)
