"""When `train` may write to a run directory, and what it may resume there."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tailwise.api.classifier import Classifier
from tailwise.artifacts.run_directory import RunDirectory
from tailwise.config.run import RunOptions
from tailwise.config.train import TrainConfig, describe_option_value
from tailwise.data import cache
from tailwise.data.audit import AuditedDataset
from tailwise.models.devices import DistributedContext
from tailwise.training.loop import DivergenceError
from tailwise.utils.errors import InputError
from tailwise.utils.files import write_text

_FINGERPRINT_FILE = "fingerprint"


def compute_run_fingerprint(dataset: AuditedDataset, config: TrainConfig, added_names: set[str]) -> str:
    """Hash everything that determines the weights: not the test split, and not the device."""
    images = [
        (header.digest, sample.label, sample.uncertain_labels, sample.split, sample.group, sample.name in added_names)
        for sample, header in zip(dataset.samples, dataset.headers, strict=True)
        if sample.split != "test"
    ]
    options = {name: describe_option_value(value) for name, value in vars(config).items() if name != "device"}
    return cache.compute_key(images, options, dataset.preprocessing)


def check_can_start(directory: RunDirectory, options: RunOptions) -> None:
    """Raise `InputError` if training would replace a user's file, or a run that `options` do not give up."""
    directory.check_no_foreign_files()
    if options.resume or options.overwrite:
        return
    if directory.has_model:
        raise InputError(f"{directory.path} already holds a model. Choose another --out, or add --overwrite.")
    if any(directory.checkpoint_directory.glob("*.safetensors")):
        raise InputError(f"{directory.path} holds an unfinished run. Add --resume, or --overwrite to start again.")


def is_finished_run(directory: RunDirectory, fingerprint: str, options: RunOptions) -> bool:
    """Return whether --resume finds its own run finished. Raise `InputError` if it finds another run."""
    checkpoint_fingerprint = _read_checkpoint_fingerprint(directory)
    if not options.resume or options.overwrite or checkpoint_fingerprint == fingerprint:
        return False
    if directory.has_model and Classifier(directory.path).manifest.fingerprint == fingerprint:
        return True
    if directory.has_model or checkpoint_fingerprint:
        raise InputError(
            f"The run in {directory.path} was started with other data or settings, so it cannot be resumed. "
            "Repeat its command exactly, or add --overwrite to start again."
        )
    return False


@contextmanager
def open_checkpoint_directory(
    directory: RunDirectory, fingerprint: str, options: RunOptions, context: DistributedContext
) -> Iterator[Path]:
    """Lock the run directory and yield its checkpoint directory, which remains if the block is interrupted."""
    with ExitStack() as stack:
        context.barrier()  # Every process has checked the directory before rank 0 changes it.
        if context.rank == 0:
            stack.enter_context(directory.acquire_lock())
            check_can_start(directory, options)  # Another run may have finished since the first check.
            if not options.resume or _read_checkpoint_fingerprint(directory) != fingerprint:
                shutil.rmtree(directory.checkpoint_directory, ignore_errors=True)
            write_text(directory.checkpoint_directory / _FINGERPRINT_FILE, fingerprint)
        context.barrier()
        try:
            yield directory.checkpoint_directory
        except DivergenceError:  # A resumed run would diverge again.
            shutil.rmtree(directory.checkpoint_directory, ignore_errors=True)
            raise
        if context.rank == 0:
            shutil.rmtree(directory.checkpoint_directory)


def _read_checkpoint_fingerprint(directory: RunDirectory) -> str | None:
    with suppress(FileNotFoundError):
        return (directory.checkpoint_directory / _FINGERPRINT_FILE).read_text("utf-8", "replace")
    return None
