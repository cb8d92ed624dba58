"""The terminal output of a multi-label run."""

import shutil

from helpers import FAST_CNN_OPTIONS, load_digit_pairs

import tailwise
from tailwise.cli import display


def find_row(output, name):
    return next(line for line in output.splitlines() if line.startswith(name))


def test_each_label_fits_one_line_of_80_columns(multilabel_classifier, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    display.print_training_result(multilabel_classifier)
    output = capsys.readouterr().out
    assert "multi-label" in output and "Mean average precision" in output
    for name, entry in multilabel_classifier.metrics["validation"]["classes"].items():
        cells = find_row(output, name).split()
        assert cells[1:7:2] == [f"{entry[key]:.0%}" for key in ("average_precision", "recall", "precision")]
        assert cells[7:] == [f"{entry['threshold']:.1%}", str(entry["support"])]


def test_decide_shows_how_a_threshold_moves(multilabel_classifier, tmp_path, run_cli):
    run = shutil.copytree(multilabel_classifier.directory.path, tmp_path / "run")
    before = multilabel_classifier.metrics["validation"]["classes"]["odd"]["threshold"]
    assert f"{before:.1%} -> 50.0%" in find_row(run_cli("decide", run, "--goal", "accuracy").out, "odd")


def test_evaluate_gives_one_result_for_every_table_shape(multilabel_classifier, digits, tmp_path, run_cli):
    cells = {"three": ("0,1", "odd"), "eight": ("1,0", "loop"), "nine": ("1,1", "odd|Loop")}
    paths, outputs = sorted(digits.glob("test/*/*.png"))[::8], []
    for index, header in enumerate(("path,loop,odd", "path,labels")):
        rows = [header, *(f"{path},{cells[path.parent.name][index]}" for path in paths)]
        (tmp_path / "labels.csv").write_text("\n".join(rows))
        output = run_cli("evaluate", multilabel_classifier.directory.path, tmp_path / "labels.csv").out
        outputs.append([find_row(output, name) for name in ("Mean average precision", "loop", "odd")])
    assert outputs[0] == outputs[1] and outputs[0][1].endswith(" 10")


def test_evaluate_takes_images_without_any_label(multilabel_classifier, digits, tmp_path, run_cli):
    rows = [f"{path},0,0\n" for path in sorted(digits.glob("test/three/*.png"))[:5]]
    (tmp_path / "labels.csv").write_text("".join(["path,odd,loop\n", *rows]))
    result = run_cli("evaluate", multilabel_classifier.directory.path, tmp_path / "labels.csv")
    assert result.status == 0 and find_row(result.out, "Mean average precision").endswith("-")


def test_a_label_with_two_positives_is_listed_as_not_validated(tmp_path, capsys):
    images, digits = load_digit_pairs(20, 20, 2)
    labels = [[["round"], [], ["round", "rare"]][digit] for digit in digits]
    display.print_training_result(tailwise.train((images, labels), tmp_path, **FAST_CNN_OPTIONS | {"epochs": 1}))
    assert "Could not be validated: rare." in capsys.readouterr().out
    assert "Could not be validated: rare." in (tmp_path / "report.html").read_text("utf-8")
