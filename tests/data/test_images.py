"""Every kind of image file decodes to the pixels of its plain 8-bit equivalent."""

import struct
import sys
import zlib

import numpy as np
import pytest
from data.data_helpers import decode_source, get_findings, iter_mutations, load_dataset, measure_error
from data.source_writers import IMAGE_ENCODERS, encode_image, encode_png16, encode_tiff, write_file
from helpers import LENET_OPTIONS, load_digit_images, load_photo, parse_csv_rows, run_python, save_image
from PIL import Image, ImageOps

import tailwise
from tailwise.config.reader import ReaderOptions
from tailwise.data.decoding import Preprocessing, decode_images
from tailwise.data.inputs import iter_prediction_inputs

SIZE = (64, 96)
RGB = np.asarray(load_photo())
NEAR_INFRARED = RGB[::-1, :, 1] // 2


def scale_to(full_scale, dtype=np.uint16, array=RGB):
    return (array * (full_scale / 255)).astype(dtype)


@pytest.mark.parametrize(
    ("mode", "name", "image_format"),
    [
        *((mode, f"a.{suffix}", suffix) for mode in ("1", "L", "LA", "P", "RGBA") for suffix in ("png", "tiff")),
        *(("RGB", f"a.{suffix}", suffix) for suffix in ("webp", "bmp", "tiff", "ppm")),
        ("P", "a.gif", "gif"),
        ("CMYK", "a.JPG", "jpeg"),
        ("CMYK", "a.tif", "tiff"),
        ("RGB", "a.jpg", "png"),
        ("RGB", "IMG3", "png"),
        ("RGB", "IMG2.jpg_large", "jpeg"),
    ],
)
def test_modes_and_formats(tmp_path, mode, name, image_format):
    image, options = load_photo().convert(mode), {"quality": 95} if image_format in ("jpeg", "webp") else {}
    path = save_image(tmp_path / "class" / name, image, format=image_format, **options)
    assert measure_error(path, image.convert("RGB")) < 4
    summary = tailwise.inspect(tmp_path)
    assert summary["classes"] == {"class": 1} and not get_findings(summary, "bands")
    assert [item.path for item in iter_prediction_inputs(tmp_path, ReaderOptions())] == [str(path)]


def test_files_that_are_not_images_are_counted(tmp_path):
    paths = [write_file(tmp_path / "class" / name, "BMW notes") for name in ("README", "a.txt")]
    save_image(tmp_path / "class" / "a.png", load_photo())
    assert len(list(iter_prediction_inputs(tmp_path, ReaderOptions(), skipped=(skipped := [])))) == 1
    assert skipped == get_findings(tailwise.inspect(tmp_path), "not images") == list(map(str, paths))


@pytest.mark.parametrize(
    ("name", "dtype", "full_scale"),
    [
        *((name, np.uint16, full_scale) for name in ("a.png", "a.tif") for full_scale in (4095, 65535)),
        ("a.tif", ">u2", 4095),
        ("a.tif", np.float32, 1),
    ],
)
def test_high_bit_depth_grey(tmp_path, name, dtype, full_scale):
    grey = np.asarray(load_photo().convert("L"))
    assert measure_error(save_image(tmp_path / name, scale_to(full_scale, dtype, grey)), grey) < 1


