import numpy as np
import pytest
import torch
from training_helpers import DEVICES, create_digit_examples

from tailwise.training.batches import BatchLoader


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("max_resident_bytes", [0, 10**6])
def test_batches_are_the_requested_examples_whether_resident_or_streamed(device, max_resident_bytes):
    random = np.random.default_rng(0)
    examples = create_digit_examples(12, 9, 4)[random.permutation(25)[:17]]
    batches = np.array_split(random.integers(17, size=40), 3)
    expected = [(examples.gather_inputs(indices), examples.labels[indices]) for indices in batches]
    loader = BatchLoader(examples, torch.empty(0, device=device).device, max_resident_bytes)
    if max_resident_bytes:
        examples.inputs[:] = 0  # Resident examples are not read again.
    for actual_batch, expected_batch in zip(loader.iter_batches(batches), expected, strict=True):
        for actual, values in zip(actual_batch, expected_batch, strict=True):
            assert actual.device.type == device and np.array_equal(actual.cpu(), values)
