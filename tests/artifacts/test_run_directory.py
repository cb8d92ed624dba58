"""Run directories: released formats, resuming, atomic commits, and damage."""

import errno
import itertools
import json
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import LENET_OPTIONS, ROOT, have_same_weights, load_digit_images, load_digit_pairs

import tailwise
from tailwise.artifacts.migrations import FORMAT_VERSION
from tailwise.training import loop

IMAGES = load_digit_images(8, 6, 150)


@pytest.mark.parametrize("directory", sorted((ROOT / "tests" / "runs").iterdir()), ids=lambda path: path.name)
def test_a_run_directory_of_each_format_opens_whole(directory, tmp_path, run_cli):
    run = shutil.copytree(directory, tmp_path / "run")
    expected = json.loads((run / "expected.json").read_text())
    images = np.array(expected["images"], np.uint8)
    classifier = tailwise.load(run)
    assert classifier.predict(images) == expected["labels"]
    np.testing.assert_allclose(classifier.predict_proba(images), expected["probabilities"], atol=1e-3)
    assert classifier.compute_heatmaps(images[:1]).shape[:2] == (1, len(classifier.classes))
    assert classifier.evaluate((images, expected["labels"])).accuracy == 1
    assert run_cli("decide", run).status == 0 and tailwise.decide(run).predict(images) == expected["labels"]
    assert tailwise.decide(run, goal="f1").manifest.decision.goal == "f1"
    assert json.loads((run / "model.json").read_text())["format_version"] == FORMAT_VERSION
    classifier.export(tmp_path / "model.onnx")


def test_a_model_is_replaced_only_with_overwrite_and_other_files_stay(run, run_cli, digits):
    (run / "notes.txt").write_text("mine")
    result = run_cli("train", digits, "--out", run)
    assert result.status == 2 and "--overwrite" in result.err
    assert tailwise.train(load_digit_pairs(9, 9), run, overwrite=True, **LENET_OPTIONS).classes == ["0", "1"]
    assert (run / "notes.txt").read_text() == "mine"


def test_files_of_others_are_never_replaced(tmp_path, cnn_classifier, run_cli, digits):
    for name in ("report.html", "labels.csv"):
        (tmp_path / name).write_text("mine")
    with pytest.raises(ValueError, match="did not write"):
        tailwise.train(load_digit_pairs(9, 9), tmp_path, overwrite=True, **LENET_OPTIONS)
    assert run_cli("predict", cnn_classifier.directory.path, digits, "--out", tmp_path / "labels.csv").status == 2
    assert (
        run_cli("export", cnn_classifier.directory.path, "--out", cnn_classifier.directory.path / "model.onnx").status
        == 2
    )
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"] * 2


@pytest.mark.parametrize(
    "options", [{"model": "lenet"}, {"model": "fast-cnn-tiny"}, {"model": "resnet8", "recipe": {"optimizer": "adamw"}}]
)
def test_a_resumed_run_equals_an_uninterrupted_one_across_a_deferred_switch(tmp_path, monkeypatch, options):
    data, options = load_digit_pairs(60, 10), options | {"epochs": 4, "method": "deferred-resample"}
    tailwise.train(data, tmp_path / "whole", **options)
    monkeypatch.setattr(loop, "_CHECKPOINT_INTERVAL_SECONDS", 0)
    epochs, run_epoch = [], loop._EpochRunner.run_epoch

    def interrupt_third_epoch(self, epoch, advance):
        epochs.append(epoch)
        if len(epochs) == 3:
            raise KeyboardInterrupt
        return run_epoch(self, epoch, advance)

    monkeypatch.setattr(loop._EpochRunner, "run_epoch", interrupt_third_epoch)
    run = tmp_path / "broken"
    with pytest.raises(KeyboardInterrupt):
        tailwise.train(data, run, **options)
    for attempt in (lambda: tailwise.load(run), lambda: tailwise.train(data, run, **options)):
        with pytest.raises(ValueError, match=r"unfinished.*--resume"):
            attempt()
    with pytest.raises(ValueError, match="other data or settings"):
        tailwise.train(data, run, resume=True, seed=1, **options)
    for _ in range(2):
        tailwise.train(data, run, resume=True, **options)
    assert epochs == [0, 1, 2, 2, 3, 0, 0, 0]  # Then one epoch for each half, and one to refit.
    assert have_same_weights(tmp_path / "whole", run)


