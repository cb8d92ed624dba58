"""Per-position features of timm models, from which their heat maps are computed."""

import pytest
import timm
import torch

from tailwise.models.feature_maps import compute_feature_map, find_feature_map_size


@pytest.mark.parametrize(
    ("architecture", "options", "expected_size"),
    [
        ("test_resnet", {}, (2, 4)),
        ("test_convnext", {}, (2, 4)),
        ("test_vit", {"img_size": (64, 128)}, (4, 8)),
        ("swin_tiny_patch4_window7_224", {"img_size": (64, 128), "depths": (1, 1), "num_heads": (3, 6)}, (8, 16)),
    ],
)
def test_the_map_changes_most_where_the_image_does(architecture, options, expected_size):
    torch.manual_seed(0)
    body, images = timm.create_model(architecture, num_classes=0, **options).eval(), torch.zeros(2, 3, 64, 128)
    images[1, :, 4:12, -28:-20] = 5
    assert find_feature_map_size(body, (64, 128)) == expected_size
    with torch.no_grad():
        features, feature_map = compute_feature_map(body, images)
        torch.testing.assert_close(features, body(images))
    row, column = divmod(int((feature_map[1] - feature_map[0]).norm(dim=2).argmax()), expected_size[1])
    assert row < expected_size[0] / 2 and column >= expected_size[1] * 3 / 4


def test_a_module_without_a_feature_map_has_no_size():
    assert find_feature_map_size(torch.nn.Flatten(), (8, 8)) is None
