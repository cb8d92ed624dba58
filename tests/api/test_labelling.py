"""The labelling loop through its commands: suggest, train --corrections --like, and compare."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import LENET_OPTIONS, ROOT, load_digit_images, parse_csv_rows, save_image, write_digit_directories
from PIL import Image, ImageOps
from sklearn.metrics import roc_auc_score

import tailwise
from tailwise.api.correcting import apply_corrections
from tailwise.api.deciding import read_stored_outputs
from tailwise.config.reader import ReaderOptions
from tailwise.curation.corrections import Correction, read_corrections, write_corrections
from tailwise.data.readers.registry import read_source
from tailwise.data.samples import Box


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """Digits that are new to the runs, in directories that name their classes."""
    root = tmp_path_factory.mktemp("pool")
    write_digit_directories(root, {"three": (3, 10)}, skip=120)
    return write_digit_directories(root, {"eight": (8, 40), "nine": (9, 15), "four": (4, 15)}, skip=70)


def read_rows(path):
    return parse_csv_rows(Path(path).read_text("utf-8"))


def correct_data(data, text, directory, **options):
    (path := directory / "fixes.csv").write_text(text, "utf-8")
    options = ReaderOptions(**options)
    return apply_corrections(read_source(data, options), [row for row in read_corrections(path) if row.label], options)


def test_suggest_finds_the_rare_class_and_leaves_out_known_images_and_copies(run, run_cli, digits, pool, tmp_path):
    extra, out = tmp_path / "extra", tmp_path / "todo.csv"
    shutil.copytree(digits / "train" / "nine", extra / "known")
    shutil.copytree(pool / "nine", extra / "copies")
    (extra / "broken.png").write_bytes(b"not an image")
    result = run_cli("suggest", run, pool, extra, digits / "train", "--count", 12, "--out", out)
    rows = read_rows(out)
    assert (result.status, len(rows), list(rows[0])) == (0, 12, ["path", "suggested_label", "reason", "label"])
    assert "broken.png" in result.err
    names = [Path(row["path"]).name for row in rows]
    assert len(set(names)) == 12
    assert not {path.name for path in digits.glob("train/*/*")} & set(names)
    assert sum(name[0] in "94" for name in names) >= 8
    assert all(row["reason"] and not row["label"] for row in rows)

    assert run_cli("suggest", run, pool, "--count", 5, "--class", "eight", "--out", out).status == 0
    assert {Path(row["path"]).parent.name for row in read_rows(out)} == {"eight"}
    out.write_text(edited := out.read_text().replace(",\n", ",eight\n", 1))
    assert "holds labels" in run_cli("suggest", run, pool, "--out", out).err
    assert out.read_text() == edited


def test_suggest_images_takes_images_in_memory_and_checks_its_arguments(cnn_classifier, multilabel_classifier):
    images = list(load_digit_images(9, 8, skip=100))
    images.append(np.asarray(ImageOps.mirror(Image.fromarray(images[0]))))
    indices = [suggestion.input_index for suggestion in cnn_classifier.suggest_images(images)]
    assert len(indices) == len(set(indices)) >= 6
    assert not {0, 8} <= set(indices)
    assert "loop" in multilabel_classifier.suggest_images(images, 1, classes="loop")[0].suggested_label.split(";")
    with pytest.raises(tailwise.InputError, match="Did you mean 'nine'"):
        cnn_classifier.suggest_images(images, classes=["nina"])
    with pytest.raises(tailwise.InputError, match="count must be a positive integer, got 0"):
        cnn_classifier.suggest_images(images, 0)


def test_novelty_separates_an_unseen_digit(frozen_classifier, pool):
    predictions = list(frozen_classifier.predictions(pool))
    is_unseen = [Path(prediction.path).parent.name == "four" for prediction in predictions]
    assert frozen_classifier.manifest.novelty_entropy_weight > 0
    assert roc_auc_score(is_unseen, [prediction.novelty for prediction in predictions]) > 0.75


def test_wrong_labels_lead_mistakes_csv_and_corrections_repair_them(frozen_classifier, digits, tmp_path):
    data, fixes = digits / "train", tmp_path / "flips.csv"
    flipped = [str(path) for path in sorted(data.glob("three/*"))[:60:10]]
    write_corrections(fixes, [Correction(path, "eight") for path in flipped])
    like, test = frozen_classifier.directory.path, digits / "test"
    noisy = tailwise.train(data, tmp_path / "noisy", like=like, corrections=fixes, test=test)
    stored = read_stored_outputs(noisy, "test.safetensors")  # From cached features, not from the graph.
    served = list(noisy.predictor.iter_results(stored.names))
    assert stored.logits == pytest.approx(np.array([result.logits for result in served]), abs=0.02)
    assert stored.novelty == pytest.approx([result.novelty for result in served], abs=0.005)
    assert noisy.manifest.preprocessing == frozen_classifier.manifest.preprocessing
    rows = read_rows(tmp_path / "noisy" / "mistakes.csv")[:6]
    assert sum(row["path"] in flipped and row["predicted"] == "three" for row in rows) >= 5
    assert any("Relabelled held-out images: 6." in note for note in noisy.metrics["notes"])
    tailwise.decide(noisy, review_share=0.1)
    assert read_rows(tmp_path / "noisy" / "mistakes.csv")[:6] == rows


def test_added_images_are_trained_on_but_not_scored_and_like_repeats_them(run_cli, digits, pool, tmp_path, monkeypatch):
    monkeypatch.chdir(pool)
    first = tailwise.train(digits, tmp_path / "first", goal="f1", seed=3, validation_share=0.4, **LENET_OPTIONS)
    added = [Correction(str(path.relative_to(pool)), path.parent.name.title()) for path in pool.glob("[nf]*/*")]
    write_corrections(fixes := tmp_path / "fixes.csv", [*added, Correction("absent.png", "")])
    result = run_cli(
        "train", digits, "--like", tmp_path / "first", "--corrections", fixes, "--out", tmp_path / "second"
    )
    assert "Corrections: 30 added, 0 relabelled, 0 excluded. New classes: Four." in result.err
    second = tailwise.load(tmp_path / "second")
    assert (second.manifest.settings["seed"], second.manifest.decision.goal) == (3, "f1")
    assert dict(zip(second.classes, second.manifest.counts, strict=True))["nine"] == 40
    assert second.manifest.frequencies[1:] == pytest.approx(first.manifest.frequencies, rel=0.01)
    assert second.metrics["validation"]["classes"]["Four"]["support"] == 0

    monkeypatch.chdir(tmp_path)
    fixes.unlink()
    third = tailwise.train(digits, "third", like="second", epochs=1)
    assert (third.manifest.counts, third.manifest.settings["model"]) == (second.manifest.counts, "lenet")
    assert third.manifest.settings["recipe"]["epochs"] == 1
    assert not third.suggest_images(pool / "four")


def test_corrections_relabel_exclude_and_keep_test_images_out_of_training(digits, tmp_path):
    three, nine, test = (next(digits.glob(pattern)) for pattern in ("train/three/*", "train/nine/*", "test/nine/*"))
    text = f"Label;Path\nEIGHT;{three}\n<exclude>;{nine}\nthree;{test.parent}/../nine/{test.name}\n"
    image_set, effects = correct_data(digits, text, tmp_path)
    samples = {sample.path: sample for sample in image_set.samples}
    assert (samples[str(three)].label, samples[str(test)].label, samples[str(test)].split) == ("eight", "three", "test")
    assert (str(nine) in samples, effects.added_names, effects.excluded_count) == (False, set(), 1)


def test_corrections_of_boxes_and_of_several_labels(tmp_path):
    for name in "ab":
        save_image(tmp_path / f"{name}.png", np.zeros((20, 20), np.uint8))
    (tmp_path / "boxes.csv").write_text("path,label,xmin,ymin,xmax,ymax\na.png,x,0,0,5,5\na.png,y,6,6,9,9\n")
    text = "path,label,xmin,ymin,xmax,ymax\na.png,y,0,0,5.0,5\nb.png,x,1,1,4,4\n"
    samples = correct_data(tmp_path / "boxes.csv", text, tmp_path)[0].samples
    assert [(sample.label, sample.box[0]) for sample in samples] == [("y", 0), ("y", 6), ("x", 1)]
    with pytest.raises(tailwise.InputError, match="has several boxes"):
        correct_data(tmp_path / "boxes.csv", "path,label\na.png,x\n", tmp_path)
    (tmp_path / "labels.csv").write_text("path,label\na.png,x;y\nb.png,y\n")
    text = "path,label\na.png,<none>\nb.png,y; x\n"
    samples = correct_data(tmp_path / "labels.csv", text, tmp_path, task="multilabel")[0].samples
    assert [sample.labels for sample in samples] == [(), ("x", "y")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,class\na.png,nine\n", "one column `label`"),
        ("path,label\nabsent.png,nine\n", "do not exist: .*absent.png"),
        ("path,label\na.png,nine\n./a.png,three\n", "two labels, 'nine' and 'three'"),
        ("path,label\na.png,<none>\n", "needs multi-label data"),
        ("path,label,xmin\na.png,nine,1\n", "Row 2 .* four numbers"),
    ],
)
def test_invalid_corrections_are_refused(digits, tmp_path, text, message):
    with pytest.raises(tailwise.InputError, match=message):
        correct_data(digits / "test", text, tmp_path)


def test_corrections_file_keeps_formulas_as_text(tmp_path):
    rows = [
        Correction("/a,b.png", "=1+1", Box(0, 0.5, 2, 3), {"note": "-é"}),
        Correction("/c.png", "", None, {"note": ""}),
    ]
    write_corrections(tmp_path / "fixes.csv", rows)
    assert "'=1+1" in (tmp_path / "fixes.csv").read_text("utf-8")
    assert read_corrections(tmp_path / "fixes.csv") == rows


def test_compare_reports_the_paired_difference(run, run_cli, cnn_classifier, multilabel_classifier, digits):
    first = cnn_classifier.directory.path
    assert "within noise" in run_cli("compare", first, run, digits).out.splitlines()[-1]
    second = tailwise.decide(run, prior={"three": 1, "eight": 1e-9, "nine": 1e-9}, goal="accuracy")
    result = json.loads(run_cli("compare", first, run, digits, "--json").out)
    assert result["second"] == pytest.approx(second.evaluate(digits).balanced_accuracy)
    assert result["interval"][0] < result["difference"] < result["interval"][1] < 0
    assert {row["second"] for row in result["changed"]} == {"three"}
    assert "worse" in run_cli("compare", first, run, digits).out.splitlines()[-1]
    assert tailwise.compare(first, run, digits / "train")["includes_overlap"]
    with pytest.raises(tailwise.InputError, match="same task"):
        tailwise.compare(first, multilabel_classifier, digits)


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_older_runs_suggest_and_keep_their_novelty(name, pool):
    classifier = tailwise.load(next((ROOT / "tests" / "runs" / name).rglob("model.json")).parent)
    assert classifier.manifest.novelty_entropy_weight == 0
    assert len(classifier.suggest_images(pool, 5)) == 5
