"""The exported file gives the labels and probabilities of `predict`."""

import json
import shutil
import sys

import numpy as np
import onnx
import pytest
import torch
from helpers import load_digit_images, load_photo, save_image
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto
from PIL import Image
from related_images import crop_sources

import tailwise
from tailwise.export.resize import add_bicubic_resize
from tailwise.models.graph import GraphBuilder
from tailwise.models.runtime import onnxruntime

IMAGES = np.concatenate([load_digit_images(digit, 40, 130) for digit in (3, 8, 9)])
SIZES = st.tuples(st.integers(2, 200), st.integers(2, 200))
# From the support matrix of TensorRT 10. onnxruntime-web has every standard operator.
PORTABLE_OPERATORS = """
Abs Add ArgMax BatchNormalization Cast Clip Concat Constant Conv Div Equal Erf Exp Expand Flatten Floor Gather
GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual Hardmax Identity
LayerNormalization Less LessOrEqual Log LpNormalization MatMul Max MaxPool Min Mul Neg Or Pad Pow Range ReduceL2
ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceSum ReduceSumSquare Relu Reshape Shape Sigmoid Slice Softmax
Split Sqrt Squeeze Sub Sum TopK Transpose Unsqueeze Where
"""


@pytest.fixture(scope="module")
def compile_in_openvino():
    """OpenVINO sends a usage event when it is imported, unless its telemetry package cannot be imported."""
    assert "openvino" not in sys.modules
    sys.modules["openvino_telemetry"] = None
    import openvino
    from openvino.tools.ovc import telemetry_utils

    assert telemetry_utils.tm.__name__.endswith("telemetry_stub")
    core = openvino.Core()
    return lambda path: core.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})


def build_resize_model(size):
    graph = GraphBuilder("resize")
    graph.add_node("Cast", add_bicubic_resize(graph, "pixels", size), to=TensorProto.UINT8, name="resized")
    return graph.build_model(("height", "width"), {"resized": (TensorProto.UINT8, [*size, 3])}).SerializeToString()


def run_export(classifier, path, batches):
    """Export the classifier, and return the probabilities and labels of all batches."""
    classifier.export(path)
    session = onnxruntime.InferenceSession(path)
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == classifier.classes
    assert tuple(json.loads(metadata["preprocessing"])["size"]) == classifier.manifest.preprocessing.size
    arrays = (np.stack([np.asarray(Image.fromarray(image).convert("RGB")) for image in batch]) for batch in batches)
    probabilities, labels = map(
        np.concatenate, zip(*(session.run(None, {"image": array}) for array in arrays), strict=True)
    )
    return probabilities, [classifier.classes[label] for label in labels]


@given(SIZES, SIZES)
def test_the_resize_equals_pillows_to_the_bit(input_size, size):
    pixels = np.random.default_rng(0).integers(0, 256, (1, *input_size, 3), np.uint8)
    (resized,) = onnxruntime.InferenceSession(build_resize_model(size)).run(None, {"pixels": pixels})
    np.testing.assert_array_equal(resized[0], Image.fromarray(pixels[0]).resize(size[::-1], Image.Resampling.BICUBIC))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"goal": "accuracy", "prior": {"three": 1, "eight": 50, "nine": 1}},
        {"min_recall": {"nine": 0.9}},
        {"normal": "three", "max_missed": 0.03},
    ],
)
def test_the_export_follows_the_decision_at_any_size(run, tmp_path, options):
    classifier = tailwise.decide(run, **options)
    stretched = [np.asarray(Image.fromarray(image).resize((91, 37))) for image in IMAGES[::40]]
    batches = (IMAGES, stretched, stretched[:1], [np.asarray(load_photo())], IMAGES[:2, :5, :7])
    probabilities, labels = run_export(classifier, tmp_path / "model.onnx", batches)
    images = [image for batch in batches for image in batch]
    assert labels == classifier.predict(images)
    np.testing.assert_allclose(probabilities, classifier.predict_proba(images), atol=1e-4)