COLOR_FILES = {
    "10-bit png": lambda: encode_png16(scale_to(1023)),
    "12-bit png": lambda: encode_png16(scale_to(4095)),
    "12-bit png, opaque": lambda: encode_png16(np.dstack([scale_to(4095), np.full(SIZE, 65535, np.uint16)])),
    "12-bit lzw tiff": lambda: encode_tiff(scale_to(4095), photometric="rgb", compression="lzw"),
    "planar tiff": lambda: encode_tiff(scale_to(4095).transpose(2, 0, 1), photometric="rgb", planarconfig="separate"),
    "float tiff": lambda: encode_tiff(scale_to(1, np.float32), photometric="rgb"),
    "big tiled tiff": lambda: encode_tiff(RGB, bigtiff=True, tile=(32, 32), byteorder=">"),
    "imagej channels": lambda: encode_tiff(RGB.transpose(2, 0, 1), imagej=True, metadata={"axes": "CYX"}),
    "imagej hyperstack": lambda: encode_tiff(np.stack([RGB, 0 * RGB]).transpose(0, 3, 1, 2), imagej=True),
    "ome, channels before depth": lambda: encode_tiff(
        np.stack([RGB, 0 * RGB]).transpose(3, 0, 1, 2), ome=True, photometric="minisblack", metadata={"axes": "CZYX"}
    ),
    "five bands tagged rgb": lambda: encode_tiff(
        np.dstack([RGB, RGB[..., :2]]), photometric="rgb", planarconfig="contig"
    ),
}


@pytest.mark.parametrize("name", COLOR_FILES)
def test_scientific_color_files(name):
    assert measure_error(memoryview(COLOR_FILES[name]()), RGB) < 1


@pytest.mark.parametrize(
    "encode",
    [
        lambda bands: encode_tiff(bands, photometric="rgb", extrasamples=["unassalpha"]),
        lambda bands: encode_tiff(bands, photometric="rgb", extrasamples=["assocalpha"]),
        lambda bands: encode_tiff(scale_to(4095, array=bands), photometric="rgb", extrasamples=["unassalpha"]),
        encode_image,
    ],
)
def test_near_infrared_tagged_as_alpha_is_not_transparency(tmp_path, encode):
    path = write_file(tmp_path / "field" / "a.tif", encode(np.dstack([RGB, NEAR_INFRARED])))
    assert measure_error(path, RGB) < 1
    assert get_findings(tailwise.inspect(tmp_path), "the bands 1,2,3 are used") == [str(path)]
    assert measure_error(path, np.dstack([NEAR_INFRARED, RGB[..., :2]]), bands=(4, 1, 2)) < 1


@pytest.mark.parametrize(
    "encode",
    [
        lambda bands: encode_tiff(bands, photometric="minisblack", planarconfig="contig"),
        lambda bands: encode_tiff(bands.transpose(2, 0, 1), imagej=True),
        lambda bands: encode_tiff(bands.transpose(2, 0, 1)),
        encode_tiff,
    ],
)
def test_five_bands_need_the_bands_option(tmp_path, encode):
    write_file(tmp_path / "cell" / "a.tif", encode(np.dstack([NEAR_INFRARED, NEAR_INFRARED, RGB[..., ::-1]])))
    with pytest.raises(tailwise.InputError, match=r"a\.tif.*5 bands.*--bands"):
        tailwise.inspect(tmp_path)
    with pytest.raises(tailwise.InputError, match="band 6"):
        tailwise.inspect(tmp_path, bands="6")
    dataset = load_dataset(tmp_path, bands="5,4,3")
    assert dataset.preprocessing.bands == (5, 4, 3)
    np.testing.assert_array_equal(dataset.pixels[0], RGB)


def test_bands_can_select_the_pages_of_a_tiff(tmp_path):
    first, *others = Image.fromarray(RGB).split()
    assert (
        measure_error(save_image(tmp_path / "a.tif", first, save_all=True, append_images=others), RGB, bands=(1, 2, 3))
        == 0
    )


def test_a_stray_table_among_prediction_inputs_costs_one_error(tmp_path):
    paths = [save_image(tmp_path / "a.png", load_photo()), write_file(tmp_path / "a.txt", "notes")]
    paths.append(write_file(tmp_path / "labels.csv", "image,label\na.png,x"))
    inputs = list(iter_prediction_inputs(paths, ReaderOptions()))
    assert [bool(decode_source(item.source, SIZE).error) for item in inputs] == [False, True, True]


@pytest.mark.parametrize("bands", ["0", "1,2,3,4", "red", "", [1.5]])
def test_invalid_bands_are_refused(bands):
    with pytest.raises(tailwise.InputError, match="bands"):
        ReaderOptions(bands=bands)


