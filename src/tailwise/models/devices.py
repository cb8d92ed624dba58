"""The device, numeric precision and process group of a training run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import nn

from tailwise.utils.errors import InputError
from tailwise.utils.parallel import get_core_count

CPU = torch.device("cpu")
_INT8_INSTRUCTIONS = ("avx512_vnni", "avx_vnni", "dot")
_CPU_BATCH_PIXELS = 200_000
"""The activations of a larger batch exceed the CPU's cache, which up to doubles the time per image."""
_GPU_BATCH_PIXELS = 64 * 224 * 224
_MAX_BATCH_SIZE = 4096
_WAIT_TIMEOUT = timedelta(days=7)


class DistributedContext:
    """This process's device, and its rank among the processes of `torchrun` or `accelerate launch`.

    With `join_job=False`, or outside such a job, it is rank 0 of 1.
    """

    def __init__(self, device: str, *, join_job: bool = True) -> None:
        self.device = _parse_device(device)
        self.rank, self.world_size = 0, 1
        # A single process does not use accelerate, whose state is shared with the caller's program.
        self._accelerator: Any = None
        if join_job and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            from accelerate import Accelerator

            self._accelerator = accelerator = Accelerator(cpu=self.device.type == "cpu", mixed_precision="no")
            self.rank, self.world_size = accelerator.process_index, accelerator.num_processes
            self.device = CPU if self.device.type == "cpu" else accelerator.device
        # The first allocation creates a CUDA context, so it must come after the rank's device is known.
        self.device = _check_device(self.device, device)
        has_instructions = self.all_gather(_has_cpu_instruction(*_INT8_INSTRUCTIONS))
        self.has_slow_int8 = self.device.type == "cpu" and not all(has_instructions)
        """Whether any rank computes on a CPU without int8 dot product instructions."""

    def wrap_model(self, model: nn.Module) -> nn.Module:
        """Return `model`, wrapped so that its gradients are averaged over the ranks."""
        return self._accelerator.prepare_model(model) if self._accelerator else model

    def all_gather[T](self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order. All ranks must call this."""
        values = [value] * self.world_size
        if self.world_size > 1:
            torch.distributed.all_gather_object(values, value, _get_cpu_process_group())
        return values

    def barrier(self) -> None:
        """Wait until all ranks have called this."""
        self.all_gather(None)

    @contextmanager
    def use_all_cores(self) -> Iterator[None]:
        """Lift the launcher's limit of one thread per rank, for work that one rank does while the others wait."""
        if self.world_size == 1 or os.environ.get("OMP_NUM_THREADS") != "1":
            yield
            return
        del os.environ["OMP_NUM_THREADS"]
        torch.set_num_threads(get_core_count())
        try:
            yield
        finally:
            os.environ["OMP_NUM_THREADS"] = "1"
            torch.set_num_threads(1)

    def autocast(self, enabled: bool = True) -> torch.autocast:
        """Return a context that computes in `half_dtype`, if the device has one."""
        dtype = self.half_dtype if enabled else None
        return torch.autocast(self.device.type, dtype or torch.bfloat16, enabled=dtype is not None)

    @property
    def half_dtype(self) -> torch.dtype | None:
        """The 16-bit type that the device supports natively. Emulated bfloat16 is slower than float32."""
        if self.device.type == "cuda":
            return torch.bfloat16 if torch.cuda.get_device_capability(self.device)[0] >= 8 else torch.float16
        return torch.bfloat16 if self.device.type == "cpu" and _has_cpu_instruction("avx512_bf16") else None

    def select_batch_size(self, input_size: tuple[int, int]) -> int:
        """Return the inference batch size on this device for images of `input_size` (height, width)."""
        pixel_count = _CPU_BATCH_PIXELS if self.device.type == "cpu" else _GPU_BATCH_PIXELS
        return min(max(1, round(pixel_count / (input_size[0] * input_size[1]))), _MAX_BATCH_SIZE)


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Compute float32 matrix products and convolutions on CUDA in full precision, as ONNX Runtime does on a CPU."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn.conv]  # type: ignore[attr-defined]
    previous = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        for backend, precision in zip(backends, previous, strict=True):
            backend.fp32_precision = precision


@contextmanager
def fork_random_state(*seeds: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed the generators of the CPU and of `device` from `seeds`, and restore the caller's state on exit."""
    seed = int(np.random.SeedSequence(seeds).generate_state(1)[0])
    devices = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(devices, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if devices:
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield


@cache
def _get_cpu_process_group() -> Any:
    """Return a gloo group with a long timeout. NCCL aborts after 10 minutes, and rank 0's export may take longer."""
    return torch.distributed.new_group(backend="gloo", timeout=_WAIT_TIMEOUT)


def _has_cpu_instruction(*names: str) -> bool:
    return any(torch.cpu.get_capabilities().get(name) for name in names)


def _parse_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.device(name)
    except RuntimeError as error:
        raise _create_device_error(name) from error


def _check_device(device: torch.device, name: str) -> torch.device:
    """Allocate on `device`, and return it with its index."""
    try:
        return torch.zeros(1, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise _create_device_error(name) from error


def _create_device_error(name: str) -> InputError:
    return InputError(f"device={name!r} cannot be used here. Try cpu, cuda, cuda:1 or mps.")
