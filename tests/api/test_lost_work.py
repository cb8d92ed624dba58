"""No command destroys a user's file or edits, and no late failure loses a model."""

import importlib.metadata
import shutil

import numpy as np
import openpyxl
import pytest
from helpers import LENET_OPTIONS, load_digit_images, load_digit_pairs, parse_csv_rows, save_image

import tailwise


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "name", ["run/model.json", "run/model.onnx", "run/model-int8.onnx", "labels.csv", "new.html", "theirs.onnx", "run"]
)
def test_export_replaces_nothing_but_an_export(run, tmp_path, run_cli, name):
    (tmp_path / "labels.csv").write_text("image,label")
    shutil.copy(run / "model.onnx", tmp_path / "theirs.onnx")
    before = read_files(tmp_path)
    assert run_cli("export", run, "--out", tmp_path / name).status == 2 and read_files(tmp_path) == before


def test_an_earlier_export_is_replaced_and_an_edited_one_backed_up(run, tmp_path):
    tailwise.load(run).export(path := tmp_path / "out" / "model.onnx")
    first = path.read_bytes()
    tailwise.decide(run, goal="accuracy").export(path)
    assert path.read_bytes() != first and len(list(path.parent.iterdir())) == 1
    path.write_bytes(edited := path.read_bytes().replace(b"eight", b"EIGHT"))
    tailwise.load(run).export(path)
    assert path.with_name("model.backup-1.onnx").read_bytes() == edited


def test_edited_predictions_survive(run, digits, tmp_path, run_cli):
    out = tmp_path / "out" / "labels.csv"
    for name in ("nine", "three"):
        assert run_cli("predict", run, digits / "test" / name, "--out", out).status == 0
    assert list(out.parent.iterdir()) == [out]
    out.write_text(edited := out.read_text().replace(",three,", ",nine,", 1))
    assert "labels.backup-1.csv" in run_cli("predict", run, digits / "test", "--out", out).err
    assert out.with_name("labels.backup-1.csv").read_text() == edited
    out.write_text("checked;" + edited)
    result = run_cli("predict", run, digits / "test", "--out", out)
    assert result.status == 2 and "--overwrite" in result.err and out.read_text() == "checked;" + edited
    assert run_cli("predict", run, digits / "test", "--out", out, "--overwrite").status == 0
    assert len(parse_csv_rows(out.read_text())) == 120 and len(list(out.parent.iterdir())) == 2
    assert run_cli("predict", run, digits / "test", "--out", run / "mistakes.csv", "--overwrite").status == 2


def test_predictions_in_a_workbook_keep_names_and_edits(tmp_path, run_cli):
    images, labels = load_digit_pairs(9, 9)
    tailwise.train((images, np.array(["=1+1", "Größe"])[labels]), tmp_path / "run", **LENET_OPTIONS)
    command = (
        "predict",
        tmp_path / "run",
        save_image(tmp_path / "日本.png", images[0]),
        "--out",
        out := tmp_path / "a.xlsx",
    )
    assert run_cli(*command).status == run_cli(*command).status == 0
    workbook = openpyxl.load_workbook(out)
    header, row = workbook.active.iter_rows()
    assert [cell.value for cell in header[4:6]] == ["p_=1+1", "p_Größe"] and row[0].value.endswith("日本.png")
    assert (row[1].data_type, row[2].data_type) == ("s", "n")
    workbook.active["Z1"] = "note"
    workbook.save(out)
    assert run_cli(*command).status == 2


@pytest.mark.parametrize("name", ["mistakes.csv", "report.html"])
@pytest.mark.parametrize("action", ["decide", "train"])
def test_edited_files_of_a_run_are_backed_up(run, digits, run_cli, name, action):
    command = ["decide", run, "--goal", "f1"]
    assert run_cli(*command).status == 0 and not list(run.glob("*backup*"))
    (run / name).write_bytes(edited := (run / name).read_bytes() + b"my note")
    if action == "train":
        command = ["train", digits / "train", "--out", run, "--overwrite", "--model", "lenet", "--epochs", 1]
    result = run_cli(*command)
    (backup_path,) = run.glob("*backup*")
    assert backup_path.read_bytes() == edited and backup_path.name in result.err


@pytest.mark.parametrize("min_recall", [{"0": 0.99, "1": 0.99}, {"2": 0.9}])
def test_an_unreachable_limit_leaves_the_model_saved(tmp_path, min_recall):
    images = np.random.default_rng(0).integers(0, 256, (201, 16, 16), np.uint8)
    with pytest.raises(ValueError, match="The model is saved"):
        tailwise.train((images, np.arange(201) // 100), tmp_path, min_recall=min_recall, **LENET_OPTIONS)
    assert tailwise.load(tmp_path).predict_proba(images[0]).shape == (1, 3)


def test_test_classes_are_checked_before_training(tmp_path):
    with pytest.raises(ValueError, match="are not the model's"):
        tailwise.train(
            load_digit_pairs(9, 9), tmp_path / "run", test=(load_digit_images(5, 4), ["x"] * 4), **LENET_OPTIONS
        )
    assert not (tmp_path / "run").exists()


def test_an_interruption_while_scoring_the_test_images_leaves_the_model_saved(tmp_path, monkeypatch):
    def interrupt_scoring(*_):
        raise KeyboardInterrupt

    data, options = (
        load_digit_pairs(9, 9),
        LENET_OPTIONS | {"test": (load_digit_images(0, 4, 100), [0] * 4), "resume": True},
    )
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("tailwise.api.saving.compute_outputs", interrupt_scoring)
        tailwise.train(data, tmp_path, **options)
    assert tailwise.load(tmp_path).metrics["test"] is None
    assert tailwise.train(data, tmp_path, **options).metrics["test"]["images"] == 4


def test_training_needs_no_distribution_named_onnxruntime(tmp_path, monkeypatch):
    find_distribution = importlib.metadata.distribution
    monkeypatch.setattr(
        importlib.metadata, "distribution", lambda name: find_distribution(name.replace("onnxruntime", "absent"))
    )
    assert (
        tailwise.train(load_digit_pairs(9, 9), tmp_path, **LENET_OPTIONS).manifest.versions["onnxruntime"][0].isdigit()
    )


def test_the_demo_refuses_to_replace_another_model(run, run_cli):
    before = read_files(run)
    assert run_cli("demo", "--out", run).status == 2 and read_files(run) == before


def test_control_characters_in_names_never_reach_the_terminal(tmp_path, run_cli):
    images, labels = load_digit_pairs(9, 9)
    names = np.array(["a\x1b]0;title\x07", "b\x9b2J"])
    tailwise.train((images, names[labels]), tmp_path / "run", **LENET_OPTIONS)
    path = save_image(tmp_path / "c\x1b[2J.png", images[0])
    for command in (["predict", tmp_path / "run", path], ["decide", tmp_path / "run", "--goal", "f1"]):
        result = run_cli(*command)
        assert "a\\x1b]0" in result.out and not set("\x1b\x07\x9b") & set(result.out + result.err)
