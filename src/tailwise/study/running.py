"""The entry point of a study: schedule the missing runs, and write the rows, tables and plots."""

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tailwise.data.audit import AuditedDataset
from tailwise.models.devices import DistributedContext
from tailwise.study.markup import escape_markdown, format_latex, format_markdown
from tailwise.study.results import ROWS_FILE_NAME, RunResult, RunRow, load_results, save_result, write_rows
from tailwise.study.runner import Factories, TaskRunner, create_train_config
from tailwise.study.search import ArmState, RunSpec, compute_arm_states
from tailwise.study.spec import read_study
from tailwise.study.splits import TaskSplits, load_splits
from tailwise.study.statistics import group_rows
from tailwise.study.tables import LEGEND, build_tables
from tailwise.study.workers import Batch, execute_batches
from tailwise.utils.errors import InputError
from tailwise.utils.files import encode_text
from tailwise.utils.outputs import write_protected
from tailwise.utils.parallel import get_core_count
from tailwise.utils.terminal import format_duration, log_message, track_progress

_MIN_PARALLEL_SECONDS = 60
"""A shorter study runs in this process by default, because a worker takes several seconds to start."""
_ROW_WRITE_INTERVAL_SECONDS = 10

type Results = dict[str, RunResult]


def run_study(
    study: str | Path | Mapping[str, Any],
    out: str | Path,
    *,
    data: str | Path | None = None,
    full: bool = False,
    dry_run: bool = False,
    workers: int | None = None,
    losses: Factories | None = None,
    models: Factories | None = None,
) -> list[dict[str, Any]]:
    """Tune every arm of a study on validation data with the first seed, and repeat its best point with the others.

    Args:
        study: The name of a shipped study, the path of a TOML file, or a dict of the same content.
        out: The output directory. Runs that are finished there, or listed in its runs.csv, are not repeated.
        data: The directory that the study's paths are relative to. The default is the file's directory.
        full: Whether to apply the study's `full` tables.
        dry_run: Whether to stop after logging the number of runs and their estimated duration.
        workers: The number of worker processes. The default is one per GPU, or without a GPU one per core.
        losses: Maps a name to a function from the class counts to a loss, which receives α·o and the labels.
        models: Maps a name to a function from the class count to a module. Finished runs are identified by the
            names in `losses` and `models`, so rename an entry when you change it.

    Returns:
        The rows of runs.csv.
    """
    if workers is not None and (not isinstance(workers, int) or workers < 1):
        raise InputError(f"workers must be a positive integer, got {workers!r}.")
    output_directory, losses, models = Path(out).expanduser(), losses or {}, models or {}
    if output_directory.exists() and not output_directory.is_dir():
        raise InputError(f"out must be a directory, but {output_directory} is a file.")
    rows_path, run_directory = output_directory / ROWS_FILE_NAME, output_directory / "runs"
    tasks = read_study(study, Path(data) if data else None, full, list(losses), list(models))
    job = DistributedContext(tasks[0].device)
    if job.world_size > 1:
        tasks = [replace(task, device=str(job.device)) for task in tasks]
    datasets: dict[str, AuditedDataset] = {}
    splits = (_broadcast_splits(job, load_splits(task, create_train_config(task, models), datasets)) for task in tasks)
    runners = [TaskRunner(*arguments, losses, models) for arguments in zip(tasks, splits, strict=True)]
    results = _gather_results(job, load_results(rows_path, run_directory))
    run_counts = [_count_remaining_runs(runner, results) for runner in runners]
    seconds = sum(
        count * runner.estimate_run_seconds() for runner, count in zip(runners, run_counts, strict=True) if count
    )
    worker_count = workers or _select_worker_count(job, seconds)
    duration = format_duration(seconds / worker_count / job.world_size)
    log_message(f"{sum(run_counts):,} runs are left, which will take about {duration}. Widening a grid adds runs.")
    if dry_run:
        return []

    # runs.csv is about to be rewritten, and it may be the only copy of runs that this study no longer lists.
    for key in results.keys() - {row.key for row in _build_rows(runners, results)}:
        if not (run_directory / f"{key}.json").exists():
            save_result(results[key], run_directory)
    last_write_time = time.monotonic()
    with track_progress("Study", sum(run_counts)) as advance_progress:
        for finished_count in _execute_runs(runners, results, job, run_directory, worker_count):
            advance_progress(finished_count * job.world_size)
            if job.rank == 0 and time.monotonic() - last_write_time > _ROW_WRITE_INTERVAL_SECONDS:
                write_rows(rows_path, _build_rows(runners, results))
                last_write_time = time.monotonic()
    rows = _build_rows(runners, results)
    if job.rank == 0:
        write_rows(rows_path, rows)
        write_report(rows, output_directory)
    job.barrier()
    return [vars(row) for row in rows]


