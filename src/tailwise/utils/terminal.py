"""Logging and progress bars. Both write to standard error, so that standard output holds results alone."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

_LOG_INTERVAL_SECONDS = 20
_CONTROL_CHARACTERS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_is_suppressed = ContextVar("is_suppressed", default=False)
_progress_observer = ContextVar[Callable[[str, float], object] | None]("progress_observer", default=None)


def create_console(*, stderr: bool = False) -> Console:
    """Return a Rich console that interprets no markup in what it prints."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def escape_control_characters(text: object) -> str:
    """Replace control characters other than newline with escape sequences that a terminal shows as text."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], str(text))


def log_message(text: str) -> None:
    """Print a line to standard error, unless logging is suppressed."""
    if _is_logging_enabled():
        log_warning(text)


def log_warning(text: str) -> None:
    """Print a line to standard error, also where logging is suppressed."""
    create_console(stderr=True).print(escape_control_characters(text), soft_wrap=True)


@contextmanager
def suppress_logging(enabled: bool = True) -> Iterator[None]:
    """Hide messages and progress bars inside the block, if `enabled`."""
    token = _is_suppressed.set(enabled or _is_suppressed.get())
    try:
        yield
    finally:
        _is_suppressed.reset(token)


@contextmanager
def observe_progress(observer: Callable[[str, float], object]) -> Iterator[None]:
    """Inside the block, call `observer` with the description and completed fraction of each progress bar's step."""
    token = _progress_observer.set(observer)
    try:
        yield
    finally:
        _progress_observer.reset(token)


@contextmanager
def track_progress(description: str, total: float, completed: int = 0) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances a progress bar. Without a terminal, progress is logged periodically."""
    console = create_console(stderr=True)
    is_interactive = console.is_terminal or console.is_jupyter
    columns = (TextColumn(description, markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    is_shown = is_interactive and _is_logging_enabled()
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=not is_shown)
    task_id = bar.add_task(description, total=total, completed=completed)
    last_log_time = monotonic()

    def advance_progress(amount: float) -> None:
        nonlocal last_log_time
        bar.advance(task_id, amount)
        if (observer := _progress_observer.get()) and _is_logging_enabled():
            observer(description, bar.tasks[0].percentage / 100)
        if not is_interactive and monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
            last_log_time, task = monotonic(), bar.tasks[0]
            remaining = (task.elapsed or 0) * max(0, total - task.completed) / (task.completed - completed or 1)
            log_message(f"{description}: {task.percentage:.0f}%, about {format_duration(remaining)} left")

    bar.start()
    try:
        yield advance_progress
    finally:
        if is_shown:
            bar.stop()


def format_duration(seconds: float) -> str:
    """Format a duration in seconds, minutes or hours."""
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def is_main_process() -> bool:
    """Return whether this process has rank 0, or runs alone."""
    return os.environ.get("RANK", "0") == "0"


def _is_logging_enabled() -> bool:
    return is_main_process() and not _is_suppressed.get()
