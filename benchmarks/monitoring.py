"""Class counts and drift, on each run's test images.

python benchmarks/monitoring.py counts RUN...
python benchmarks/monitoring.py drift RUN... [--count 200]

Each RUN is a multiclass run from `tailwise train` with a test split, whose images are still at their paths.
"""

import argparse
import io
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

import tailwise
from tailwise.api.deciding import read_stored_outputs
from tailwise.api.summarizing import create_summarizer
from tailwise.artifacts.evaluator import Evaluator
from tailwise.artifacts.run_directory import TEST_OUTPUTS
from tailwise.data.decoding import decode_images
from tailwise.inference.predictor import ImageResult
from tailwise.inference.summary import Observations, ObservationStore

BATCH_SIZE, BATCH_COUNT = 200, 100
MIN_ACCURACY_COST = 0.05
MIXES = {
    "as in training": lambda generator, mix: mix,
    "each share × e^N(0,1)": lambda generator, mix: mix * np.exp(generator.normal(size=len(mix))),
    "one class × 20": lambda generator, mix: mix * (1 + 19 * generator.multinomial(1, mix)),
    "uniformly random": lambda generator, mix: generator.dirichlet(np.ones(len(mix))),
}


def add_noise(image, deviation):
    noise = np.random.default_rng(image.tobytes()[:64][-1]).normal(0, deviation, (image.height, image.width, 1))
    return Image.fromarray((np.asarray(image) + noise).round().clip(0, 255).astype(np.uint8))


def compress_jpeg(image, quality):
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(buffer).convert("RGB")


def blur_image(image, fraction):
    return image.filter(ImageFilter.GaussianBlur(0.3 + fraction * max(image.size)))


CHANGES = {
    "slight blur": lambda image: blur_image(image, 0.002),
    "blur": lambda image: blur_image(image, 0.007),
    "exposure × 0.5": lambda image: ImageEnhance.Brightness(image).enhance(0.5),
    "exposure × 1.5": lambda image: ImageEnhance.Brightness(image).enhance(1.5),
    "contrast × 0.5": lambda image: ImageEnhance.Contrast(image).enhance(0.5),
    "noise, σ = 15": lambda image: add_noise(image, 15),
    "JPEG quality 10": lambda image: compress_jpeg(image, 10),
    "warm colours": lambda image: image.convert("RGB", (1.15, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0.75, 0)),
    "turned by 90°": lambda image: image.transpose(Image.Transpose.ROTATE_90),
}


class TestSplit:
    """A run's stored test outputs, and batches of them."""

    def __init__(self, run):
        self.classifier = tailwise.load(run)
        self.stored = read_stored_outputs(self.classifier, TEST_OUTPUTS)
        self.evaluator = Evaluator(self.classifier.manifest, self.stored)
        self.summarizer, self.generator = create_summarizer(self.classifier), np.random.default_rng(0)
        self.mix = np.exp(self.classifier.manifest.log_prior)

    def observe_stored_outputs(self):
        parts = []
        for path, probabilities, novelty in zip(
            self.stored.names, self.evaluator.probabilities, self.stored.novelty, strict=True
        ):
            (image,) = decode_images([path], self.classifier.manifest.preprocessing)
            result = ImageResult(probabilities=probabilities, novelty=novelty, pixels=image.pixels)
            parts.append(self.summarizer.observe_results([result]))
        return Observations(*map(np.concatenate, zip(*parts, strict=True)))

    def draw_batch(self, create_mix):
        """Return image indices without repeats. A class with too few test images gives all that it has."""
        mix = create_mix(self.generator, self.mix)
        counts = self.generator.multinomial(BATCH_SIZE, mix / mix.sum())
        members = (self.generator.permutation(np.flatnonzero(self.stored.labels == index)) for index in range(len(mix)))
        return np.concatenate([indices[:count] for indices, count in zip(members, counts, strict=True)])

    def measure_detection_rate(self, observations, batches):
        drifts = []
        for indices in batches:
            with open_store(observations, indices) as store:
                drifts.append(self.summarizer.detect_drift(store))
        return np.mean([drift.detected for drift in drifts]), max(drifts, key=lambda drift: drift.detected).reason


def open_store(observations, indices):
    return closing(ObservationStore([Observations(*(array[indices] for array in observations))]))


def report_counts(split, arguments):
    from quapy.method.aggregative import EMQ

    observations, class_count = split.observe_stored_outputs(), len(split.mix)
    print("| Class mix | Counting labels | QuaPy's EMQ | Tailwise | Coverage | Drift reported |\n" + "|---" * 6 + "|")
    for name, create_mix in MIXES.items():
        columns = defaultdict(list)
        for _ in range(BATCH_COUNT):
            indices = split.draw_batch(create_mix)
            with open_store(observations, indices) as store:
                summary = split.summarizer.create_summary(store)
            estimates, low, high = np.array([[*counts.values()] for counts in summary["classes"].values()]).T
            expected = np.bincount(split.stored.labels[indices], minlength=class_count)
            counted = np.bincount(split.evaluator.predicted[indices], minlength=class_count)
            emq_counts = len(indices) * EMQ.EM(split.mix, split.evaluator.probabilities[indices])[0]
            for method, counts in enumerate((counted, emq_counts, estimates)):
                columns[method].append(np.abs(counts - expected).sum() / len(indices))
            columns["coverage"].append(np.mean((low <= expected) & (expected <= high)))
            columns["drift"].append(summary["drift"]["detected"])
        print(f"| {name} |", " | ".join(f"{100 * np.mean(values):.1f}" for values in columns.values()), "|")


def report_drift(split, arguments):
    """Changed images are predicted once, and batches are drawn from them with replacement."""
    generator, classifier = split.generator, split.classifier
    indices = generator.permutation(len(split.stored.labels))[: arguments.count]
    expected = np.array(classifier.classes)[split.stored.labels[indices]]
    accuracy = np.mean(split.evaluator.predicted[indices] == split.stored.labels[indices])
    print("| Change | Points of accuracy lost | Found in % | A reason given |\n" + "|---" * 4 + "|")
    for name, change_image in CHANGES.items():
        images = (change_image(Image.open(split.stored.names[index]).convert("RGB")) for index in indices)
        results = list(classifier.predictor.iter_results(images, "fast"))
        cost = accuracy - np.mean([result.labels[0] for result in results] == expected)
        batches = generator.integers(len(results), size=(BATCH_COUNT, BATCH_SIZE))
        rate, reason = split.measure_detection_rate(split.summarizer.observe_results(results), batches)
        mark = "**" * int(round(cost, 3) >= MIN_ACCURACY_COST)
        print(f"| {name} | {mark}{100 * cost:.1f}{mark} | {100 * rate:.0f} | {reason} |", flush=True)


if __name__ == "__main__":
    reports = {"counts": report_counts, "drift": report_drift}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("report", choices=reports)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--count", type=int, default=200, help="The number of images that each change is applied to.")
    options = parser.parse_args()
    for run_path in options.runs:
        print(f"\n{run_path.name}\n")
        reports[options.report](TestSplit(run_path), options)