@pytest.mark.parametrize("action", ["overwrite", "decide"])
def test_a_failure_at_any_write_leaves_a_whole_model(run, cnn_classifier, monkeypatch, tmp_path, action):
    def change_run(directory):
        if action == "decide":
            return tailwise.decide(directory, prior="uniform")
        return tailwise.train(load_digit_pairs(4, 4), directory, overwrite=True, model="lenet", epochs=1)

    old, new = (
        cnn_classifier.predict_proba(IMAGES),
        change_run(shutil.copytree(run, tmp_path / "new")).predict_proba(IMAGES),
    )
    states, replace = [], os.replace
    for failing in itertools.count(0, 1 if action == "decide" else 3):
        calls = itertools.count()

        def replace_or_fail(source, target, calls=calls, failing=failing):
            if next(calls) >= failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            replace(source, target)

        directory = shutil.copytree(run, tmp_path / str(failing))
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", replace_or_fail)
            try:
                change_run(directory)
                break
            except OSError:
                pass
        probabilities = tailwise.load(directory).predict_proba(IMAGES)
        states.append(
            "old" if np.array_equal(probabilities, old) else "new" if np.array_equal(probabilities, new) else "mixed"
        )
        assert tailwise.decide(directory, goal="f1").manifest.decision.goal == "f1"
    assert set(states) == {"old", "new"}


def test_a_second_writer_is_refused(run):
    with tailwise.load(run).directory.acquire_lock(), pytest.raises(ValueError, match="Another Tailwise process"):
        tailwise.decide(run, goal="f1")


def test_two_runs_share_a_cache_that_keeps_nothing(digits, tmp_path, monkeypatch):
    monkeypatch.setenv("TAILWISE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TAILWISE_CACHE_GB", "0")
    with ThreadPoolExecutor(2) as pool:
        first, *others = pool.map(tailwise.inspect, [digits] * 6)
    assert others == [first] * 5 and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "name", ["model.json", "model.onnx", "model.safetensors", "references.safetensors", "validation.safetensors"]
)
@pytest.mark.parametrize("damage", ["missing", "cut"])
def test_a_damaged_directory_names_the_file(run, run_cli, digits, name, damage):
    content = (run / name).read_bytes()
    (run / name).unlink()
    if damage == "cut":
        (run / name).write_bytes(content[: len(content) // 2])
    result = run_cli("predict", run, digits)
    assert result.status == 2 and name in result.err and not result.out


def test_one_changed_byte_and_a_newer_format_are_noticed(run):
    content = bytearray((run / "model.onnx").read_bytes())
    content[len(content) // 2] ^= 1
    (run / "model.onnx").write_bytes(content)
    with pytest.raises(ValueError, match=r"model\.onnx"):
        tailwise.load(run).predict(IMAGES)
    (run / "model.json").write_text('{"format_version": 99}')
    with pytest.raises(ValueError, match="newer Tailwise"):
        tailwise.load(run)


def test_a_fuzzed_manifest_gives_a_result_or_a_message(run):
    original, generator, outcomes = (run / "model.json").read_text(), random.Random(0), set()
    values = [None, True, -1, 0, 2, 1e308, 10**30, float("nan"), "", "../x", [], [1], [0, 0], ["a", "b"], {}, {"a": 1}]
    for _ in range(300):
        content = parent = json.loads(original)
        key = generator.choice(list(parent))
        while isinstance(parent[key], dict | list) and parent[key] and generator.random() < 0.8:
            parent = parent[key]
            key = generator.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if generator.random() < 0.2:
            del parent[key]
        else:
            parent[key] = generator.choice(values)
        (run / "model.json").write_text(json.dumps(content))
        try:
            assert np.isfinite(tailwise.load(run).predict_proba(IMAGES[0])).all()
            outcomes.add("result")
        except tailwise.InputError:
            outcomes.add("message")
    assert outcomes == {"result", "message"}
