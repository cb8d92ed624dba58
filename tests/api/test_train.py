"""`train`, `evaluate` and `predict`, end to end."""

import json
import shutil

import numpy as np
import pytest
from helpers import (
    LENET_OPTIONS,
    have_same_weights,
    load_digit_images,
    load_digit_pairs,
    parse_csv_rows,
    run_python,
    save_image,
    write_digit_directories,
)

import tailwise
from tailwise.artifacts.outputs import StoredOutputs


def read_validation_outputs(classifier):
    return StoredOutputs.decode_safetensors(classifier.read_file("validation.safetensors"))


def test_the_command_line_from_directory_to_labels(digits, tmp_path, run_cli):
    run = tmp_path / "run"
    result = run_cli(
        "train", digits / "train", "--out", run, "--test", digits / "test", "--model", "fast-cnn-tiny", "--epochs", 20
    )
    assert result.status == 0 and "alpha = 16: the default for a cosine head" in result.out
    assert result.out.index("Balanced accuracy") < result.out.index("Macro F1") < result.out.index("recall")
    scores = json.loads(run_cli("evaluate", run, digits, "--json").out)
    assert scores["images"] == 120 and scores["balanced_accuracy"] > 0.75
    assert scores["groups"]["few"] is None
    assert scores["confusion"] == json.loads((run / "metrics.json").read_text())["test"]["confusion"]
    assert run_cli("predict", run, digits / "test", "--out", tmp_path / "labels.csv").status == 0
    rows = parse_csv_rows((tmp_path / "labels.csv").read_text())
    assert list(rows[0]) == [
        "path",
        "label",
        "confidence",
        "review",
        "p_eight",
        "p_nine",
        "p_three",
        "error",
        "novelty",
        "review_reason",
    ]
    assert all(row["confidence"] == row[f"p_{row['label']}"] for row in rows)
    assert np.mean([row["label"] in row["path"].replace("\\", "/").split("/")[-2] for row in rows]) == pytest.approx(
        scores["accuracy"]
    )


def test_prediction_needs_no_torch_no_cache_and_no_network(frozen_classifier, digits, tmp_path):
    program = "import sys, tailwise; print(*tailwise.load(sys.argv[1]).predict(sys.argv[2])); print(*sys.modules)"
    environment = {
        "TAILWISE_CACHE_DIR": str(tmp_path / "none"),
        "HF_HOME": str(tmp_path / "none"),
        "HF_HUB_OFFLINE": "1",
    }
    moved = shutil.copytree(frozen_classifier.directory.path, tmp_path / "moved")
    labels, modules = run_python("-c", program, moved, digits / "test" / "nine", **environment).splitlines()
    assert labels.split() == frozen_classifier.predict(digits / "test" / "nine")
    assert not {"torch", "timm", "huggingface_hub", "sklearn"} & set(modules.split())


def test_frozen_mode_learns_and_cross_validates_alpha(frozen_classifier, digits):
    assert frozen_classifier.evaluate(digits).balanced_accuracy > 0.75
    assert "cross-validation" in frozen_classifier.manifest.alpha_chosen_by
    assert frozen_classifier.alpha in [trial["alpha"] for trial in frozen_classifier.metrics["search"]]
    assert frozen_classifier.metrics["validation"]["images"] == 205 == sum(frozen_classifier.manifest.learned_counts)


@pytest.mark.parametrize("fixture_name", ["cnn_classifier", "frozen_classifier"])
def test_an_image_does_not_depend_on_its_batch(fixture_name, request):
    classifier = request.getfixturevalue(fixture_name)
    images = [*load_digit_images(8, 5, 140), np.full((8, 8), 255, np.uint8)]
    alone = np.concatenate([classifier.predict_proba(image) for image in images])
    np.testing.assert_allclose(classifier.predict_proba(images), alone, atol=1e-4)


