"""multiply_output and fold."""

import copy
from functools import partial

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models import get_model

from tailwise import CosineHead, fold, multiply_output

create_timm_model = partial(timm.create_model, num_classes=5)
MODELS = {
    "sequential": lambda: nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 5)),
    "torchvision": partial(get_model, "mobilenet_v3_small", num_classes=5),
    "convolutional head": partial(get_model, "squeezenet1_1", num_classes=5),
    "timm cnn": partial(create_timm_model, "test_resnet"),
    "timm transformer": partial(create_timm_model, "test_vit", img_size=32),
    "subclass of Linear": partial(create_timm_model, "mobilenetv3_small_050"),
    "mean of two heads": partial(create_timm_model, "deit_tiny_distilled_patch16_224", img_size=32, depth=1),
    "two nested heads": partial(create_timm_model, "repvit_m0_9", depth=(1, 1, 1, 1)),
    "one head per branch": partial(create_timm_model, "crossvit_tiny_240", img_size=48, depth=[[1, 1, 0]]),
}


class CustomModel(nn.Module):
    def __init__(self, forward_function):
        super().__init__()
        self.first, self.second = nn.Linear(2, 2), nn.Linear(2, 2)
        self.forward_function = forward_function

    def forward(self, inputs):
        return self.forward_function(self, inputs)


class SoftCappedLinear(nn.Linear):
    def forward(self, inputs):
        return 30 * torch.tanh(F.linear(inputs, self.weight, self.bias) / 30)


@pytest.mark.parametrize("name", MODELS)
def test_multiply_output_and_fold_on_library_models(name):
    model, inputs = MODELS[name]().eval(), torch.randn(2, 3, *[48 if "branch" in name else 32] * 2)
    original = model(inputs)
    assert_close = partial(torch.testing.assert_close, rtol=0, atol=1e-4 * original.abs().max().item())
    multiplied = multiply_output(model, 3)
    folded = fold(multiplied)
    assert list(multiplied.state_dict()) == list(model.state_dict())
    for variant in (multiplied, copy.deepcopy(multiplied), folded):
        assert_close(variant(inputs), 3 * original)
    reloaded = MODELS[name]().eval()
    reloaded.load_state_dict(folded.state_dict())
    assert_close(reloaded(inputs), 3 * original)
    assert_close(multiply_output(multiplied, 2)(inputs), 2 * original)
    assert torch.equal(model(inputs), original)


@pytest.mark.parametrize(
    "forward_function",
    [
        lambda model, x: model.first(model.second(x)),
        lambda model, x: 0.5 * model.first(x) + x.softmax(1) * model.second(x),
        lambda model, x: model.first(x) * model.second(x),
        lambda model, x: model.first(x) / model.second(x).exp(),
    ],
)
def test_fold_follows_the_data_flow(forward_function):
    model, inputs = CustomModel(forward_function), torch.randn(4, 2)
    torch.testing.assert_close(fold(multiply_output(model, 3))(inputs), 3 * model(inputs))


def test_fold_scales_every_class_output_of_a_mapping():
    model = CustomModel(lambda model, x: {"out": model.first(x), "aux": model.second(x), "features": x})
    multiplied, inputs = multiply_output(model, 3), torch.randn(4, 2)
    torch.testing.assert_close(fold(multiplied)(inputs), multiplied(inputs))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Sequential(nn.Linear(2, 2), nn.LogSoftmax(1)), "LogSoftmax"),
        (nn.Sequential(CosineHead(2, 2)), "CosineHead, is not linear"),
        (SoftCappedLinear(2, 2), "SoftCappedLinear, is not linear"),
        (nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))), "not linear"),
        (CustomModel(lambda model, x: model.first(x) + 1), "type int"),
        (CustomModel(lambda model, x: model.first(x) + x), "comes from"),
        (CustomModel(lambda model, x: model.first(model.first(x))), "more than once"),
        (CustomModel(lambda model, x: (y := model.first(x)) * y), "also an input of mul"),
        (CustomModel(lambda model, x: (y := model.first(x)) + model.second(y)), "also an input of second"),
        (CustomModel(lambda model, x: {"scores": model.first(x)}), "none of the keys"),
    ],
)
def test_fold_rejects_outputs_that_are_not_proportional_to_the_weights(model, message):
    with pytest.raises(ValueError, match=message):
        fold(multiply_output(model, 2))


def test_fold_rejects_a_model_without_alpha():
    with pytest.raises(ValueError, match="multiply_output"):
        fold(nn.Linear(2, 2))
