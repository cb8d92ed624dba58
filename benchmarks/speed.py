"""Timings beyond side_by_side.py, each beside its peer. With no names, all run but the long ones named cifar.

python benchmarks/speed.py DATA RUNS [NAME...]

DATA holds the real sets. RUNS is the output directory of side_by_side.py.
"""

import json
import shutil
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
from PIL import Image
from pyarrow.parquet import read_metadata, read_table, write_table
from side_by_side import REAL_SETS, select_peer_image_size
from timing import run_python, run_tailwise

PEER_DIRECTORY = Path(__file__).parent / "peers"


def measure_loss(data_directory, runs_directory, temporary_directory):
    """Time the forward and backward pass of each loss."""
    import torch

    import tailwise

    outputs, labels = torch.randn(128, 100, requires_grad=True), torch.randint(100, (128,))
    losses = {"cross-entropy": torch.nn.CrossEntropyLoss(), "OLMLoss": tailwise.OLMLoss(2.0)}
    losses["with counts"] = tailwise.OLMLoss(2.0, class_counts=range(1, 101))
    for name, criterion in losses.items():
        seconds = min(
            timeit.repeat(lambda criterion=criterion: criterion(outputs, labels).backward(), number=500, repeat=9)
        )
        yield f"{name}: {seconds / 500 * 1e6:.0f} µs"


def measure_resnet32(data_directory, runs_directory, temporary_directory, batches=12):
    """Measure ResNet-32 training throughput against the standard loop."""
    from tailwise.study.runner import TaskRunner, create_train_config
    from tailwise.study.spec import read_study
    from tailwise.study.splits import load_splits

    path = next((data_directory / "cifar100-lt").rglob("train*.parquet"))
    standard_rate = float(run_python(PEER_DIRECTORY / "standard_loop.py", path, batches).output)
    yield f"standard loop: {standard_rate:.0f} images/s"
    entry = {"path": str(data_directory / "cifar100-lt"), "model": "resnet32", "test_per_class": 1}
    (task,) = read_study({"data": [entry]}, None, False, [], [])
    runner = TaskRunner(task, load_splits(task, create_train_config(task, {}), {}), {}, {})
    yield f"tailwise: {runner.measure_throughput(batches):.0f} images/s"


def find_cifar_splits(data_directory):
    return [next((data_directory / "cifar100-lt").rglob(f"{split}*.parquet")) for split in ("train", "test")]


