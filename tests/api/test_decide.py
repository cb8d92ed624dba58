"""`decide`, and the decision options of `train`."""

import inspect

import numpy as np
import pytest
from helpers import LENET_OPTIONS, load_digit_images, load_digit_pairs, load_photo, parse_csv_rows

import tailwise
from tailwise.cli.main import train_classifier

IMAGES = np.concatenate([load_digit_images(digit, 40, 130) for digit in (3, 8, 9)])


def test_decide_changes_labels_but_not_probabilities(run, cnn_classifier, run_cli):
    assert "false alarms" in run_cli("decide", run, "--normal", "three", "--max-false-alarms", "0.7").out
    changed = tailwise.load(run)
    assert changed.predict(IMAGES).count("three") < cnn_classifier.predict(IMAGES).count("three") - 5
    np.testing.assert_array_equal(changed.predict_proba(IMAGES), cnn_classifier.predict_proba(IMAGES))
    assert "per 1,000" in (run / "report.html").read_text("utf-8")
    assert tailwise.decide(run, goal="balanced").predict(IMAGES) == cnn_classifier.predict(IMAGES)


def test_an_unsupported_limit_states_what_the_images_support(run, run_cli):
    output = run_cli("decide", run, "--min-recall", "nine=0.99").out
    (limit,) = tailwise.load(run).metrics["limits"]
    assert not limit["is_met"] and limit["required_images"] == 299 and limit["supported"] < 0.8
    for text in (output, (run / "report.html").read_text("utf-8")):
        assert "Limit NOT met" in text and f"{limit['missing_images']} more" in text and "at least 99.0%" not in text
    assert (
        "Limit met at 80% confidence" in run_cli("decide", run, "--min-recall", "three=0.9", "--confidence", "0.8").out
    )
    assert tailwise.decide(run, confidence=0.9).manifest.decision.min_recall == {"three": 0.9}


@pytest.mark.parametrize("options", [["--min-recall", "eight=0.5"], ["--goal", "f1"]])
def test_a_dropped_limit_is_named(run, run_cli, options):
    assert "Dropped" not in run_cli("decide", run, "--min-recall", "nine=0.6").err
    assert "Dropped the earlier limit --min-recall nine=0.6" in run_cli("decide", run, *options).err


def test_test_outputs_are_stored_and_rescored(run, cnn_classifier, digits):
    assert tailwise.decide(run).metrics["test"] == cnn_classifier.metrics["test"]
    changed = tailwise.decide(run, normal="three", max_false_alarms=0.7)
    assert (
        changed.metrics["test"]["confusion"]
        == changed.evaluate(digits).confusion
        != cnn_classifier.metrics["test"]["confusion"]
    )


def test_resume_on_a_finished_run_applies_new_options(tmp_path):
    data, images = load_digit_pairs(40, 30), load_digit_images(1, 20, 100)
    tailwise.train(data, tmp_path, test=(images, [1] * 20), **LENET_OPTIONS)
    weights = (tmp_path / "model.safetensors").stat().st_mtime_ns
    options = {"test": (images[:8], [0] * 8), "goal": "accuracy", "min_recall": {"1": 0.5}}
    classifier = tailwise.train(data, tmp_path, resume=True, **options, **LENET_OPTIONS)
    assert classifier.metrics["test"]["classes"]["0"]["support"] == classifier.metrics["test"]["images"] == 8
    assert (classifier.manifest.decision.goal, classifier.metrics["limits"][0]["class"]) == ("accuracy", "1")
    assert (tmp_path / "model.safetensors").stat().st_mtime_ns == weights


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '{"eight": 2, "nine": 1, "three": 1}'),
        ("a.csv", "class;share\nthree;0,25\nnine;0,25\neight;0,5\n"),
        ("a.csv", "eight,50%\nnine,25%\nthree,25%"),
    ],
)
def test_a_prior_from_a_file_moves_the_probabilities_by_bayes_rule(run, cnn_classifier, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    expected = cnn_classifier.predict_proba(IMAGES) / cnn_classifier.manifest.counts * [2, 1, 1]
    probabilities = tailwise.decide(run, prior=tmp_path / name).predict_proba(IMAGES)
    np.testing.assert_allclose(probabilities, expected / expected.sum(1, keepdims=True), atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--goal", "speed"], "Unknown goal 'speed'"),
        (["--min-recall", "nine=95"], "got 95. For 95%, pass 0.95"),
        (["--min-recall", "nine"], "CLASS=0.95"),
        (["--normal", "three"], "exactly one of"),
        (["--max-missed", "0.1"], "exactly one of"),
        (["--prior", "none.csv"], "none.csv"),
        (["--review-share", "2"], "review_share must be in"),
        (["--confidence", "1"], "confidence must be in"),
        (["--confidence", "high"], "got 'high'"),
    ],
)
def test_invalid_options_change_nothing(run, run_cli, options, message):
    manifest = (run / "model.json").read_bytes()
    result = run_cli("decide", run, *options)
    assert result.status == 2 and message in result.err and (run / "model.json").read_bytes() == manifest