@pytest.mark.parametrize("mode", ["frozen", "finetune"])
def test_any_timm_model_from_a_local_directory(mode, download_weights, digits, tmp_path):
    weights = shutil.copytree(download_weights("test_resnet.r160_in1k").directory, tmp_path / "weights")
    epochs = 12 if mode == "finetune" else None
    classifier = tailwise.train(digits, tmp_path / "run", mode=mode, model=weights, image_size=32, epochs=epochs)
    assert classifier.metrics["test"]["balanced_accuracy"] > 0.55
    classifier.export(tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx").stat().st_size > 100_000


def test_weights_that_cannot_be_downloaded_get_advice(digits, tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(ValueError, match="--mode scratch"):
        tailwise.train(digits, tmp_path / "run")


@pytest.mark.parametrize("method", ["logit-adjust-after", "retrain-classifier", "tau-norm", "mixup"])
def test_staged_methods_train_a_network_and_remove_the_prior_once(method, tmp_path):
    # Labels that the pixels say nothing about: all that a model can learn is the prior.
    images = np.random.default_rng(0).integers(126, 130, (301, 16, 16), np.uint8)
    classifier = tailwise.train((images, np.arange(301) % 10 == 0), tmp_path, method=method, **LENET_OPTIONS)
    assert classifier.predict_proba(images).mean(0) == pytest.approx([0.9, 0.1], abs=0.05)
    assert tailwise.decide(tmp_path, prior="uniform").predict_proba(images).mean(0) == pytest.approx(
        [0.5, 0.5], abs=0.1
    )


def test_test_labels_steer_nothing_and_a_seed_fixes_the_model(tmp_path):
    train, (images, labels) = load_digit_pairs(40, 12), (load_digit_images(1, 20, 100), np.arange(20) % 2)
    first, second, other = (
        tailwise.train(
            {"train": train, "test": (images, test_labels)}, tmp_path / name, seed=seed, effort="high", **LENET_OPTIONS
        )
        for name, test_labels, seed in (("a", labels, 0), ("b", labels[::-1], 0), ("c", labels, 1))
    )
    assert have_same_weights(tmp_path / "a", tmp_path / "b") and not have_same_weights(
        tmp_path / "a", other.directory.path
    )
    assert (first.alpha, first.manifest.calibration) == (second.alpha, second.manifest.calibration)
    assert len(first.metrics["search"]) == 3


def test_classes_match_by_name_and_unknown_ones_are_named(cnn_classifier, tmp_path, run_cli):
    write_digit_directories(tmp_path, {"Nine": (9, 10), "three": (3, 10)})
    scores = cnn_classifier.evaluate(tmp_path)
    assert scores.classes["eight"]["recall"] is None and scores.balanced_accuracy > 0.8
    write_digit_directories(tmp_path, {"seven": (7, 5)})
    assert cnn_classifier.evaluate(tmp_path).images == 25
    assert (
        "not trained on, whose images count as mistakes: seven"
        in run_cli("evaluate", cnn_classifier.directory.path, tmp_path).out
    )


def test_tiny_classes_train_and_are_listed(tmp_path, run_cli):
    data = write_digit_directories(tmp_path / "data", {"a": (0, 50), "b": (1, 2), "c": (2, 1)})
    result = run_cli("train", data, "--out", tmp_path / "run", "--model", "lenet", "--epochs", 1)
    assert "Could not be validated: b, c" in result.out
    assert tailwise.load(tmp_path / "run").manifest.learned_counts[1:] == [2, 1]


@pytest.mark.parametrize(
    ("counts", "batch_size", "method"),
    [((9, 8), 16, "plain"), ((3, 2), 64, "plain"), ((1, 1), 64, "mixup"), ((20, 13), 16, "mixup")],
)
def test_uneven_batches_train(tmp_path, counts, batch_size, method):
    options = {"model": "resnet8", "epochs": 1, "validation_share": 0, "recipe": {"batch_size": batch_size}}
    classifier = tailwise.train(load_digit_pairs(*counts), tmp_path, method=method, **options)
    assert np.isfinite(classifier.predict_proba(load_digit_images(0, 2))).all()
    assert classifier.metrics["validation"] is None and "No image could be held out" in (
        tmp_path / "report.html"
    ).read_text("utf-8")


def test_names_come_back_as_typed(tmp_path, run_cli):
    names = ["1", "2", "10", "007", "=1+1", "NA", "None", "Größe", "日本"]
    images, labels = load_digit_pairs(*[6] * len(names))
    classifier = tailwise.train((images, np.array(names)[labels]), tmp_path / "run", **LENET_OPTIONS)
    assert classifier.classes == ["1", "2", "007", "10", "=1+1", "Größe", "NA", "None", "日本"]
    assert tailwise.load(tmp_path / "run").classes == classifier.classes
    tailwise.decide(classifier, min_recall={"=1+1": 0.9})
    path = save_image(tmp_path / "one.png", images[labels == 4][0])
    out = run_python("-m", "tailwise", "predict", tmp_path / "run", path, PYTHONIOENCODING="ascii")
    assert "p_日本" in out
    assert "\\u65e5" in run_python("-m", "tailwise", "decide", tmp_path / "run", PYTHONIOENCODING="ascii")
    mistakes = (tmp_path / "run" / "mistakes.csv").read_text("utf-8")
    assert ",'=1+1" in mistakes and ",=1+1" not in mistakes + out


def test_groups_and_copies_never_cross_the_split(tmp_path):
    lines = ["image,label,patient"]
    for index, label in enumerate(np.repeat(range(3), (35, 20, 5))):
        image = np.random.default_rng(index).integers(0, 256, (8, 8), np.uint8)
        lines.append(f"{save_image(tmp_path / f'{index}.png', image).name},{'abc'[label]},p{index // 5}")
    lines += [f"{shutil.copy(tmp_path / f'{index}.png', tmp_path / f'copy{index}.png').name},a," for index in range(35)]
    (tmp_path / "labels.csv").write_text("\n".join(lines))
    classifier = tailwise.train(tmp_path / "labels.csv", tmp_path / "run", group="patient", **LENET_OPTIONS)
    held_out_names = {
        name.replace("\\", "/").rpartition("/")[2][:-4] for name in read_validation_outputs(classifier).names
    }
    patients = {int(name) // 5 for name in held_out_names if name.isdigit()}
    assert patients and 11 not in patients
    complete = [index for index in range(60) if index // 5 in patients]
    assert held_out_names == {*map(str, complete), *(f"copy{index}" for index in complete if index < 35)}
    assert classifier.metrics["findings"]["classes too small to validate"] == ["c"]


def test_a_run_that_diverges_stops_with_the_cause(tmp_path):
    with pytest.raises(ValueError, match=r"diverged.*learning rate"):
        tailwise.train(
            load_digit_pairs(30, 10), tmp_path, alpha=1000, recipe={"learning_rate": 1e6, "clip": 0}, **LENET_OPTIONS
        )
    assert not list(tmp_path.glob("model.*"))


@pytest.mark.parametrize(
    ("classes", "options", "cause"),
    [
        ({}, [], "holds no images"),
        ({"a": (0, 3)}, [], "only one class"),
        ({"a": (0, 3), "b": (1, 3), "hollow": (2, 0)}, [], "hollow is empty"),
        *(
            ({"a": (0, 3), "b": (1, 3)}, options, cause)
            for options, cause in (
                (["--alpha", "-1"], "positive finite"),
                (["--alpha", "much"], "auto or a positive number"),
                (["--method", "focl"], "Did you mean 'focal'"),
                (["--mode", "fast"], "Unknown mode"),
                (["--model", "resnet1800"], "Did you mean"),
                (["--epochs", "0"], "epochs"),
                (["--device", "abacus"], "cannot be used"),
                (["--min-recall", "z=0.9"], "Unknown class 'z'"),
                (["--group", "patient"], "no columns"),
            )
        ),
    ],
)
def test_bad_input_gets_one_plain_message(tmp_path, run_cli, classes, options, cause):
    for name in ("", *classes):
        (tmp_path / "data" / name).mkdir()
    result = run_cli(
        "train",
        write_digit_directories(tmp_path / "data", classes),
        "--out",
        tmp_path / "run",
        "--model",
        "lenet",
        *options,
    )
    assert result.status == 2 and cause in result.err and "Traceback" not in result.err and not result.out
    assert not (tmp_path / "run").exists()


def test_the_demo_shows_both_alphas_and_leaves_a_run_that_predicts(tmp_path, run_cli):
    result = run_cli("demo", "--out", tmp_path)
    assert "alpha = 1 " in result.out and "alpha = 16" in result.out
    labels = tailwise.load(tmp_path).predict(tmp_path / "samples")
    assert sum(label == str(digit) for digit, label in enumerate(labels)) >= 7


def test_two_processes_write_one_run(digits, tmp_path, download_weights):
    download_weights("vit_small_patch14_dinov2.lvd142m")
    program = tmp_path / "program.py"
    program.write_text(TWO_PROCESSES)
    run_python(
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        2,
        program,
        digits,
        tmp_path,
    )
    for name in ("whole", "frozen"):
        metrics = tailwise.load(tmp_path / name).metrics
        first, second = metrics["images_per_process"]
        assert min(first, second) > 0 and metrics["test"]["balanced_accuracy"] > 0.6 and len(metrics["search"]) > 1
    complete = tailwise.load(tmp_path / "whole")
    split_size = 205 - complete.metrics["validation"]["images"]
    assert sum(complete.metrics["images_per_process"]) == 6 * split_size + 205  # Six epochs, and one to refit.
    assert sum(complete.manifest.learned_counts) == 205
    assert sum(metrics["images_per_process"]) == 205
    assert have_same_weights(tmp_path / "whole", tmp_path / "resumed")


TWO_PROCESSES = """
import contextlib, sys, tailwise
from tailwise.training import loop

data, out = sys.argv[1:]
options = dict(model="fast-cnn-tiny", epochs=6, effort="high", method="deferred-resample", recipe={"batch_size": 32})
tailwise.train(data, f"{out}/whole", **options)
loop._CHECKPOINT_INTERVAL_SECONDS, run_epoch = 0, loop._EpochRunner.run_epoch
loop._EpochRunner.run_epoch = lambda *arguments: sys.exit() if arguments[1] == 3 else run_epoch(*arguments)
with contextlib.suppress(SystemExit):
    tailwise.train(data, f"{out}/resumed", **options)
loop._EpochRunner.run_epoch = run_epoch
tailwise.train(data, f"{out}/resumed", resume=True, **options)
tailwise.train(data, f"{out}/frozen", mode="frozen", image_size=28)
"""


@pytest.mark.parametrize("counts", [(50, 2, 1), (1, 1)])
def test_no_options_on_tiny_classes(download_weights, tmp_path, counts):
    download_weights("vit_small_patch14_dinov2.lvd142m")
    classifier = tailwise.train(load_digit_pairs(*counts), tmp_path, image_size=28)
    assert classifier.predict(load_digit_images(0, 1)) == ["0"]
    assert str(len(counts) - 1) in classifier.metrics["findings"]["classes too small to validate"]
