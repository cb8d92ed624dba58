"""Kill `train` at 20 seeded times across the modes, resume it, and compare with an uninterrupted run.

python benchmarks/kill_and_resume.py
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

MODES = {
    "scratch": (7, "--model fast-cnn-tiny --epochs 40 --method deferred-resample"),
    "frozen": (7, "--mode frozen --image-size 42"),
    "finetune": (6, "--mode finetune --model test_resnet.r160_in1k --image-size 32 --epochs 12"),
}
"""The number of kills and the options of each mode."""


def start_training(root, name, options):
    """Start `train`, and return its process once the run directory exists. Before that there is nothing to resume."""
    command = [sys.executable, "-m", "tailwise", "train", root / "data", "--out", root / name, *options.split()]
    environment = os.environ | {"TAILWISE_CACHE_DIR": str(root / f"{name}-cache")}
    process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None and not (root / name).exists():
        time.sleep(0.01)
    return process


def count_mismatches(root):
    """Run all trials in the directory `root`, and return how many resumed runs differ from the uninterrupted one."""
    values, labels = load_digits(return_X_y=True)
    for digit, count in enumerate((170, 100, 40, 15)):
        (class_directory := root / "data" / str(digit)).mkdir(parents=True)
        for index, row in enumerate(values[labels == digit][:count]):
            Image.fromarray((row.reshape(8, 8) * 15).astype(np.uint8)).save(class_directory / f"{index}.png")
    generator, mismatch_count = random.Random(0), 0
    for mode, (kill_count, options) in MODES.items():
        reference = start_training(root, mode, options)
        start_time = time.monotonic()
        assert reference.wait() == 0
        seconds = time.monotonic() - start_time
        for index in range(kill_count):
            name, delay = f"{mode}-{index}", seconds * (index + generator.random()) / kill_count
            process = start_training(root, name, options)
            time.sleep(delay)
            process.kill()
            process.wait()
            is_same = start_training(root, name, f"{options} --resume").wait() == 0 and all(
                (root / name / file).read_bytes() == (root / mode / file).read_bytes()
                for file in ("model.safetensors", "model.json")
            )
            mismatch_count += not is_same
            outcome = "same" if is_same else "DIFFERENT"
            print(f"{mode:9} killed at {delay:4.1f} of {seconds:.1f} s: {outcome}", flush=True)
    return mismatch_count


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        sys.exit(count_mismatches(Path(directory)))