def test_unfamiliar_images_are_marked_for_review(frozen_classifier, run):
    crops = [np.asarray(load_photo().crop((8 * index, 20, 8 * index + 8, 28))) for index in range(10)]
    assert np.mean([row.review_reason == "unfamiliar image" for row in frozen_classifier.predictions(crops)]) > 0.7
    assert np.mean([row.review for row in frozen_classifier.predictions(load_digit_images(3, 50, 125))]) < 0.25
    assert not any(row.review for row in tailwise.decide(run, review_share=0).predictions(crops))


def test_an_improbable_label_is_marked_with_its_reason(run, digits, run_cli):
    output = run_cli("decide", run, "--normal", "three", "--max-false-alarms", "0.8").out
    assert "on new images expect" in output
    rows = parse_csv_rows(run_cli("predict", run, digits / "test").out)
    improbable = [row for row in rows if float(row["confidence"]) < 0.1]
    assert improbable and all(row["review"] == "true" for row in improbable)
    assert "low confidence" in {row["review_reason"] for row in improbable}
    assert all(float(row["fault_probability"]) == pytest.approx(1 - float(row["p_three"]), abs=1e-5) for row in rows)


def test_python_keywords_are_typed_and_match_the_command_line(run):
    parameters = inspect.signature(tailwise.train).parameters
    assert parameters.keys() - inspect.signature(train_classifier).parameters.keys() == {
        "loss",
        "recipe",
        "validation_share",
    }
    assert (parameters["confidence"].default, parameters["confidence"].annotation) == (0.95, float)
    for function in (tailwise.train, tailwise.decide, tailwise.inspect):
        kinds = {parameter.kind for parameter in inspect.signature(function).parameters.values()}
        assert inspect.Parameter.VAR_KEYWORD not in kinds
    with pytest.raises(ValueError, match="Did you mean 'min_recall'"):
        tailwise.decide(run, min_recal={"nine": 0.5})


def test_unknown_images_get_their_own_label_unless_a_limit_protects_the_class(run, digits):
    images = np.concatenate([load_digit_images(4, 60), load_digit_images(6, 60)])
    before = tailwise.load(run).predict(images)
    classifier = tailwise.decide(run, unknown="other", review_share=0.2)
    predictions = list(classifier.predictions(images))
    assert sum(prediction.label == "other" for prediction in predictions) > 30
    for prediction, label in zip(predictions, before, strict=True):
        assert prediction.label == ("other" if prediction.review_reason == "unfamiliar image" else label)
    assert (
        classifier.evaluate(digits / "test").accuracy < tailwise.decide(run, unknown="none").evaluate(digits).accuracy
    )
    limited = tailwise.decide(run, min_recall={"eight": 0.8}).predict(images)
    assert tailwise.decide(run, unknown="other").predict(images).count("eight") == limited.count("eight") > 0
    with pytest.raises(tailwise.InputError, match="not one of the classes"):
        tailwise.decide(run, unknown="nine")
