"""Speed and memory of every input format.

    python benchmarks/formats.py [scaling] [decoding] [jpeg] [--counts 1000 10000] [--formats coco dicom]

scaling:  `inspect` and `predict` on each format, in a new process with an empty cache: wall time and peak memory.
decoding: `decode_images` against the format's own library followed by the same resize, in CPU time on one thread.
jpeg:     12-megapixel JPEGs against a plain Pillow load and resize, and against the entropy decoding alone.
"""

import argparse
import io
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import tifffile
from PIL import Image
from sklearn.datasets import load_sample_image

from tailwise.data.decoding import DECODER_VERSION, Preprocessing, decode_images

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from data import source_writers as writers

WRITERS = writers.IMAGE_WRITERS | writers.BOX_WRITERS
# One format per reader and decoder. `--formats` selects any of `WRITERS`.
DEFAULT_FORMATS = [
    *("png", "tiff, imagej", "dicom", "csv", "metadata.jsonl", "parquet"),
    *("label studio json", "box table", "coco", "yolo", "voc"),
]
TARGET_SIZE = (196, 266)
PHOTO = Image.fromarray(load_sample_image("china.jpg"))
# A forked child inherits the peak memory of its parent, so each command is started by a small intermediate process.
_MEASURE_SCRIPT = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def run_command(cache_directory: Path, *arguments: object) -> str:
    """Run a Tailwise command, and return its wall time and peak memory as a table cell."""
    command = [sys.executable, "-c", _MEASURE_SCRIPT, sys.executable, "-m", "tailwise", *map(str, arguments)]
    start = time.perf_counter()
    environment = os.environ | {"TAILWISE_CACHE_DIR": str(cache_directory)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr)
    megabytes = int(result.stdout) / (2**20 if sys.platform == "darwin" else 2**10)
    return f"{time.perf_counter() - start:.1f} s, {megabytes:.0f} MB"


def create_images(count: int) -> tuple[np.ndarray, list[str]]:
    """Return `count` distinct 32 x 32 grey images, and alternating labels."""
    images = np.random.default_rng(0).integers(0, 256, (count, 16, 16), np.uint8).repeat(2, 1).repeat(2, 2)
    return images, ["no", "yes"] * (count // 2)


def measure_scaling(root: Path, counts: list[int], formats: list[str]) -> None:
    """Print the cost of `inspect` and `predict` for each format and image count. A box format has two boxes each."""
    source = WRITERS["png"](root / "train", *create_images(100))
    run_command(root / "cache", "train", source, "--out", root / "run", "--model", "lenet", "--epochs", 1)
    print_header("Format", *(f"{command}, {count:,}" for count in counts for command in ("inspect", "predict")))
    for name in formats:
        cells = []
        for count in counts:
            source = WRITERS[name](root / "data", *create_images(count))
            cells.append(run_command(root / "data" / ".cache", "inspect", source))
            cells.append(run_command(root / "data" / ".cache", "predict", root / "run", source))
            shutil.rmtree(root / "data")
        print_row(name, *cells)


def measure_cpu_times(*functions: Callable[[], object], repeat_count: int = 15) -> list[float]:
    """Return the least CPU time of each function in milliseconds, from interleaved calls."""
    times = np.empty((repeat_count, len(functions)))
    for repeat, index in np.ndindex(times.shape):
        start = time.process_time()
        functions[index]()
        times[repeat, index] = time.process_time() - start
    return (1000 * times.min(0)).tolist()


def create_photo(width: int, height: int, noise_level: float) -> np.ndarray:
    """Return an enlarged photograph with Gaussian sensor noise, which sets the size of its compressed file."""
    noise = np.random.default_rng(0).standard_normal((height, width, 1), np.float32) * noise_level
    return (np.asarray(PHOTO.resize((width, height), Image.Resampling.BICUBIC)) + noise).clip(0, 255).astype(np.uint8)


def resize_image(image: Image.Image | np.ndarray) -> np.ndarray:
    """Resize a library's result to `TARGET_SIZE`. 12-bit values are shifted to 8 bits first."""
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image if image.dtype == np.uint8 else (image >> 4).astype(np.uint8))
    return np.asarray(image.resize(TARGET_SIZE[::-1], Image.Resampling.BICUBIC).convert("RGB"))


def read_dicom(path: Path) -> np.ndarray:
    """Read and window a DICOM file with pydicom's own functions."""
    dataset = pydicom.dcmread(path)
    values = pydicom.pixels.apply_voi_lut(pydicom.pixels.apply_modality_lut(dataset.pixel_array, dataset), dataset)
    return (values / 257).astype(np.uint8)