def test_a_run_stores_its_bands_and_intensity_range(tmp_path):
    for index, image in enumerate(load_digit_images(0, 40)):
        label, gain = ("dim", 4) if index % 2 else ("bright", 60)
        bands = np.stack([0 * image, image], dtype=np.uint16) * gain
        write_file(tmp_path / "data" / label / f"{index}.tif", encode_tiff(bands, imagej=True))
    tailwise.train(tmp_path / "data", tmp_path / "run", bands=[2], **LENET_OPTIONS | {"epochs": 30})
    for label in ("dim", "bright"):
        assert tailwise.load(tmp_path / "run").predict(next((tmp_path / "data" / label).iterdir())) == [label]


@pytest.mark.parametrize("outlier", [scale_to(65535, np.int32), scale_to(-30000, np.int32)])
def test_one_outlier_does_not_set_the_intensity_range(tmp_path, outlier):
    for index in range(12):
        write_file(tmp_path / "a" / f"{index}.tif", encode_tiff(np.roll(scale_to(4095), index, 1), photometric="rgb"))
    path = write_file(tmp_path / "a" / "outlier.tif", encode_tiff(outlier, photometric="rgb"))
    dataset = load_dataset(tmp_path)
    assert np.abs(dataset.pixels[0] - RGB.astype(int)).max() <= 1
    assert get_findings({"findings": dataset.findings}, "intensity range") == [str(path)]


