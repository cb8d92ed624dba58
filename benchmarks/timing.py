"""Wall time and peak memory of a subprocess."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil


@dataclass
class ProcessMeasurement:
    """The wall time, peak memory and standard output of a process."""

    seconds: float
    peak_gb: float
    """Resident memory, excluding memory-mapped files."""
    output: str


def run_python(*arguments, cache=None):
    """Run Python with these arguments. Tailwise's cache is `cache`, or else a new, empty one."""
    with tempfile.TemporaryDirectory() as empty_cache, tempfile.TemporaryFile("w+", encoding="utf-8") as output:
        environment = os.environ | {"TAILWISE_CACHE_DIR": str(cache or empty_cache)}
        start, peak_bytes = time.perf_counter(), 0
        process = psutil.Popen([sys.executable, *map(str, arguments)], stdout=output, env=environment)
        while process.poll() is None:
            with suppress(psutil.Error):
                memory = process.memory_info()
                peak_bytes = max(peak_bytes, memory.rss - getattr(memory, "shared", 0))
            time.sleep(0.02)
        seconds = time.perf_counter() - start
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, arguments)
        output.seek(0)
        return ProcessMeasurement(seconds, peak_bytes / 1e9, output.read())


def run_tailwise(*arguments, cache=None):
    """Run the command line with these arguments."""
    return run_python("-m", "tailwise", *arguments, cache=cache)
