"""The binary form of OLM."""

import pytest
import torch
import torch.nn.functional as F

from tailwise import OLMBinaryLoss, olm_binary_cross_entropy


@pytest.mark.parametrize("alpha", [1, 2.5])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(4,), (6, 4), (2, 3, 5, 4)])
def test_it_equals_pytorchs_loss_of_the_multiplied_outputs(alpha, reduction, shape):
    torch.manual_seed(0)
    outputs, target = torch.randn(shape), torch.rand(shape)
    options = {"weight": torch.rand(shape), "pos_weight": torch.rand(4), "reduction": reduction}
    expected = torch.nn.BCEWithLogitsLoss(**options)(alpha * outputs, target)
    assert torch.equal(OLMBinaryLoss(alpha, **options)(outputs, target), expected)
    assert torch.equal(olm_binary_cross_entropy(outputs, target, alpha, **options), expected)


@pytest.mark.parametrize(
    ("shape", "counts", "odds"),
    [
        ((5, 3), [10, 50, 0], [1 / 9, 1, 1]),
        ((2, 2, 4, 2), {1: 100, 0: 20}, [[[1 / 4]], [[1]]]),
        ((5, 4, 4), 10, 1 / 9),
        ((5,), torch.tensor(10), 1 / 9),
    ],
)
def test_counts_add_the_log_odds_along_the_label_axis(shape, counts, odds):
    torch.manual_seed(0)
    outputs, is_positive = torch.randn(shape), torch.rand(shape) < 0.3
    expected = F.binary_cross_entropy_with_logits(3 * outputs + torch.tensor(odds).log(), is_positive.float())
    options = {"positive_counts": counts, "sample_count": 100}
    torch.testing.assert_close(OLMBinaryLoss(3, **options)(outputs, is_positive), expected)
    torch.testing.assert_close(olm_binary_cross_entropy(outputs, is_positive, 3, **options), expected)


def test_large_half_precision_outputs_stay_finite_under_compile():
    outputs = torch.tensor([[3000, -3000]], dtype=torch.float16, requires_grad=True)
    criterion = OLMBinaryLoss(32, positive_counts=[1, 9], sample_count=10)
    loss = torch.compile(criterion, fullgraph=True, backend="eager")(outputs, torch.tensor([[0, 1]]))
    loss.backward()
    assert loss.isfinite() and outputs.grad.isfinite().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"positive_counts": [1]}, "go together"),
        ({"positive_counts": [9], "sample_count": 5}, "at least"),
        ({"alpha": 0}, "positive"),
    ],
)
def test_invalid_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        OLMBinaryLoss(**options)