def decode_file(path: Path, *, exact: bool = False) -> None:
    """Decode a file as `train` and `predict` do."""
    preprocessing = Preprocessing(size=TARGET_SIZE, ranges={"I": (0, 4095)}, decoder_version=DECODER_VERSION)
    (image,) = decode_images([path], preprocessing, exact=exact)
    assert not image.error, image.error


def measure_decoding(root: Path) -> None:
    """Print the time to decode and resize one 1024 x 768 image, beside that of the format's own library."""
    rgb = create_photo(1024, 768, 3)
    deep, window = rgb.astype(np.uint16) << 4, {"WindowCenter": 2048, "WindowWidth": 4096}
    grey = deep[..., 1].copy()
    jpeg_2000 = (pydicom.uid.JPEG2000Lossless, imagecodecs.jpeg2k_encode(grey, codecformat="j2k"))
    cases = {
        **{name: (writers.encode_image(rgb, name), Image.open) for name in ("JPEG", "PNG", "WebP")},
        "PNG, 12-bit colour": (writers.encode_png16(deep), lambda path: imagecodecs.png_decode(path.read_bytes())),
        "TIFF": (writers.encode_tiff(rgb), tifffile.imread),
        "TIFF, 12-bit colour": (writers.encode_tiff(deep, photometric="rgb"), tifffile.imread),
        "TIFF, 12-bit colour, LZW": (writers.encode_tiff(deep, photometric="rgb", compression="lzw"), tifffile.imread),
        "TIFF, ImageJ channels": (
            writers.encode_tiff(deep.transpose(2, 0, 1), imagej=True),
            lambda path: tifffile.imread(path).transpose(1, 2, 0),
        ),
        "DICOM": (writers.encode_dicom(grey, **window), read_dicom),
        "DICOM, JPEG 2000": (writers.encode_dicom(grey, compressed=jpeg_2000, **window), read_dicom),
    }
    print_header("Format", "Tailwise, ms", "Library, ms", "Ratio")
    for name, (content, read) in cases.items():
        path = writers.write_file(root / "image", content)
        own, library = measure_cpu_times(
            lambda path=path: decode_file(path, exact=True), lambda path=path, read=read: resize_image(read(path))
        )
        print_row(name, f"{own:.1f}", f"{library:.1f}", f"{own / library:.2f}")


def decode_dc_coefficients(content: bytes) -> None:
    """Decode a JPEG to grey at 1/8 scale: all of the entropy decoding, and almost nothing else."""
    image = Image.open(io.BytesIO(content))
    image.draft("L", (1, 1))
    image.load()


def measure_jpeg(root: Path) -> None:
    """Print the speed-up on 4000 x 3000 JPEGs of several file sizes, and its upper bound."""
    print_header("File, MB", "Pillow, ms", "Tailwise, ms", "Entropy decoding, ms", "Speed-up", "Bound")
    for quality, noise_level in ((75, 2), (90, 3), (95, 5)):
        content = writers.encode_image(create_photo(4000, 3000, noise_level), "JPEG", quality=quality)
        path = writers.write_file(root / "photo.jpg", content)
        plain, own, floor = measure_cpu_times(
            lambda path=path: resize_image(Image.open(path)),
            lambda path=path: decode_file(path),
            lambda content=content: decode_dc_coefficients(content),
            repeat_count=7,
        )
        print_row(*(f"{value:.1f}" for value in (len(content) / 1e6, plain, own, floor, plain / own, plain / floor)))


def print_header(*cells: str) -> None:
    """Start a Markdown table."""
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def print_row(*cells: str) -> None:
    """Print one row of a Markdown table."""
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    """Run the benchmarks named on the command line, or all of them."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmarks", nargs="*", choices=["scaling", "decoding", "jpeg"])
    parser.add_argument("--counts", nargs="+", type=int, default=[1000, 10_000])
    parser.add_argument("--formats", nargs="+", choices=WRITERS, default=DEFAULT_FORMATS)
    arguments = parser.parse_args()
    benchmarks = {
        "decoding": measure_decoding,
        "jpeg": measure_jpeg,
        "scaling": lambda root: measure_scaling(root, arguments.counts, arguments.formats),
    }
    for name in arguments.benchmarks or benchmarks:
        with tempfile.TemporaryDirectory() as directory:
            benchmarks[name](Path(directory))


if __name__ == "__main__":
    main()
