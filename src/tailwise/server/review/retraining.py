"""Retraining in a child process, which can be stopped and keeps torch out of the server.

Run as a module, this is that process. It prints one JSON object for each change of progress.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import tailwise
from tailwise.api.classifier import Classifier
from tailwise.api.record import read_record
from tailwise.artifacts.run_directory import RECORD
from tailwise.utils.errors import InputError
from tailwise.utils.terminal import observe_progress


def find_retraining_problem(classifier: Classifier) -> str | None:
    """Return why the run cannot be repeated from its record, or None if it can."""
    record = read_record(classifier)
    if RECORD not in classifier.manifest.files:
        return "This run is from before version 0.6, and does not record its data."
    if record.data is None or record.function_options:
        return "This run was trained from Python objects, which it does not record."
    return None


class RetrainingJob:
    """`train DATA --like RUN --corrections FILE`, into the first free one of the directories RUN-2, RUN-3, ..."""

    def __init__(self, classifier: Classifier, corrections_path: Path) -> None:
        record, run = read_record(classifier), classifier.directory.path.resolve()
        candidates = (run.with_name(f"{run.name}-{number}") for number in itertools.count(2))
        self.output_directory = next(path for path in candidates if not os.path.lexists(path))
        arguments = [record.resolve_path(str(record.data)), self.output_directory, run, corrections_path]
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *map(str, arguments)], stdout=subprocess.PIPE, stderr=self._log
        )

    def wait_for_run(self, report_progress: Callable[[str, float], object]) -> Classifier:
        """Pass on each stage's description and completed fraction, and return the new run."""
        with self._log, self._process as process:
            for line in process.stdout or ():
                if line.startswith(b'{"stage"'):
                    report_progress(*json.loads(line).values())
            if process.wait():
                self._log.seek(0)
                lines = self._log.read().decode(errors="replace").strip().splitlines()
                raise InputError(lines[-1] if lines and process.returncode > 0 else "Training was stopped.")
        return Classifier(self.output_directory)

    def stop_process(self) -> None:
        """End the child process, if it still runs."""
        self._process.terminate()


def _train_with_progress(data: str, out: str, like: str, corrections: str) -> None:
    def print_progress(stage: str, fraction: float) -> None:
        print(json.dumps({"stage": stage, "fraction": fraction}), flush=True)

    try:
        with observe_progress(print_progress):
            tailwise.train(data, out, like=like, corrections=corrections)
    except (InputError, OSError) as error:
        sys.exit(" ".join(str(error).splitlines()))


if __name__ == "__main__":
    _train_with_progress(*sys.argv[1:])
