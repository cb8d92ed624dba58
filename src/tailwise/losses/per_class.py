"""Validation and broadcasting of per-class values: class counts and class weights."""

from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from tailwise.utils.errors import InputError, format_truncated_list

type PerClassValues = Tensor | Sequence[float] | Mapping[int, float] | Any
"""One number per class: a sequence in class index order, or a mapping or pandas Series keyed by class index."""


def convert_per_class_values(values: PerClassValues, parameter: str) -> Tensor:
    """Convert per-class values to a float32 tensor of shape (C,). Errors name `parameter`."""
    values = _order_by_class_index(values, parameter)
    try:
        tensor = values.detach().float() if isinstance(values, Tensor) else torch.tensor(values).float()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{parameter} must be numbers in class index order, got {values!r:.80}.") from error
    if tensor.ndim != 1 or not len(tensor):
        raise InputError(f"{parameter} must have shape (classes,), got {tuple(tensor.shape)}.")
    if not torch.compiler.is_compiling() and not ((tensor.isfinite() & (tensor >= 0)).all() and tensor.sum() > 0):
        listed = format_truncated_list(tensor.tolist())
        raise InputError(f"{parameter} must be finite, non-negative and not all zero, got {listed}.")
    return tensor


def _order_by_class_index(values: Any, parameter: str) -> PerClassValues:
    """Convert a mapping or pandas Series to a list in class index order. Other sequences are returned unchanged."""
    if isinstance(values, Tensor | list | tuple):
        return values
    # Both come from value_counts(), whose rows are in frequency order or in no order.
    if hasattr(values, "columns") or type(values).__module__.startswith("polars"):
        raise InputError(
            f"{parameter} cannot be a DataFrame or a polars Series, whose row order need not be the class order. "
            "Pass a dict from class index to value, such as dict(labels.value_counts().iter_rows()) in polars."
        )
    if not hasattr(values, "items"):
        return values
    items = list(values.items())
    # Counter(tensor) has one key per element, because tensors hash by identity.
    if not all(isinstance(key, Real) and float(key).is_integer() and float(key) >= 0 for key, _ in items):
        keys = format_truncated_list(repr(key) for key, _ in items)
        raise InputError(
            f"The keys of {parameter} must be class indices (integers from 0), got {keys}. "
            "Key it by class index, or pass a list in class index order."
        )
    key_counts = Counter(int(key) for key, _ in items)
    if invalid := [index for index in range(len(items)) if key_counts[index] != 1]:
        raise InputError(
            f"{parameter} must have exactly one entry for each class index from 0, got the keys "
            f"{format_truncated_list(sorted(key_counts.elements()), 10)}. Class {invalid[0]} has "
            f"{key_counts[invalid[0]]} entries. A class without examples has the count 0."
        )
    return [value for _, value in sorted(items, key=lambda item: item[0])]


def replace_zero_counts(counts: Tensor) -> Tensor:
    """Replace zero counts with the maximum count, so that no method favours a class without examples."""
    return torch.where(counts > 0, counts, counts.max())


def compute_log_prior(class_counts: PerClassValues) -> Tensor:
    """Compute the log class frequencies, shape (C,). An empty class gets the value of the largest class."""
    counts = convert_per_class_values(class_counts, "class_counts")
    return (replace_zero_counts(counts) / counts.sum()).log()


def broadcast_to_outputs(values: Tensor, outputs: Tensor) -> Tensor:
    """Reshape per-class values (C,) to broadcast over outputs of shape (C,), (N, C) or (N, C, ...)."""
    class_count = outputs.shape[1 if outputs.ndim > 1 else 0]
    if len(values) != class_count:
        raise InputError(f"The model has {class_count} outputs, but class_counts or weight has {len(values)} entries.")
    return values.to(outputs).view(-1, *[1] * (outputs.ndim - 2))


def upcast_half_precision(outputs: Tensor) -> Tensor:
    """Convert float16 and bfloat16 to float32, so that multiplication by α cannot overflow."""
    return outputs.float() if outputs.dtype in (torch.float16, torch.bfloat16) else outputs