def test_decoder_version_1_keeps_its_pixels():
    assert measure_error(memoryview(encode_png16(scale_to(4095))), scale_to(4095) >> 8, decoder_version=1) == 0
    image = Image.fromarray(np.dstack([RGB, NEAR_INFRARED]))
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    assert measure_error(memoryview(encode_image(image, "TIFF")), expected, decoder_version=1) < 0.5


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp"])
def test_exif_orientation(tmp_path, name, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = save_image(tmp_path / "class" / name, load_photo(), exif=exif)
    with Image.open(path) as image:
        expected = np.asarray(ImageOps.exif_transpose(image))
    np.testing.assert_array_equal(load_dataset(tmp_path).pixels[0], expected)
    with Image.open(path) as image:
        assert measure_error(image, expected) == 0
    with Image.open(path) as image:
        np.testing.assert_array_equal(load_dataset(([image], ["class"])).pixels[0], expected)


@pytest.mark.parametrize("mode", ["P", "LA", "I;16", "F", "CMYK", "1"])
def test_a_pil_image_has_the_same_pixels_in_training_and_prediction(mode):
    image = load_photo().convert("L").convert(mode)
    if mode == "P":
        image.info["transparency"] = image.getpixel((0, 0))
    dataset = load_dataset(([image], ["class"]))
    np.testing.assert_array_equal(dataset.pixels[0], decode_images([image], dataset.preprocessing)[0].pixels)
    assert mode != "P" or dataset.pixels[0, 0, 0].tolist() == [255] * 3


@pytest.mark.parametrize("ink", [0, 255])
@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_a_drawing_on_a_transparent_background_stays_visible(tmp_path, ink, name):
    pixels = np.full((*SIZE, 4), ink, np.uint8)
    pixels[..., 3] = 0
    pixels[20:30, :, 3] = 255
    assert np.ptp(decode_source(save_image(tmp_path / name, pixels), SIZE).pixels) == 255


@pytest.mark.parametrize("suffix", ["tif", "gif", "webp", "png", "avif"])
def test_extra_frames_are_reported(tmp_path, suffix):
    path = save_image(
        tmp_path / "class" / f"a.{suffix}", load_photo(), save_all=True, append_images=[ImageOps.invert(load_photo())]
    )
    assert get_findings(tailwise.inspect(tmp_path), "frames") == [str(path)]
    assert measure_error(path, RGB) < 8


def test_a_channel_first_array_is_one_image_or_an_error():
    channel_first = RGB.transpose(2, 0, 1)
    with pytest.raises(tailwise.InputError, match=r"\(3, 64, 96\).*transpose"):
        list(iter_prediction_inputs(channel_first, ReaderOptions()))
    (item,) = iter_prediction_inputs([channel_first], ReaderOptions())
    assert measure_error(item.source, RGB) == 0


def test_exact_decoding_equals_a_full_decode_and_resize(tmp_path):
    path, preprocessing = (
        save_image(tmp_path / "a.jpg", load_photo().resize((960, 640))),
        Preprocessing(size=SIZE, ranges={}),
    )
    draft, exact = (decode_images([path], preprocessing, exact=exact)[0] for exact in (False, True))
    assert draft.is_approximate and not exact.is_approximate
    with Image.open(path) as image:
        np.testing.assert_array_equal(exact.pixels, image.resize(SIZE[::-1], Image.Resampling.BICUBIC))
    assert np.abs(draft.pixels - exact.pixels.astype(int)).mean() < 2


def test_a_mistyped_exif_tag_does_not_prevent_rotation(tmp_path):
    entries = struct.pack("<HHI4s", 0x0112, 3, 1, b"\x06") + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    path = save_image(tmp_path / "a.jpg", load_photo().transpose(Image.Transpose.ROTATE_90), exif=exif, quality=98)
    assert measure_error(path, RGB) < 4


def encode_blank_png(width, height):
    header, row = struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0), bytes(1 + (width + 7) // 8)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(row * height, 1), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join((len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_each_unreadable_file_costs_one_error_row(tmp_path, cnn_classifier, run_cli):
    jpeg = save_image(tmp_path / "a.jpg", load_photo()).read_bytes()
    contents = [jpeg[:1200], b"", encode_blank_png(13_000, 13_000), encode_blank_png(100_000_000, 1)]
    for name, content in zip(("b.jpg", "c.jpg", "d.png", "e.png"), contents, strict=True):
        write_file(tmp_path / name, content)
    result = run_cli("predict", cnn_classifier.directory.path, tmp_path)
    rows = parse_csv_rows(result.out)
    assert result.status == 0
    assert [(bool(row["label"]), bool(row["error"])) for row in rows] == [(True, False)] + [(False, True)] * 4
    assert "limit" in rows[3]["error"] and "limit" in rows[4]["error"]
    with pytest.raises(ValueError, match=r"b\.jpg"):
        cnn_classifier.predict(tmp_path)


@pytest.mark.filterwarnings(
    "ignore::UserWarning:pydicom",
    "ignore::UserWarning:PIL.TiffImagePlugin",
    "ignore::PIL.Image.DecompressionBombWarning",
)
@pytest.mark.parametrize("name", IMAGE_ENCODERS)
def test_a_corrupted_image_gives_pixels_or_an_error(name):
    original = IMAGE_ENCODERS[name][1](load_digit_images(0, 1)[0])
    results = [
        decode_source(memoryview(content), (8, 8)) for content in iter_mutations(original, 100, keep_length=True)
    ]
    assert all((result.pixels is None) == bool(result.error) for result in results)
    assert any(result.error for result in results)


def test_memory_is_bounded_for_any_number_of_threads(tmp_path):
    path = write_file(tmp_path / "a.png", encode_blank_png(9_000, 9_000))
    script = (
        "import re, sys; from concurrent.futures import ThreadPoolExecutor; from tailwise.data.decoding import *\n"
        "preprocessing = Preprocessing(size=(8, 8), ranges={})\n"
        "results = ThreadPoolExecutor(6).map(lambda path: decode_images([path], preprocessing)[0], sys.argv[1:] * 6)\n"
        "assert not any(result.error for result in results)\n"
        "print(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1])"
    )
    if sys.platform != "linux":
        pytest.skip("peak memory is read from /proc")
    # One image takes 162 MB, so six at once would take 970 MB.
    assert int(run_python("-c", script, path)) < 450_000
