"""Execution of batches of runs, in this process or in worker processes."""

import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from joblib.externals.loky import ProcessPoolExecutor

from tailwise.study.results import RunResult, save_result
from tailwise.study.runner import TaskRunner
from tailwise.study.search import RunSpec
from tailwise.utils.parallel import get_core_count


class Batch(NamedTuple):
    """Runs of one task that one worker trains, by their keys."""

    runner: TaskRunner
    runs: dict[str, RunSpec]


type BatchSelector = Callable[[set[str]], Batch | None]
"""Selects the next batch, given the keys of the runs in progress."""

_worker_runners: dict[str, TaskRunner] = {}


def execute_batches(select_batch: BatchSelector, run_directory: Path, worker_count: int) -> Iterator[list[RunResult]]:
    """Train batches until none is left, and yield the results of each. A worker saves its results itself."""
    if worker_count == 1:
        while batch := select_batch(set()):
            yield _train_batch(batch.runner, list(batch.runs.values()), run_directory)
        return
    with ExitStack() as stack:
        pixel_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        thread_count = str(max(1, get_core_count() // worker_count))
        # Unlike multiprocessing, loky serializes a user's lambdas and does not re-execute the main script.
        executors = [
            ProcessPoolExecutor(
                1, initializer=_exit_with_parent, initargs=(os.getpid(),), env={"OMP_NUM_THREADS": thread_count}
            )
            for _ in range(worker_count)
        ]
        for executor in executors:
            stack.callback(executor.shutdown, kill_workers=True)
        in_progress: dict[int, tuple[Future[list[RunResult]], Batch]] = {}
        while True:
            for index in (index for index in range(worker_count) if index not in in_progress):
                if not (batch := select_batch({key for _, other in in_progress.values() for key in other.runs})):
                    break
                in_progress[index] = (
                    _submit_batch(executors[index], index, batch, run_directory, pixel_directory),
                    batch,
                )
            if not in_progress:
                return
            wait([future for future, _ in in_progress.values()], return_when=FIRST_COMPLETED)
            for index in [index for index, (future, _) in in_progress.items() if future.done()]:
                yield in_progress.pop(index)[0].result()


def _submit_batch(
    executor: ProcessPoolExecutor, worker_index: int, batch: Batch, run_directory: Path, pixel_directory: Path
) -> Future[list[RunResult]]:
    """Send a batch to a worker. The pixels go through one file per data set, which every worker memory-maps."""
    runner, task = batch.runner, batch.runner.task
    pixel_path = pixel_directory / f"{id(runner.splits.train.inputs)}.npy"
    if not pixel_path.exists():
        np.save(pixel_path, runner.splits.train.inputs)
    if runner.context.device.type == "cuda" and task.device in ("auto", "cuda"):
        task = replace(task, device=f"cuda:{worker_index % torch.cuda.device_count()}")
    arguments = (task, runner.splits.replace_pixels(np.empty(0)), runner.losses, runner.models)
    return executor.submit(_train_in_worker, arguments, pixel_path, list(batch.runs.values()), run_directory)


def _train_in_worker(arguments: tuple, pixel_path: Path, runs: list[RunSpec], run_directory: Path) -> list[RunResult]:
    task, splits, losses, models = arguments
    if task.name not in _worker_runners:
        splits = splits.replace_pixels(np.load(pixel_path, mmap_mode="r"))
        _worker_runners[task.name] = TaskRunner(task, splits, losses, models)
    return _train_batch(_worker_runners[task.name], runs, run_directory)


def _train_batch(runner: TaskRunner, runs: list[RunSpec], run_directory: Path) -> list[RunResult]:
    results = runner.train_runs(runs, run_directory)
    for result in results:
        save_result(result, run_directory)
    return results


def _exit_with_parent(parent_id: int) -> None:
    """Exit this worker when its parent is killed, which would otherwise leave it holding its device."""

    def poll_parent() -> None:
        while os.getppid() == parent_id:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=poll_parent, daemon=True).start()
