"""Tailwise against the multi-label probe: seconds to train, and mean average precision and macro F1 on the test part.

python benchmarks/multilabel.py DATA --out DIRECTORY

DATA holds circuit-boards/labels.csv and coffee-leaf/symptoms.csv. Each system trains on the training rows alone.
"""

import argparse
import io
from pathlib import Path

import pandas as pd
from sklearn.metrics import average_precision_score, f1_score
from timing import run_python, run_tailwise

TABLES = {"circuit-boards": "labels.csv", "coffee-leaf": "symptoms.csv"}
PROBE = Path(__file__).parent / "peers" / "multilabel_probe.py"


def read_splits(path):
    """Return the training and the test rows, with absolute paths, and the same rows as columns of 0 and 1."""
    table = pd.read_csv(path, dtype=str, keep_default_na=False)
    table["image"], splits = [str(path.parent.absolute() / name) for name in table["image"]], table.pop("split")
    targets = table["labels"].str.get_dummies(";") if "labels" in table else table.drop(columns="image").astype(int)
    targets = table[["image"]].join(targets.drop(columns="", errors="ignore"))
    return {split: (table[splits == split], targets[splits == split]) for split in ("train", "test")}


def measure_system(system, table_path, prefix):
    splits = read_splits(table_path)
    test_targets = splits["test"][1]
    train_path = f"{prefix}-train.csv"
    splits["train"][system == "probe"].to_csv(train_path, index=False)
    if system == "probe":
        test_targets.to_csv(f"{prefix}-test.csv", index=False)
        trained = run_python(PROBE, "train", train_path, f"{prefix}.npz")
        predicted = run_python(PROBE, "predict", f"{prefix}-test.csv", f"{prefix}.npz")
    else:
        trained = run_tailwise("train", train_path, "--images", table_path.parent, "--out", prefix, "--overwrite")
        predicted = run_tailwise("predict", prefix, *test_targets["image"])
    rows, targets = (
        pd.read_csv(io.StringIO(predicted.output), keep_default_na=False),
        test_targets.drop(columns="image"),
    )
    decisions = [[name in labels.split(";") for name in targets] for labels in rows["labels"]]
    return {
        "mean_average_precision": 100 * average_precision_score(targets, rows[[f"p_{name}" for name in targets]]),
        "macro_f1": 100 * f1_score(targets, decisions, average="macro"),
        "train_s": trained.seconds,
        "predict_s": predicted.seconds,
        "peak_gb": trained.peak_gb,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--systems", nargs="+", choices=["probe", "tailwise"], default=["probe", "tailwise"])
    parser.add_argument("--sets", nargs="+", choices=TABLES, default=TABLES)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.sets:
        for system in options.systems:
            result = measure_system(system, options.data / name / TABLES[name], options.out / f"{system}-{name}")
            print(f"{system:9} {name:15}", *(f"{key} {value:6.1f}" for key, value in result.items()), flush=True)
