import csv
import io
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

ROOT = Path(__file__).parent.parent
FAST_CNN_OPTIONS = {"model": "fast-cnn-tiny", "epochs": 8, "recipe": {"batch_size": 32}}
LENET_OPTIONS = {"model": "lenet", "epochs": 2}


@cache
def load_all_digits():
    from sklearn.datasets import load_digits

    values, labels = load_digits(return_X_y=True)
    return (values.reshape(-1, 8, 8) * 255 / 16).astype(np.uint8), labels


def load_digit_images(digit, count, skip=0):
    images, labels = load_all_digits()
    return images[labels == digit][skip : skip + count]


def load_digit_pairs(*counts):
    """Images and labels, with this many of the digits 0, 1, ..."""
    images = np.concatenate([load_digit_images(digit, count) for digit, count in enumerate(counts)])
    return images, np.repeat(np.arange(len(counts)), counts)


def save_image(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    return path


def write_digit_directories(root, classes, skip=0):
    """`classes` maps a directory's name to a digit and a count."""
    for name, (digit, count) in classes.items():
        for index, image in enumerate(load_digit_images(digit, count, skip)):
            save_image(root / name / f"{digit}-{skip + index}.png", image)
    return root


@cache
def load_photo():
    from sklearn.datasets import load_sample_image

    return Image.fromarray(load_sample_image("china.jpg")).resize((96, 64))


def parse_csv_rows(text):
    return list(csv.DictReader(io.StringIO(text)))


def have_same_weights(first, second):
    first, second = (load_file(Path(run) / "model.safetensors") for run in (first, second))
    return first.keys() == second.keys() and all(np.array_equal(first[name], second[name]) for name in first)


def run_python(*arguments, cwd=None, **environment):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", env=os.environ | environment, cwd=cwd)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def find_real_set(name):
    path = Path(os.environ.get("TAILWISE_TEST_DATA", ROOT.parent / "shared" / "data")) / name
    if not path.exists():
        pytest.skip(f"the real set {name} is not here: set TAILWISE_TEST_DATA")
    return path