@pytest.mark.parametrize("has_vnni", [pytest.param(False, marks=pytest.mark.slow), True], ids=["merged tokens", "int8"])
def test_predict_and_the_export_agree_near_a_threshold(has_vnni, download_weights, monkeypatch, tmp_path):
    download_weights("vit_small_patch14_dinov2.lvd142m")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True, "avx512_vnni": has_vnni})
    generator, paths = np.random.default_rng(0), []
    for index, crop in enumerate(crop_sources()[:130]):
        pixels = np.array(crop.resize((420, 420), Image.Resampling.BICUBIC))
        top, left = generator.integers(20, 360, 2)
        pixels[top : top + 36, left : left + 36] //= 1 + index % 2
        paths.append(save_image(tmp_path / f"{index}.jpg", pixels))
    data = (paths[:80], ["ok", "spot"] * 40)
    tailwise.train(data, tmp_path / "run", mode="frozen", image_size=126, device="cpu")
    classifier = tailwise.decide(tmp_path / "run", normal="ok", max_missed=0.3)
    assert classifier.manifest.validation_logit_error > 0
    probabilities, labels = run_export(
        classifier, tmp_path / "a.onnx", ([np.asarray(Image.open(path))] for path in paths[80:])
    )
    predictions = list(classifier.predictions(paths[80:]))
    assert [row.label for row in predictions] == labels and len(set(labels)) == 2
    np.testing.assert_allclose([row.probabilities for row in predictions], probabilities, atol=0.1)


def test_a_limit_given_to_train_is_fitted_on_the_served_outputs(digits, download_weights, tmp_path):
    download_weights("vit_small_patch14_dinov2.lvd142m")
    classifier = tailwise.train(
        digits / "train", tmp_path / "run", mode="frozen", image_size=28, min_recall={"nine": 0.8}
    )
    assert classifier.manifest.validation_logit_error < 0.01
    probabilities, labels = run_export(classifier, tmp_path / "model.onnx", [IMAGES])
    assert labels == classifier.predict(IMAGES)
    np.testing.assert_allclose(probabilities, classifier.predict_proba(IMAGES), atol=0.1)


def test_the_resize_is_exact_in_openvino_too(compile_in_openvino, tmp_path):
    (tmp_path / "resize.onnx").write_bytes(build_resize_model((56, 70)))
    resize = compile_in_openvino(tmp_path / "resize.onnx")
    for size in ((3000, 4000), (301, 97), (1, 1), (45, 333)):
        pixels = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
        np.testing.assert_array_equal(resize(pixels[None])[0][0], Image.fromarray(pixels).resize((70, 56)))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("cnn", {"unknown": "other", "min_recall": {"nine": 0.6}}),
        ("cnn", {"normal": "three", "max_missed": 0.2}),
        ("multilabel", {"unknown": "other"}),
        ("frozen", {}),
    ],
)
def test_every_output_follows_predict_in_both_runtimes(name, options, request, compile_in_openvino, tmp_path, run_cli):
    run = shutil.copytree(request.getfixturevalue(f"{name}_classifier").directory.path, tmp_path / "run")
    classifier, path = tailwise.decide(run, review_share=0.4, **options), tmp_path / "model.onnx"
    assert run_cli("export", run, "--out", path, "--review").status == 0
    images = np.concatenate([IMAGES[::3], load_digit_images(4, 8)])[..., None].repeat(3, 3)
    session = onnxruntime.InferenceSession(path)
    probabilities, labels, marks = session.run(None, {"image": images})
    classes = np.array(json.loads(session.get_modelmeta().custom_metadata_map["classes"]))
    expected = list(classifier.predictor.iter_results(images, "exact"))
    names = [tuple(classes[row == 1]) if name == "multilabel" else (classes[row],) for row in labels]
    assert names == [result.labels for result in expected]
    assert ("unknown" in options) == any("other" in row for row in names)
    assert marks.tolist() == [bool(result.review_reason) for result in expected] and 0 < marks.mean() < 1
    np.testing.assert_allclose(probabilities, [result.probabilities for result in expected], atol=1e-3)
    compiled_model = compile_in_openvino(path)
    compiled_model(images[:1, :5])
    outputs = compiled_model(images)
    for index, values in enumerate((probabilities, labels, marks)):
        np.testing.assert_allclose(outputs[index].astype(float), values.astype(float), atol=1e-3)

    nodes = onnx.load(path).graph.node
    assert {node.domain + node.op_type for node in nodes} <= set(PORTABLE_OPERATORS.split())
    cast_types = {node.attribute[0].i for node in nodes if node.op_type == "Cast"}
    assert cast_types <= {TensorProto.FLOAT, TensorProto.INT64}
    assert [node.op_type for node in nodes if "image" in node.input] == ["Cast"]
