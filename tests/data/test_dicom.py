"""DICOM files decode as a viewer shows them, and their attributes stay private."""

import hashlib
import sys

import imagecodecs
import numpy as np
import pydicom
import pytest
from data.data_helpers import decode_source, load_dataset, measure_error
from data.source_writers import encode_dicom, encode_image, write_csv, write_file
from helpers import LENET_OPTIONS, load_digit_images, load_photo
from pydicom import uid

import tailwise

GREY = np.asarray(load_photo().convert("L"))
DEEP = GREY.astype(np.uint16) * 16
WINDOW = {"WindowCenter": 2040.5, "WindowWidth": 4081}


def create_dataset(**attributes):
    dataset = pydicom.Dataset()
    dataset.update(attributes)
    return dataset


@pytest.mark.parametrize(
    ("array", "attributes"),
    [
        (GREY, {}),
        (DEEP, WINDOW),
        (4080 - DEEP, {"photometric": "MONOCHROME1", **WINDOW}),
        (4080 - DEEP, {"PresentationLUTShape": "INVERSE", **WINDOW}),
        (DEEP, {"WindowCenter": [2040.5, 10], "WindowWidth": [4081, 5]}),
        (DEEP, {"TransferSyntaxUID": uid.DeflatedExplicitVRLittleEndian, **WINDOW}),
        (DEEP.astype(np.int16) - 2000, {"RescaleSlope": 1, "RescaleIntercept": 2000, **WINDOW}),
        (np.stack([DEEP, 0 * DEEP]), WINDOW),
        (
            DEEP,
            {
                "compressed": (uid.JPEGLosslessSV1, imagecodecs.jpeg8_encode(DEEP, lossless=True, bitspersample=16)),
                **WINDOW,
            },
        ),
        (DEEP, {"compressed": (uid.JPEGLSLossless, imagecodecs.jpegls_encode(DEEP)), **WINDOW}),
        (DEEP, {"compressed": (uid.JPEG2000Lossless, imagecodecs.jpeg2k_encode(DEEP, codecformat="j2k")), **WINDOW}),
        (GREY, {"compressed": (uid.JPEGBaseline8Bit, encode_image(GREY, "JPEG", quality=100))}),
    ],
)
def test_grey_encodings(array, attributes):
    assert measure_error(memoryview(encode_dicom(array, **attributes)), GREY) < 0.5


def test_color_encodings():
    rgb = np.asarray(load_photo())
    compressed = (uid.JPEGBaseline8Bit, encode_image(rgb, "JPEG", quality=100, subsampling=0))
    assert measure_error(memoryview(encode_dicom(rgb, "RGB")), rgb) == 0
    assert measure_error(memoryview(encode_dicom(rgb, "YBR_FULL", compressed)), rgb) < 1


@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
def test_rescale_and_window_match_pydicom(tmp_path, function):
    rescale = {"RescaleSlope": 0.5, "RescaleIntercept": -1024}
    window = {"WindowCenter": 40, "WindowWidth": 400, "VOILUTFunction": function}
    path = write_file(tmp_path / "a.dcm", encode_dicom(DEEP, **rescale, **window))
    dataset = pydicom.dcmread(path)
    windowed = pydicom.pixels.apply_voi_lut(pydicom.pixels.apply_modality_lut(DEEP, dataset), dataset)
    expected = (windowed + 1024) / (65535 * 0.5) * 255
    assert measure_error(path, expected) < 0.3
    groups = create_dataset(
        PixelValueTransformationSequence=[create_dataset(**rescale)], FrameVOILUTSequence=[create_dataset(**window)]
    )
    assert measure_error(memoryview(encode_dicom(DEEP, SharedFunctionalGroupsSequence=[groups])), expected) < 0.3


def test_without_a_window_the_range_of_the_image_is_shown():
    expected = (GREY - GREY.min()) / np.ptp(GREY) * 255
    assert measure_error(memoryview(encode_dicom(DEEP + 20_000)), expected) < 0.3


def test_a_missing_extra_names_the_install_command(monkeypatch):
    content = encode_dicom(GREY)
    monkeypatch.setitem(sys.modules, "pydicom", None)
    monkeypatch.delitem(sys.modules, "tailwise.data.decoders.dicom", raising=False)
    monkeypatch.delattr("tailwise.data.decoders.dicom", raising=False)
    assert 'pip install ".[dicom]"' in decode_source(memoryview(content), (8, 8)).error


def test_patients_are_groups_and_no_attribute_reaches_the_run_directory(tmp_path, run_cli):
    data, rows = tmp_path / "data", [["image", "label", "site"]]
    for index, image in enumerate(load_digit_images(0, 24)):
        split, label = "test" if index > 19 else "train", "ab"[index % 2]
        content = encode_dicom(image, PatientID=f"SECRET{index // 3}", PatientName="SECRET^Name")
        rows.append([write_file(data / split / label / f"IM{index}", content), label, f"site{index % 2}"])
    write_file(data / "train" / "a" / "bad.dcm", content.replace(b"MONOCHROME2", b"SECRETVALUE"))
    assert len({sample.group for sample in load_dataset(data).samples}) == 8
    samples = load_dataset(write_csv(data / "labels.csv", rows), group="site").samples
    assert {sample.group for sample in samples} == {"site0", "site1"}
    (data / "labels.csv").unlink()
    tailwise.train(data, tmp_path / "run", **LENET_OPTIONS)
    outputs = [path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()]
    outputs.append(run_cli("inspect", data, "--json").out.encode())
    assert b"the patient of" in outputs[-1] and b"bad.dcm" in outputs[-1]
    for secret in ("SECRET", hashlib.sha256(b"SECRET6").hexdigest()[:8]):
        assert not any(secret.encode() in output for output in outputs)