def measure_cifar(data_directory, runs_directory, temporary_directory, effort="normal"):
    """Time and score training from scratch on CIFAR-100-LT."""
    train, test = find_cifar_splits(data_directory)
    images = read_metadata(train).num_rows
    rate = float(run_python(PEER_DIRECTORY / "standard_loop.py", train, images // 128 - 2).output)
    yield f"standard recipe: {rate:.0f} images/s over one epoch, so {200 * images / rate:.0f} s for 200"
    measurement = run_tailwise(
        "train", train, "--out", temporary_directory / "run", "--mode", "scratch", "--effort", effort
    )
    scores = json.loads(run_tailwise("evaluate", temporary_directory / "run", test, "--json").output)
    accuracy = scores["balanced_accuracy"]
    yield f"tailwise: {measurement.seconds:.0f} s, {measurement.peak_gb:.1f} GB, {accuracy:.1%} on the test split"


def measure_cifar_high(data_directory, runs_directory, temporary_directory):
    """Run `measure_cifar` at high effort."""
    return measure_cifar(data_directory, runs_directory, temporary_directory, "high")


def measure_cifar_pretrained(data_directory, runs_directory, temporary_directory, images_per_class=20):
    """Time `--effort high` on CIFAR-100-LT, and score it on each class's first test images."""
    train, test = find_cifar_splits(data_directory)
    sample, run = temporary_directory / "test.parquet", temporary_directory / "run"
    labels = (table := read_table(test))["fine_label"].to_numpy()
    indices = np.concatenate([np.flatnonzero(labels == label)[:images_per_class] for label in np.unique(labels)])
    write_table(table.take(np.sort(indices)), sample)
    seconds = run_tailwise("train", train, "--out", run, "--effort", "high").seconds
    accuracy = json.loads(run_tailwise("evaluate", run, sample, "--json").output)["balanced_accuracy"]
    yield f"tailwise: {seconds:.0f} s, {accuracy:.1%} on {len(indices):,} test images"


def measure_fastai(data_directory, runs_directory, temporary_directory, step=12):
    """Time fastai's recipe on a sample and extrapolate, for machines on which side_by_side.py takes hours."""
    script = PEER_DIRECTORY / "fastai_recipe.py"
    import_seconds = run_python("-c", "import timm, fastai.vision.all").seconds
    for name in REAL_SETS:
        files = sorted((data_directory / name / "train").glob("*/*.jpg"))
        sample = files[::step][: len(files) // step // 32 * 32]  # Whole batches: fastai drops the rest.
        for split, paths in (("train", sample), ("test", sample[:1])):
            for path in paths:
                (directory := temporary_directory / name / split / path.parent.name).mkdir(parents=True, exist_ok=True)
                shutil.copy(path, directory)
        measurement = run_python(
            script,
            "train",
            temporary_directory / name / "train",
            select_peer_image_size("fastai", data_directory / name),
            temporary_directory / "weights",
        )
        total_seconds = import_seconds + (measurement.seconds - import_seconds) * len(files) / len(sample)
        yield f"{name}: {measurement.seconds:.0f} s for {len(sample):,} images, so about {total_seconds:.0f} s for all"


def measure_startup(data_directory, runs_directory, temporary_directory):
    """Time the short commands."""
    image = next((data_directory / "clothing" / "test").rglob("*.jpg"))
    commands = {
        "--help": lambda: run_tailwise("--help"),
        "predict, one image": lambda: run_tailwise("predict", runs_directory / "tailwise-clothing", image),
        "timm script, one image": lambda: run_python(
            PEER_DIRECTORY / "probe.py", "predict", image, 224, runs_directory / "probe-clothing.npz"
        ),
        "export": lambda: run_tailwise(
            "export", runs_directory / "tailwise-clothing", "--out", temporary_directory / "model.onnx"
        ),
        "decide": lambda: run_tailwise("decide", runs_directory / "tailwise-clothing", "--goal", "balanced"),
        "inspect, 20,000 files": lambda: run_tailwise("inspect", data_directory / "infrared-solar", "--json"),
    }
    for name, command in commands.items():
        yield f"{name}: {min(command().seconds for _ in range(2)):.2f} s"


def measure_warm(data_directory, runs_directory, temporary_directory):
    """Time retraining with cached features."""
    yield f"cold: {json.loads((runs_directory / 'tailwise-clothing.json').read_text())['train_s']:.0f} s"
    for option in (("--alpha", 8), ("--method", "focal"), ("--method", "ldam")):
        command = (
            "train",
            data_directory / "clothing" / "train",
            "--out",
            temporary_directory / "run",
            "--overwrite",
            *option,
        )
        measurement = run_tailwise(*command, cache=runs_directory / "cache-clothing")
        yield f"{option[0]} {option[1]}: {measurement.seconds:.0f} s"


def measure_photos(data_directory, runs_directory, temporary_directory, count=120):
    """Time training on 12-megapixel photos."""
    generator = np.random.default_rng(0)
    noise = generator.integers(
        0, 16, (3000, 4000, 1), np.uint8
    )  # Upscaled photos without noise would compress too well.
    for name, images in (("T-Shirt", 3 * count // 4), ("Shoes", count // 4)):
        (directory := temporary_directory / "photos" / name).mkdir(parents=True)
        for path in sorted((data_directory / "clothing" / "train" / name).iterdir())[:images]:
            large = np.asarray(Image.open(path).convert("RGB").resize((4000, 3000), Image.Resampling.NEAREST))
            Image.fromarray(np.minimum(large, 239) + noise).save(directory / path.name, quality=90)
    photos, output_path = temporary_directory / "photos", temporary_directory / "run"
    yield f"probe: {run_python(PEER_DIRECTORY / 'probe.py', 'train', photos, 224, output_path).seconds:.0f} s"
    yield f"tailwise: {run_tailwise('train', photos, '--out', output_path).seconds:.0f} s"


def measure_scale(data_directory, runs_directory, temporary_directory):
    """Measure time and memory at 20,000 and 200,000 images."""
    sources = [
        (path.parent.name, np.asarray(Image.open(path)))
        for path in sorted((data_directory / "infrared-solar").rglob("*.jpg"))
    ]
    generator, written_count = np.random.default_rng(0), 0
    for count in (20_000, 200_000):
        for index in range(written_count, count):
            label, image = sources[index % len(sources)]
            (directory := temporary_directory / "many" / label).mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.roll(image, generator.integers(-6, 7, 2), (0, 1))).save(directory / f"{index}.jpg")
        written_count, run = count, temporary_directory / str(count)
        trained = run_tailwise("train", temporary_directory / "many", "--out", run, "--model", "lenet", "--epochs", 1)
        predicted = run_tailwise(
            "predict", run, temporary_directory / "many", "--out", temporary_directory / "labels.csv"
        )
        for name, measurement in (("train", trained), ("predict", predicted)):
            yield f"{name}, {count:,} images: {measurement.seconds:.0f} s, {measurement.peak_gb:.2f} GB"


def generate_embeddings(classes, max_count, width, separation):
    """Yield a long-tailed training set and a balanced test set of correlated Gaussian features."""
    generator = np.random.default_rng(0)
    mixing = generator.normal(size=(width, width)) / np.arange(1, width + 1)[:, None] ** 0.5
    centres = separation * generator.normal(size=(classes, width))
    counts = (max_count * 50 ** -np.linspace(0, 1, classes)).astype(int)
    for labels in (np.repeat(range(classes), counts), np.arange(10_000) % classes):
        yield (((centres[labels] + generator.normal(size=(len(labels), width))) @ mixing).astype(np.float32), labels)


def measure_estimator(data_directory, runs_directory, temporary_directory):
    """Time and score OLMClassifier against LogisticRegressionCV."""
    from sklearn.linear_model import LogisticRegressionCV
    from threadpoolctl import threadpool_limits

    from tailwise import OLMClassifier

    OLMClassifier().fit(*next(generate_embeddings(2, 100, 4, 1)))  # Imports are not timed, on either side.
    for shape in ((5, 600, 384, 0.15), (20, 800, 384, 0.2)):
        train, test = generate_embeddings(*shape)
        for model in (LogisticRegressionCV(class_weight="balanced", scoring="balanced_accuracy"), OLMClassifier()):
            start = time.perf_counter()
            # scikit-learn's solver is several times faster on one BLAS thread than on two.
            with threadpool_limits(None if isinstance(model, OLMClassifier) else 1):
                model.fit(*train)
            seconds = time.perf_counter() - start
            name = f"{type(model).__name__}, {len(train[1]):,} rows, {shape[0]} classes"
            yield f"{name}: {seconds:.1f} s, {model.score(*test):.1%}"


def measure_classes(data_directory, runs_directory, temporary_directory):
    """Measure OLMClassifier on 1,000 classes."""
    import resource

    from tailwise import OLMClassifier

    (train, test), start = generate_embeddings(1000, 100, 384, 0.4), time.perf_counter()
    model = OLMClassifier().fit(*train)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    yield f"1,000 classes, {len(train[1]):,} rows: {seconds:.0f} s, {peak:.1f} GB, {model.score(*test):.1%}"


if __name__ == "__main__":
    default_benchmarks = (
        measure_loss,
        measure_resnet32,
        measure_fastai,
        measure_startup,
        measure_warm,
        measure_photos,
        measure_scale,
        measure_estimator,
        measure_classes,
    )
    benchmarks = {
        benchmark.__name__.removeprefix("measure_"): benchmark
        for benchmark in (*default_benchmarks, measure_cifar, measure_cifar_high, measure_cifar_pretrained)
    }
    for name in sys.argv[3:] or [benchmark.__name__.removeprefix("measure_") for benchmark in default_benchmarks]:
        with tempfile.TemporaryDirectory() as directory:
            for line in benchmarks[name](Path(sys.argv[1]), Path(sys.argv[2]), Path(directory)):
                print(f"{name:10} {line}", flush=True)
