"""`predict`: its table, heat maps, summary and --resume."""

import json
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from helpers import load_digit_images, load_photo, parse_csv_rows, save_image
from PIL import Image

import tailwise
from tailwise.cli import prediction_job
from tailwise.data import file_system


def assert_same_rows(actual_text, expected_text):
    """Probabilities may differ in their last digits, because an image's batch may differ."""
    actual, expected = parse_csv_rows(actual_text), parse_csv_rows(expected_text)
    assert [(row["path"], row["label"], row["error"]) for row in actual] == [
        (row["path"], row["label"], row["error"]) for row in expected
    ]
    np.testing.assert_allclose(*([float(row["p_nine"] or 0) for row in rows] for rows in (actual, expected)), atol=1e-4)


@pytest.fixture
def images(digits, tmp_path, monkeypatch):
    """A relative path, so that its rows start with a character that the CSV escapes."""
    monkeypatch.chdir(tmp_path)
    directory = shutil.copytree(digits / "test", tmp_path / "=images")
    (directory / "eight" / "0-empty.png").touch()
    save_image(directory / "eight" / '1 "é",\n.png', load_digit_images(8, 1)[0])
    return "=images"


def test_a_multilabel_table_has_labels_and_no_confidence(multilabel_classifier, digits, tmp_path, run_cli):
    command = ("predict", multilabel_classifier.directory.path, digits / "test", "--out", tmp_path / "labels.csv")
    assert run_cli(*command).status == run_cli(*command).status == run_cli(*command, "--resume").status == 0
    rows, classes = parse_csv_rows((tmp_path / "labels.csv").read_text()), multilabel_classifier.classes
    probability_columns = [f"p_{name}" for name in classes]
    assert list(rows[0]) == ["path", "labels", "review", *probability_columns, "error", "novelty", "review_reason"]
    assert [row["labels"] for row in rows] == list(map(";".join, multilabel_classifier.predict(digits / "test")))
    probabilities = [[float(row[name]) for name in probability_columns] for row in rows]
    np.testing.assert_allclose(probabilities, multilabel_classifier.predict_proba(digits / "test"), atol=1e-5)


def test_heatmap_files_have_safe_distinct_names_and_replace_nothing(cnn_classifier, tmp_path, run_cli):
    names = ("a/x/scan.png", "b/x/scan.png", "b/x/scan.bmp", f"c/-{'é' * 120}:*?.png")
    paths = [save_image(tmp_path / "images" / name, load_photo().resize((300, 100))) for name in names]
    (tmp_path / "images" / "empty.png").touch()
    command = ("predict", cnn_classifier.directory.path, tmp_path / "images", "--heatmaps", maps := tmp_path / "maps")
    assert run_cli(*command).out == run_cli(*command).out == run_cli(*command[:3]).out
    pictures, arrays = sorted(maps.glob("*.png")), sorted(maps.glob("*.npy"))
    assert len(pictures) == len(arrays) == 4 and len(list(maps.iterdir())) == 8
    assert not set(":*?") & set("".join(path.name for path in pictures))
    assert all(path.name.endswith(f"_{cnn_classifier.predict(paths[0])[0]}.png") for path in pictures)
    with Image.open(pictures[0]) as picture:
        assert picture.size == (300, 100)
    np.testing.assert_allclose(np.load(arrays[0]), cnn_classifier.compute_heatmaps(paths[0])[0], atol=1e-3)

    pictures[0].write_text("mine")
    assert run_cli(*command).status == 0
    assert pictures[0].read_text() == "mine" and len(list(maps.iterdir())) == 9
    assert "inside the input" in run_cli(*command[:4], tmp_path / "images" / "maps").err
    assert run_cli(*command[:4], pictures[0]).status == 2


def test_an_unavailable_device_is_refused_before_any_output(cnn_classifier, digits, tmp_path, run_cli):
    result = run_cli("predict", cnn_classifier.directory.path, digits, "--device", "tpu", "--out", tmp_path / "a.csv")
    assert result.status == 2 and "tpu" in result.err and not list(tmp_path.iterdir())


