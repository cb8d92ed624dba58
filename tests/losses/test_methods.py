"""One contract for every method in METHODS, and edge cases of the losses and the sampler."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Subset, TensorDataset

from tailwise import METHODS, ClassSampler, CosineHead, LongTailLoss, Method, mixup, remove_prior, tau_normalize

COUNTS = [310, 40, 17]
CLASS_SIZES = torch.tensor(COUNTS, dtype=torch.float64)
PRIOR = CLASS_SIZES / CLASS_SIZES.sum()
BETA = 1 - 1 / CLASS_SIZES.sum()
parametrize_methods = pytest.mark.parametrize("name", METHODS)


def compute_cross_entropy(z, k):
    return -z.log_softmax(0)[k]


def normalize_weights(weights):
    return weights / (weights * PRIOR).sum()


def compute_ldam_loss(o, k, alpha):
    return compute_cross_entropy(alpha * (o - F.one_hot(k, 3) * 0.5 * (17 / CLASS_SIZES) ** 0.25), k)


def compute_plain_loss(o, k, alpha):
    return compute_cross_entropy(alpha * o, k)


def compute_effective_weight(k):
    return normalize_weights((1 - BETA) / (1 - BETA**CLASS_SIZES))[k]


FORMULAS = {
    **dict.fromkeys(
        ("plain", "oversample", "undersample", "sqrt-sample", "deferred-resample", "mixup"), compute_plain_loss
    ),
    **dict.fromkeys(("logit-adjust-after", "retrain-classifier", "tau-norm"), compute_plain_loss),
    "reweight": lambda o, k, alpha: normalize_weights(1 / CLASS_SIZES)[k] * compute_cross_entropy(alpha * o, k),
    "effective-number": lambda o, k, alpha: compute_effective_weight(k) * compute_cross_entropy(alpha * o, k),
    "deferred-reweight": lambda o, k, alpha: compute_effective_weight(k) * compute_cross_entropy(alpha * o, k),
    "focal": lambda o, k, alpha: (1 - (alpha * o).softmax(0)[k]) ** 2 * compute_cross_entropy(alpha * o, k),
    "logit-adjust": lambda o, k, alpha: compute_cross_entropy(alpha * o + PRIOR.log(), k),
    "sqrt-logit-adjust": lambda o, k, alpha: compute_cross_entropy(alpha * o + PRIOR.log() / 2, k),
    "ldam": compute_ldam_loss,
    "ldam-drw": lambda o, k, alpha: compute_effective_weight(k) * compute_ldam_loss(o, k, alpha),
    "vector-scaling": lambda o, k, alpha: compute_cross_entropy(
        alpha * (CLASS_SIZES / 310) ** 0.3 * o + PRIOR.log(), k
    ),
}
SAMPLING_POWERS = {
    "oversample": 0,
    "undersample": 0,
    "deferred-resample": 0,
    "sqrt-sample": 0.5,
    "sqrt-logit-adjust": 0.5,
}


def build_last_epoch_loss(name, counts=COUNTS, **options):
    loss = LongTailLoss(name, counts, **options)
    loss.set_epoch(9, 10)
    return loss


def create_batch():
    return torch.randn(8, 3, generator=torch.Generator().manual_seed(0)).double(), torch.arange(8) % 3


@parametrize_methods
def test_default_fields_give_cross_entropy(name):
    outputs, target = create_batch()
    loss = build_last_epoch_loss(name, alpha=1, **vars(Method()))
    torch.testing.assert_close(loss(outputs, target), F.cross_entropy(outputs, target))


@parametrize_methods
def test_loss_matches_its_formula(name):
    outputs, target = create_batch()
    expected = torch.stack([FORMULAS[name](o, k, 2.5) for o, k in zip(outputs, target, strict=True)])
    torch.testing.assert_close(
        build_last_epoch_loss(name, alpha=2.5, reduction="none")(outputs, target), expected, rtol=1e-5, atol=1e-6
    )


@parametrize_methods
def test_sampler_matches_its_formula(name):
    labels = np.repeat(range(3), COUNTS)
    sampler = ClassSampler(labels, name)
    sampler.set_epoch(9, 10)
    draw_counts = np.bincount(labels[list(sampler)])
    weights = CLASS_SIZES.numpy() ** SAMPLING_POWERS.get(name, 1)
    assert draw_counts / draw_counts.sum() == pytest.approx(weights / weights.sum(), abs=0.005)
    assert draw_counts.sum() == len(sampler) == (3 * 17 if name == "undersample" else sum(COUNTS))


@parametrize_methods
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("counts", [[310, 17, 0], torch.tensor([310, 17, 0]), np.array([310.0, 17, 0])])
def test_loss_and_gradient_are_finite(name, dtype, counts):
    outputs = torch.tensor([[3000, -3000, 0], [-3000, 3000, 0], [0, 0, 0]], dtype=dtype, requires_grad=True)
    loss = build_last_epoch_loss(name, counts, alpha=32)(outputs, torch.tensor([0, 0, 1]))
    loss.backward()
    assert loss.isfinite() and outputs.grad.isfinite().all()


@parametrize_methods
def test_buffers_follow_the_device_and_gradients_accumulate(name):
    outputs, target = create_batch()
    loss = build_last_epoch_loss(name)
    accumulated = (loss(outputs.requires_grad_()[:4], target[:4]) + loss(outputs[4:], target[4:])) / 2
    torch.testing.assert_close(
        *(torch.autograd.grad(value, outputs)[0] for value in (accumulated, loss(outputs, target)))
    )
    assert loss.to("meta")(outputs.to("meta"), target.to("meta")).device.type == "meta"


def test_removing_the_prior_never_predicts_an_empty_class():
    assert remove_prior(torch.tensor([[2.0, 0.0, -1.0]]), [310, 17, 0]).argmax() != 2
    probabilities = remove_prior(torch.tensor([[0.8, 0.2]]).log(), [0.9, 0.1]).softmax(1)
    assert probabilities[0].tolist() == pytest.approx([0.308, 0.692], abs=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_focal_has_a_finite_gradient_at_probability_one(dtype):
    outputs = torch.tensor([[100, -100]] * 2, dtype=dtype, requires_grad=True)
    LongTailLoss("focal", focal_gamma=0.5)(outputs, torch.tensor([0, 1])).backward()
    assert outputs.grad.isfinite().all()


def test_focal_takes_its_probability_from_the_unweighted_loss():
    loss = LongTailLoss("focal", weight=[1, 3], alpha=1, reduction="none")
    assert loss(torch.zeros(1, 2), torch.tensor([1])).item() == pytest.approx(0.5199, abs=1e-4)


def test_an_example_is_weighted_by_its_true_class_alone():
    loss = LongTailLoss("reweight", weight=[1, 99], label_smoothing=0.1)
    outputs = torch.tensor([[0.95, 0.05]]).log().requires_grad_()
    assert torch.autograd.grad(loss(outputs, torch.tensor([0])), outputs)[0].abs().max() < 1e-6
    single = LongTailLoss("reweight", weight=[1, 3])
    assert single(torch.zeros(1, 2), torch.tensor([1])) == pytest.approx(
        3 * single(torch.zeros(1, 2), torch.tensor([0]))
    )


def test_effective_numbers_differ_on_large_counts():
    weight = LongTailLoss("effective-number", [900_000, 700_000, 60_000]).weight
    assert weight[2] > 5 * weight[0]


def test_a_sampler_counts_a_nested_subset():
    dataset = TensorDataset(torch.zeros(100), torch.tensor([0] * 50 + [1] * 50))
    subset = Subset(Subset(dataset, range(40, 100)), range(12))
    sampler = ClassSampler(subset)
    assert sampler.class_counts.tolist() == [10, 2]
    assert Counter(int(subset[index][1]) for index in sampler) == {0: 6, 1: 6}


def test_ranks_get_equal_lengths_and_distinct_indices():
    first, second = (ClassSampler([0] * 91 + [1] * 10, num_replicas=2, rank=rank) for rank in (0, 1))
    draws = [tuple(first), tuple(second), tuple(first)]
    assert {len(draw) for draw in draws} == {len(first)} == {51}
    assert len(set(draws)) == 3


@pytest.mark.parametrize("epochs", [2, 3, 4, 10, 200])
def test_deferred_methods_activate_by_the_last_epoch(epochs):
    labels = np.array([0] * 90 + [1] * 10)
    sampler, loss = ClassSampler(labels, "deferred-resample"), LongTailLoss("deferred-reweight", [90, 10])
    observed = []
    for epoch in (0, epochs - 1):
        sampler.set_epoch(epoch, epochs)
        loss.set_epoch(epoch, epochs)
        observed.append((labels[list(sampler)].sum(), loss(torch.zeros(1, 2), torch.tensor([1])).item()))
    assert [rare_count for rare_count, _ in observed] == [10, 50]
    assert observed[1][1] > 3 * observed[0][1]


def test_mixup_uses_one_ratio_for_inputs_and_losses():
    torch.manual_seed(0)
    target, outputs = torch.arange(3), torch.randn(3, 3)
    mixed, compute_loss = mixup(torch.eye(3), target, F.cross_entropy, 2.0)
    assert mixed.max() < 1
    torch.testing.assert_close(compute_loss(outputs), F.cross_entropy(outputs, mixed))


def test_tau_normalisation_and_the_cosine_head():
    layer, head, inputs = nn.Linear(4, 3), CosineHead(4, 3), torch.randn(5, 4)
    norms = layer.weight.norm(dim=1)
    tau_normalize(layer, 0.5)
    torch.testing.assert_close(layer.weight.norm(dim=1), norms**0.5)
    torch.testing.assert_close(head(inputs), F.cosine_similarity(inputs[:, None], head.weight, dim=2))


@parametrize_methods
@pytest.mark.parametrize("unlabelled", [-1, -100])
def test_sampler_skips_and_counts_unlabelled_examples(name, unlabelled):
    labels = torch.tensor([unlabelled, 0, 0, 0, unlabelled, 1, 0, unlabelled])
    sampler = ClassSampler(TensorDataset(torch.zeros(8), labels), name)
    sampler.set_epoch(9, 10)
    assert (sampler.class_counts.tolist(), sampler.unlabelled_count) == ([4, 1], 3)
    assert set(labels[list(sampler)].tolist()) == {0, 1}
    assert len(sampler) == (2 if name == "undersample" else 5)


@pytest.mark.parametrize(("labels", "message"), [([-1, -100], "all 2 values"), ([0, -7], "got -7"), (["a"], "'a'")])
def test_sampler_rejects_invalid_labels(labels, message):
    with pytest.raises(ValueError, match=message):
        ClassSampler(labels)


def test_sampler_reads_a_series_by_position():
    labels = pd.Series([0, 0, 0, 1], index=[3, 2, 1, 0])
    assert list(ClassSampler(labels)).count(3) == 2
