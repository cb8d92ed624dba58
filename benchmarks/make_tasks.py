"""Small new tasks, to check that the defaults are not fitted to the three real sets.

python benchmarks/make_tasks.py DATA FASHION_MNIST TASKS

Each is written to TASKS as `train` and `test` class directories, for side_by_side.py. Both splits come from the
source's training split, so these results cannot leak a real test split. FASHION_MNIST contains the IDX files.
"""

import gzip
import io
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet
from PIL import Image, ImageDraw

generator = np.random.default_rng(0)


def shuffle_images(images):
    return [images[index] for index in generator.permutation(len(images))]


def read_image(path):
    return Image.open(io.BytesIO(path.read_bytes()))


def read_class_directories(directory):
    classes = {
        path.name: shuffle_images([*map(read_image, sorted(path.iterdir()))]) for path in sorted(directory.iterdir())
    }
    return dict(sorted(classes.items(), key=lambda item: -len(item[1])))


def group_by_label(images, labels):
    return {
        str(label): shuffle_images([images[index] for index in np.flatnonzero(labels == label)])
        for label in np.unique(labels)
    }


def write_task(directory, classes, max_count, ratio, test_count):
    """Write an exponential tail from `max_count` to `max_count / ratio` images, and `test_count` per class to test."""
    for (name, images), size in zip(
        classes.items(), np.geomspace(max_count, max_count / ratio, len(classes)), strict=True
    ):
        for split, selected in (
            ("test", images[:test_count]),
            ("train", images[test_count : test_count + round(size)]),
        ):
            (directory / split / name).mkdir(parents=True)
            for index, image in enumerate(selected):
                suffix = "jpg" if max(image.size) > 64 else "png"
                image.convert("RGB").save(directory / split / name / f"{index}.{suffix}", quality=92)


def add_mark(photo, mark):
    """Upscale a photo by 3, and draw a mark of about 2% of its width at a random position and in a random colour."""
    photo = photo.convert("RGB").resize((3 * photo.width, 3 * photo.height), Image.Resampling.BICUBIC)
    return draw_mark(photo, mark, radius=9, length=70, width=3)


def draw_mark(photo, mark, radius, length, width):
    x, y = generator.uniform(0.1, 0.9, 2) * photo.size
    draw, colour, angle = (
        ImageDraw.Draw(photo),
        tuple(generator.integers(0, 256, 3).tolist()),
        generator.uniform(0, np.pi),
    )
    if mark == "spot":
        draw.circle((x, y), radius, colour)
    elif mark == "scratch":
        draw.line((x, y, x + length * np.cos(angle), y + length * np.sin(angle)), colour, width)
    return photo


def write_large_task(directory, photos, columns):
    """Write 12-megapixel mosaics of `columns`² photos, with sensor noise. A mark is under 1% of the image's width."""
    size, noise = (4000 // columns, 3000 // columns), generator.integers(0, 8, (3100, 4000, 3), np.uint8)
    for split, counts, sources in (("train", (120, 50, 20), photos[::2]), ("test", (30, 30, 30), photos[1::2])):
        for mark, count in zip(("clean", "spot", "scratch"), counts, strict=True):
            (directory / split / mark).mkdir(parents=True)
            for index in range(count):
                image = Image.new("RGB", (4000, 3000))
                for cell, photo in enumerate(shuffle_images(sources)[: columns**2]):
                    position = cell % columns * size[0], cell // columns * size[1]
                    image.paste(photo.convert("RGB").resize(size, Image.Resampling.BILINEAR), position)
                draw_mark(image, mark, radius=12, length=38, width=4)
                pixels = np.minimum(image, 248) + noise[generator.integers(100) :][:3000]
                Image.fromarray(pixels).save(directory / split / mark / f"{index}.jpg", quality=85)


def main(data_directory, fashion_directory, output_directory):
    clothes, leaves = (read_class_directories(data_directory / name / "train") for name in ("clothing", "coffee-leaf"))
    write_task(output_directory / "few-clothes", dict(list(clothes.items())[:12]), 100, 20, 25)
    write_task(
        output_directory / "two-diseases", {name: leaves[name] for name in ("2_rust", "4_cercospora")}, 200, 10, 75
    )

    photos = iter(shuffle_images([photo for images in clothes.values() for photo in images]))
    marks = {mark: [add_mark(next(photos), mark) for _ in range(260)] for mark in ("clean", "spot", "scratch")}
    write_task(output_directory / "small-marks", marks, 200, 8, 60)

    pixels, labels = (
        np.frombuffer(
            gzip.decompress((fashion_directory / f"train-{name}-ubyte.gz").read_bytes()), np.uint8, offset=offset
        )
        for name, offset in (("images-idx3", 16), ("labels-idx1", 8))
    )
    write_task(
        output_directory / "fashion-lt",
        group_by_label([*map(Image.fromarray, pixels.reshape(-1, 28, 28))], labels),
        800,
        100,
        80,
    )

    table = pyarrow.parquet.read_table(next((data_directory / "cifar100-lt").glob("train*")))
    cifar_images = [Image.open(io.BytesIO(row["bytes"])) for row in table["img"].to_pylist()]
    classes = group_by_label(cifar_images, table["fine_label"].to_numpy())
    write_task(output_directory / "tiny-objects", dict(list(classes.items())[:50]), 100, 20, 16)

    write_large_task(output_directory / "large-photos", [photo for images in clothes.values() for photo in images], 1)
    write_large_task(output_directory / "large-trays", leaves["0_healthy"], 4)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