def write_report(rows: list[RunRow], output_directory: Path) -> None:
    """Write results.md, results.tex and the plots."""
    from tailwise.study.plots import PLOTS, render_plot  # Imported late, because matplotlib is slow to import.

    tasks = group_rows(rows)
    tables = build_tables(tasks)
    sections = (f"### {escape_markdown(table.title)}\n\n{format_markdown(table)}" for table in tables)
    write_protected(output_directory / "results.md", encode_text("\n".join([LEGEND + "\n", *sections])))
    write_protected(output_directory / "results.tex", encode_text("\n".join(map(format_latex, tables))))
    for name in PLOTS:
        write_protected(output_directory / f"{name}.png", render_plot(name, tasks))


def _select_worker_count(job: DistributedContext, seconds: float) -> int:
    if job.world_size > 1 or seconds < _MIN_PARALLEL_SECONDS:
        return 1
    return {"cuda": torch.cuda.device_count(), "cpu": get_core_count()}.get(job.device.type, 1)


def _broadcast_splits(job: DistributedContext, splits: TaskSplits) -> TaskSplits:
    """Give every rank the splits of rank 0. Rounding on another CPU can change which images are near-duplicates."""
    pixels = splits.train.inputs
    shapes, candidates = zip(*job.all_gather((pixels.shape, splits.replace_pixels(np.empty(0)))), strict=True)
    if len(set(shapes)) > 1:
        raise InputError(f"Every rank must read the same images, got pixel arrays of the shapes {shapes}.")
    return candidates[0].replace_pixels(pixels)


def _gather_results(job: DistributedContext, results: Results) -> Results:
    """Merge the results of all ranks, which need not share a file system."""
    return {key: result for rank_results in job.all_gather(results) for key, result in rank_results.items()}


def _execute_runs(
    runners: list[TaskRunner], results: Results, job: DistributedContext, run_directory: Path, worker_count: int
) -> Iterator[int]:
    """Train until no run is pending. Add each batch to `results`, and yield its size.

    Under torchrun, each round divides the pending runs among the ranks, and ends with an exchange of results.
    """
    while pending_keys := list({key: None for runner in runners for key in _list_pending_runs(runner, results)}):
        assigned_keys = set(pending_keys[job.rank :: job.world_size]) if job.world_size > 1 else None
        select_batch = partial(_select_batch, runners, results, assigned_keys)
        for finished in execute_batches(select_batch, run_directory, worker_count):
            results |= {result.key: result for result in finished}
            yield len(finished)
        results |= _gather_results(job, results)


def _select_batch(
    runners: list[TaskRunner], results: Results, assigned_keys: set[str] | None, started_keys: set[str]
) -> Batch | None:
    """Select pending runs of the first task that has any, so that tasks finish in the order of the study file."""
    for runner in runners:
        pending = _list_pending_runs(runner, results)
        keys = [key for key in pending if key not in started_keys and (assigned_keys is None or key in assigned_keys)]
        if keys:
            batch_size = runner.get_max_batch_size(pending[keys[0]].method)
            keys = [key for key in keys if runner.get_max_batch_size(pending[key].method) == batch_size]
            return Batch(runner, {key: pending[key] for key in keys[:batch_size]})
    return None


def _compute_states(runner: TaskRunner, results: Results) -> list[ArmState]:
    def get_validation_loss(run: RunSpec) -> float | None:
        result = results.get(runner.compute_key(run))
        if result is None:
            return None
        return (
            math.inf if result.validation_loss is None or math.isnan(result.validation_loss) else result.validation_loss
        )

    return compute_arm_states(runner.task, runner.arms, get_validation_loss)


def _list_pending_runs(runner: TaskRunner, results: Results) -> dict[str, RunSpec]:
    """Return, by key, the unfinished runs that do not depend on another unfinished run."""
    runs = (run for state in _compute_states(runner, results) for run in (*state.trials, *state.selected_runs))
    return {key: run for run in runs if (key := runner.compute_key(run)) not in results}


def _count_remaining_runs(runner: TaskRunner, results: Results) -> int:
    """Count the pending runs, and the further seeds of each arm that is still being tuned."""
    untuned_arm_count = sum(not state.selected_runs for state in _compute_states(runner, results))
    return len(_list_pending_runs(runner, results)) + untuned_arm_count * (len(runner.task.seeds) - 1)


def _build_rows(runners: list[TaskRunner], results: Results) -> list[RunRow]:
    """Build one row per arm and finished run. An arm's runs are marked as chosen once all its seeds are finished."""
    rows = []
    for runner in runners:
        for state in _compute_states(runner, results):
            is_finished = all(runner.compute_key(run) in results for run in state.selected_runs)
            for run in (*state.trials, *(run for run in state.selected_runs if run not in state.trials)):
                if result := results.get(runner.compute_key(run)):
                    is_chosen = is_finished and run in state.selected_runs
                    rows.append(RunRow(**vars(runner.describe_run(run, state, is_chosen)), **vars(result)))
    return rows
