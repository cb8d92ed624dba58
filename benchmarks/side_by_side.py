"""Tailwise against its peers on the three real sets: seconds, memory and balanced test accuracy.

python benchmarks/side_by_side.py DATA --out DIRECTORY

DATA holds coffee-leaf, clothing and infrared-solar, or the --sets that you name, each with train and test.
Results are saved in DIRECTORY, and saved ones are not measured again. Download the weights first, and run
nothing else meanwhile.
"""

import argparse
import csv
import io
import json
from pathlib import Path

from PIL import Image
from sklearn.metrics import balanced_accuracy_score
from timing import run_python, run_tailwise

REAL_SETS = ("coffee-leaf", "clothing", "infrared-solar")
SMALL_IMAGE_SIZES = {"probe": 112, "fastai": 64}
"""The peers' input size for images of up to 64 pixels per side. It is 224 for all others."""
PEERS = {"probe": ("probe.py", "npz"), "fastai": ("fastai_recipe.py", "safetensors")}
SEED_OPTIONS = {"tailwise": (), "seed-1": ("--seed", 1), "seed-2": ("--seed", 2)}
"""Only the accuracy of further seeds is reported, so they share the first seed's cache."""
TAILWISE_OPTIONS = SEED_OPTIONS | {
    "high": ("--effort", "high"),
    "frozen": ("--mode", "frozen"),
    "adapt": ("--mode", "adapt"),
}


def select_peer_image_size(peer, data_directory):
    return SMALL_IMAGE_SIZES[peer] if max(Image.open(next(data_directory.glob("train/*/*"))).size) <= 64 else 224


def measure_system(system, data_directory, output_path, device):
    """Train and predict with one system, and return its accuracy, times and peak memory."""
    if system in PEERS:
        script, suffix = PEERS[system]
        script, options = (
            Path(__file__).parent / "peers" / script,
            (select_peer_image_size(system, data_directory), f"{output_path}.{suffix}"),
        )
        trained = run_python(script, "train", data_directory / "train", *options)
        predicted = run_python(script, "predict", data_directory / "test", *options)
    else:
        cache = output_path.parent / f"cache-{data_directory.name}" if system in SEED_OPTIONS else None
        trained = run_tailwise(
            "train",
            data_directory / "train",
            "--out",
            output_path,
            "--overwrite",
            *TAILWISE_OPTIONS[system],
            cache=cache,
        )
        predicted = run_tailwise("predict", output_path, data_directory / "test", "--device", device)
    output_path.with_suffix(".csv").write_text(predicted.output, "utf-8")
    rows = list(csv.DictReader(io.StringIO(predicted.output)))
    true_labels, labels = [Path(row["path"]).parent.name for row in rows], [row["label"] for row in rows]
    return {
        "balanced_accuracy": 100 * balanced_accuracy_score(true_labels, labels),
        "train_s": trained.seconds,
        "predict_s": predicted.seconds,
        "peak_gb": trained.peak_gb,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument(
        "--systems", nargs="+", choices=[*PEERS, *TAILWISE_OPTIONS], default=[*PEERS, *TAILWISE_OPTIONS]
    )
    parser.add_argument("--sets", nargs="+", default=REAL_SETS)
    parser.add_argument("--device", default="cpu", help="For `predict`. Training uses a GPU if there is one.")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.sets:  # Set by set, so that the times in a ratio are minutes apart.
        for system in options.systems:
            path = options.out / f"{system}-{name}.json"
            if not path.exists():
                path.write_text(
                    json.dumps(measure_system(system, options.data / name, path.with_suffix(""), options.device))
                )
            formatted = "  ".join(f"{key} {value:6.1f}" for key, value in json.loads(path.read_text()).items())
            print(f"{system:9} {name:15} {formatted}", flush=True)