@pytest.mark.parametrize("kept_fraction", [0, 0.003, 0.31, 0.333, 1])
def test_resume_completes_a_table_that_was_cut_anywhere(run, images, tmp_path, run_cli, monkeypatch, kept_fraction):
    monkeypatch.setattr(prediction_job, "_MAX_CACHED_INPUTS", 50)
    out, summary = tmp_path / "out" / "labels.csv", tmp_path / "summary.json"
    command = ("predict", run, images, "--out", out, "--summary", summary)
    first_result = run_cli(*command)
    content, expected = out.read_bytes(), json.loads(summary.read_text())
    out.write_bytes(content[: int(kept_fraction * len(content))])
    result = run_cli(*command, "--resume")
    assert result.status == 0 and result.err.endswith(first_result.err) and list(out.parent.iterdir()) == [out]
    assert_same_rows(out.read_text(), content.decode())
    actual = json.loads(summary.read_text())
    assert (actual["image_count"], actual["unreadable_count"]) == (121, 1)
    assert actual["drift"]["p_value"] == pytest.approx(expected["drift"]["p_value"], rel=0.1)
    for name, counts in expected["classes"].items():
        assert actual["classes"][name]["estimate"] == pytest.approx(counts["estimate"], abs=0.05)


def test_resume_adds_new_images_and_refuses_other_rows(run, images, tmp_path, run_cli):
    command = ("predict", run, images, "--out", out := tmp_path / "labels.csv", "--resume")
    assert run_cli(*command).status == 0
    earlier_text = out.read_text()
    save_image(tmp_path / images / "a.png", load_digit_images(3, 1)[0])
    assert "Resuming after 122 rows" in run_cli(*command).err
    text = out.read_text()
    assert text.startswith(earlier_text) and parse_csv_rows(text)[122]["path"].endswith("a.png")

    out.write_text(text.rstrip() + "my note")
    assert "labels.backup-1.csv" in run_cli(*command).err
    text = out.read_text()

    assert "not among the inputs" in run_cli("predict", run, f"{images}/nine", *command[3:]).err
    assert "needs --out" in run_cli("predict", run, images, "--resume").err
    tailwise.decide(run, prior={"three": 1, "eight": 1, "nine": 500})
    assert "another result" in run_cli(*command).err
    assert out.read_text() == text


def test_a_killed_run_keeps_its_rows_and_the_earlier_output(run, images, tmp_path, run_cli):
    command = ("predict", run, *[images] * 20, "--out", out := tmp_path / "out" / "labels.csv")
    assert run_cli("predict", run, images, "--out", out).status == 0
    earlier_text = out.read_text()
    with subprocess.Popen([sys.executable, "-m", "tailwise", *command]) as process:
        while process.poll() is None and not any(path.stat().st_size > 2000 for path in out.parent.glob("*.partial")):
            time.sleep(0.002)
        process.kill()
    (partial_path,) = out.parent.glob("*.partial")
    row_count = len(parse_csv_rows(partial_path.read_text()))
    assert out.read_text() == earlier_text and 0 < row_count < 20 * 122

    changed_run = shutil.copytree(run, tmp_path / "changed")
    tailwise.decide(changed_run, goal="accuracy")
    assert "another model or decision rule" in run_cli("predict", changed_run, *command[2:], "--resume").err
    assert f"Resuming after {row_count:,} rows" in run_cli(*command, "--resume").err
    assert_same_rows(out.read_text(), earlier_text + earlier_text.partition("\n")[2] * 19)
    assert list(out.parent.iterdir()) == [out]


def test_the_summary_file_replaces_only_a_summary(cnn_classifier, digits, tmp_path, run_cli):
    command = ("predict", cnn_classifier.directory.path, digits / "test", "--summary", path := tmp_path / "a.json")
    assert run_cli(*command).status == run_cli(*command).status == 0
    assert json.loads(path.read_text()) == cnn_classifier.summarize_batch(digits / "test")
    path.write_text("{}")
    assert run_cli(*command).status == 2 and path.read_text() == "{}"
    assert run_cli(*command, "--out", path, "--overwrite").status == 2


def test_a_directory_that_is_sorted_on_disk_keeps_its_order(images, monkeypatch):
    paths = list(file_system.iter_files(images))
    monkeypatch.setattr(file_system, "_SORT_CHUNK_SIZE", 3)
    assert list(file_system.iter_files(images)) == paths == sorted(paths) and len(paths) == 122
