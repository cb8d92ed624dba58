"""Batch augmentation."""

import pytest
import torch
import torch.nn.functional as F
from training_helpers import create_photo_crops

from tailwise.config.recipe import Recipe
from tailwise.training.augment import apply_cutmix, augment_batch


@pytest.mark.parametrize("seed", range(5))
def test_cutmix_weights_the_losses_by_pixel_fraction(seed):
    torch.manual_seed(seed)
    labels, outputs = torch.arange(3), torch.randn(3, 3)
    mixed, compute_loss = apply_cutmix(torch.eye(3)[:, None, None].expand(3, 9, 14, 3), labels, F.cross_entropy)
    torch.testing.assert_close(compute_loss(outputs), F.cross_entropy(outputs, mixed.mean((1, 2))))


def test_each_image_is_flipped_as_its_mask_says():
    torch.manual_seed(0)
    pixels = torch.tensor(create_photo_crops(24, 9, 0))
    images, flip_mask = augment_batch(pixels, Recipe(mirrors=2))
    assert len(flip_mask.unique(dim=0)) == 4
    for image, original, (horizontal, vertical) in zip(images, pixels.float(), flip_mask.int().tolist(), strict=True):
        assert torch.equal(image, original.flip([1] * horizontal + [0] * vertical))


def test_warping_preserves_the_center_and_saturation_preserves_grey():
    torch.manual_seed(0)
    pixels = torch.zeros(16, 21, 41, 3, dtype=torch.uint8)
    pixels[:, 7:14, 14:27] = 200
    images = augment_batch(pixels, Recipe(warp=0.2, saturation=0.3))[0]
    torch.testing.assert_close(images[:, 10, 20], torch.full((16, 3), 200.0))
    assert ((images - pixels).abs().amax((1, 2, 3)) > 1).tolist() == [True, False] * 8
