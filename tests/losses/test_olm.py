"""OLMLoss and olm_cross_entropy, and the paper's formulas as property tests."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import run_python
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn

from tailwise import OLMLoss, fold, multiply_output, olm_cross_entropy

alphas = st.floats(1.01, 8)
output_rows = st.lists(st.floats(-2, 2), min_size=2, max_size=30).map(
    lambda row: torch.tensor([row], dtype=torch.float64)
)
CLASS_ZERO = torch.tensor([0])


@pytest.mark.parametrize("alpha", [1, 2.5])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(6, 4), (2, 4, 3, 5), (4,)])
@pytest.mark.parametrize("is_soft", [False, True])
def test_loss_equals_cross_entropy_of_the_multiplied_outputs(alpha, reduction, shape, is_soft):
    torch.manual_seed(0)
    logits, axis = torch.randn(shape), min(1, len(shape) - 1)
    target = torch.randn(shape).softmax(axis) if is_soft else torch.randn(shape).argmax(axis)
    options = {"weight": torch.rand(4), "reduction": reduction, "label_smoothing": 0.1}
    options |= {} if is_soft or len(shape) == 1 else {"ignore_index": 2}
    expected = F.cross_entropy(alpha * logits, target, **options)
    assert torch.equal(olm_cross_entropy(logits, target, alpha=alpha, **options), expected)
    assert torch.equal(OLMLoss(alpha=alpha, **options)(logits, target), expected)


def test_alpha_does_not_multiply_the_prior():
    logits, target = torch.randn(5, 3), torch.tensor([0, 1, 2, 2, 1])
    expected = F.cross_entropy(3 * logits + torch.tensor([0.7, 0.2, 0.1]).log(), target)
    torch.testing.assert_close(OLMLoss(3, class_counts=[70, 20, 10])(logits, target), expected)
    torch.testing.assert_close(olm_cross_entropy(logits, target, 3, class_counts=[70, 20, 10]), expected)


def test_an_empty_class_and_large_half_precision_outputs_stay_finite():
    logits = torch.tensor([[3000, -3000, 0], [-3000, 3000, 0]], dtype=torch.float16, requires_grad=True)
    loss = OLMLoss(32, class_counts=[310, 17, 0], weight=[1, 2, 3])(logits, torch.tensor([1, 2]))
    loss.backward()
    assert loss.isfinite() and logits.grad.isfinite().all()


def test_loss_works_under_autocast_and_compile():
    layer, inputs, target = nn.Linear(4, 3), torch.randn(5, 4), torch.tensor([0, 1, 2, 2, 1])
    criterion = OLMLoss(2, class_counts=[5, 3, 1])
    expected = criterion(layer(inputs), target)
    with torch.autocast("cpu", torch.bfloat16):
        assert criterion(layer(inputs), target).item() == pytest.approx(expected.item(), rel=0.03)
    for loss in (criterion, lambda o, t: olm_cross_entropy(o, t, 2.0, class_counts=[5, 3, 1])):
        compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(compiled(layer(inputs), target), expected)


@pytest.mark.parametrize("alpha", [0, -1, math.nan, math.inf, "2", None, True])
def test_invalid_alpha_is_rejected(alpha):
    for apply_alpha in (
        OLMLoss,
        lambda a: olm_cross_entropy(torch.zeros(1, 2), CLASS_ZERO, a),
        lambda a: multiply_output(nn.Linear(1, 2), a),
    ):
        with pytest.raises(ValueError, match="positive finite"):
            apply_alpha(alpha)


@given(output_rows, alphas)
def test_the_gradient_has_the_papers_formula(o, alpha):
    (gradient,) = torch.autograd.grad(olm_cross_entropy(o.requires_grad_(), CLASS_ZERO, alpha), o)
    torch.testing.assert_close(gradient, alpha * ((alpha * o).softmax(1) - F.one_hot(CLASS_ZERO, o.shape[1])))


@given(st.floats(1e-4, 0.99), st.floats(1e-3, 0.009))
def test_log_x_over_one_minus_x_is_increasing(x, step):
    def compute_ratio(p):
        return -olm_cross_entropy(torch.tensor([[p, 1 - p]], dtype=torch.float64).log(), CLASS_ZERO, 1).item() / (1 - p)

    assert compute_ratio(x) < compute_ratio(x + step)


@given(output_rows, st.floats(1.01, 4))
def test_the_appendix_inequality_and_the_decreasing_loss_ratio(o, alpha):
    o[0, 0] += 1.5
    plain, multiplied = (olm_cross_entropy(o.requires_grad_(), CLASS_ZERO, a) for a in (1, alpha))
    p_1, p_alpha = (-plain).exp().item(), (-multiplied).exp().item()
    assume(p_1 < p_alpha - 1e-9)
    assert alpha * (1 - p_alpha) * math.log(p_1) < (1 - p_1) * math.log(p_alpha)
    assert torch.autograd.grad(multiplied / plain, o)[0][0, 0] < 0


@given(st.integers(0, 1000), alphas)
def test_the_predicted_class_does_not_depend_on_alpha(seed, alpha):
    torch.manual_seed(seed)
    model, inputs = nn.Linear(5, 7), torch.randn(20, 5)
    assert torch.equal(multiply_output(model, alpha)(inputs).argmax(1), model(inputs).argmax(1))


@given(st.integers(0, 1000), st.floats(1.01, 4))
def test_under_sgd_alpha_is_a_change_of_variables(seed, alpha):
    torch.manual_seed(seed)
    olm_model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)).double()
    plain = fold(multiply_output(olm_model, alpha))
    inputs, target = torch.randn(16, 4).double(), torch.randint(3, (16,))
    for model, criterion, factor in ((olm_model, OLMLoss(alpha), 1), (plain, nn.CrossEntropyLoss(), alpha**2)):
        head_group = {"params": model[2].parameters(), "lr": 0.02 * factor, "weight_decay": 0.01 / factor}
        optimizer = torch.optim.SGD([{"params": model[0].parameters()}, head_group], 0.02, 0.9, weight_decay=0.01)
        for _ in range(8):
            optimizer.zero_grad()
            criterion(model(inputs), target).backward()
            optimizer.step()
    torch.testing.assert_close(alpha * olm_model(inputs), plain(inputs))


def test_the_loss_imports_no_large_dependency_but_torch():
    loaded = run_python("-c", "import sys, tailwise; tailwise.OLMLoss(); tailwise.fold; print(*sys.modules)").split()
    assert "torch" in loaded
    assert not {"timm", "sklearn", "scipy", "onnxruntime", "PIL", "pydantic", "rich", "pyarrow"} & set(loaded)
