"""Whole studies, from the command line and from Python."""

import re
import shutil

import pytest
from helpers import parse_csv_rows, run_python
from torch import nn

import tailwise
from tailwise.study.results import read_rows
from tailwise.study.runner import TaskRunner
from tailwise.study.running import write_report

STUDY = """
seeds = [0, 1]
methods = [
    "plain",
    {{ name = "$a_b$ & <c>", method = "focal", options = {{ focal_gamma = 1 }}, recipe = {{ alpha_start = 1 }} }},
]
alphas = [2, 4]
learning_rates = [0.01, 0.05]
max_widening = 0
same_rate_control = true
recipe = {{ batch_size = 16 }}

[[data]]
path = "{name}"
cut = "step"
ratio = 3
model = "lenet"
epochs = 3
"""


@pytest.fixture
def small_study(digits):
    return {"seeds": [0], "alphas": [], "model": "lenet", "epochs": 2, "device": "cpu", "data": [{"path": str(digits)}]}


@pytest.fixture
def skip_plots(monkeypatch):
    monkeypatch.setattr("tailwise.study.plots.render_plot", lambda name, tasks: name.encode())


def test_an_interrupted_study_resumes_and_repeats_no_run(digits, tmp_path, run_cli, monkeypatch):
    (tmp_path / "study.toml").write_text(STUDY.format(name=digits.name))
    output_directory = tmp_path / "out"
    command = ["study", tmp_path / "study.toml", "--out", output_directory, "--data", digits.parent, "--workers", 1]
    trained_keys, train_runs = [], TaskRunner.train_runs

    def interrupt_once(self, runs, run_directory):
        if len(trained_keys) == 3:
            trained_keys.append(None)
            raise KeyboardInterrupt
        trained_keys.extend(map(self.compute_key, runs))
        return train_runs(self, runs, run_directory)

    monkeypatch.setattr(TaskRunner, "train_runs", interrupt_once)
    interrupted = run_cli(*command)
    assert interrupted.status != 0 and "which will take about" in interrupted.err
    assert run_cli(*command).status == 0
    assert len(trained_keys) == len(set(trained_keys)) >= 13
    with monkeypatch.context() as upgraded:
        upgraded.setattr("tailwise.study.runner.TRAINING_REVISION", 99)
        assert int(re.search(r"(\d+) runs are left", run_cli(*command, "--dry-run").err)[1]) >= 12

    rows = parse_csv_rows((output_directory / "runs.csv").read_text("utf-8"))
    tuned_arms = {row["arm"] for row in rows if row["trial"] == "True"}
    assert len(tuned_arms) == 4
    for arm in tuned_arms:
        trials = [row for row in rows if row["arm"] == arm and row["seed"] == "0"]
        assert len(trials) == 2 and min(trials, key=lambda row: float(row["validation_loss"]))["chosen"] == "True"
    assert {(row["imbalance"], row["optimizer"], row["head"]) for row in rows} == {("step 3", "sgd", "linear")}
    assert max(float(row["test_prior_removed"]) for row in rows) > 0.6
    markdown = (output_directory / "results.md").read_text("utf-8")
    assert re.search(r"\| plain \| 1 \| 0.0[15] † \| 2 \|", markdown) and "±" in markdown
    assert r"\$a\_b\$ \&" in (output_directory / "results.tex").read_text("utf-8")
    assert len(list(output_directory.glob("*.png"))) == 6

    # runs.csv alone is enough to resume, and to redraw the tables.
    monkeypatch.setattr("tailwise.study.plots.PLOTS", {})
    shutil.rmtree(output_directory / "runs")
    expected = (output_directory / "runs.csv").read_bytes()
    assert run_cli(*command).err.count("0 runs are left") == 1 and not (output_directory / "runs").exists()
    assert (output_directory / "runs.csv").read_bytes() == expected
    write_report(read_rows(output_directory / "runs.csv"), tmp_path / "redrawn")
    assert (tmp_path / "redrawn" / "results.md").read_text("utf-8") == markdown


def test_foreign_and_edited_files_are_backed_up(small_study, tmp_path, skip_plots):
    foreign_files = {"runs.csv": b"my,table\n\xff", "results.md": b"my notes", "learning-curves.png": b"my plot"}
    for name, content in foreign_files.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / "mine.json").write_text("[1]")
    (row,) = tailwise.run_study(small_study, tmp_path)
    backups = {path.name.replace(".backup-1", ""): path.read_bytes() for path in tmp_path.glob("*.backup-*")}
    assert backups == foreign_files and (tmp_path / "runs" / "mine.json").read_text() == "[1]"

    edited_paths = [tmp_path / "results.tex", tmp_path / "runs" / f"{row['key']}.json"]
    for path in edited_paths:
        path.write_text("an edit")
    (tmp_path / "runs.csv").unlink()
    tailwise.run_study(small_study | {"seeds": [0, 1]}, tmp_path)
    assert all(path.with_stem(f"{path.stem}.backup-1").read_text() == "an edit" for path in edited_paths)
    assert not list(tmp_path.glob("*.backup-2*"))


def test_rows_that_a_smaller_study_drops_are_not_repeated_later(small_study, tmp_path, skip_plots):
    expected = tailwise.run_study(small_study | {"seeds": [0, 1]}, tmp_path)
    shutil.rmtree(tmp_path / "runs")
    assert tailwise.run_study(small_study, tmp_path) == expected[:1]
    assert [path.stem for path in (tmp_path / "runs").iterdir()] == [expected[1]["key"]]


def test_every_method_takes_the_same_number_of_steps(small_study, tmp_path, skip_plots):
    methods = ["plain", "undersample", "oversample", "deferred-resample", "mixup", "ldam", "tau-norm"]
    rows = tailwise.run_study(small_study | {"methods": methods, "recipe": {"batch_size": 16}}, tmp_path, workers=1)
    assert {row["method"]: row["steps"] for row in rows} == dict.fromkeys(methods, 22)
    assert [row["method"] for row in rows if row["tau_norm"] is not None] == ["tau-norm"]


def test_a_diverged_run_is_recorded_and_scored_at_chance(small_study, tmp_path):
    study = small_study | {"learning_rates": [1e9], "alphas": [2], "seeds": [0, 1], "recipe": {"clip": 0}}
    rows = tailwise.run_study(study, tmp_path, workers=1)
    assert {(row["diverged"], round(row["test_raw"], 2)) for row in rows} == {(True, 0.33)}
    assert "(diverged)" in (tmp_path / "results.md").read_text("utf-8")


def test_validation_images_can_come_from_those_that_the_cut_leaves_unused(small_study, tmp_path, skip_plots):
    (row,) = tailwise.run_study(small_study | {"largest": 20, "validation_per_class": 3}, tmp_path)
    assert row["train_images"] == 60 and row["validation_loss"] > 0
    with pytest.raises(tailwise.InputError, match=r"validation_per_class = 3 .* 'nine' has none"):
        tailwise.run_study(small_study | {"largest": 40, "validation_per_class": 3}, tmp_path)


def test_multilabel_data_is_refused(small_study, digits, tmp_path):
    paths = sorted((digits / "train").glob("*/*.png"))
    lines = [f"{path},{path.parent.name}{';odd' * (index % 2)}" for index, path in enumerate(paths)]
    (tmp_path / "labels.csv").write_text("\n".join(["image,labels", *lines]))
    with pytest.raises(tailwise.InputError, match='task = "multiclass"'):
        tailwise.run_study(small_study | {"data": [{"path": str(tmp_path / "labels.csv")}]}, tmp_path / "out")


def test_workers_run_a_users_loss_and_model(digits, tmp_path, skip_plots):
    rows = tailwise.run_study(
        {"seeds": [0], "alphas": [], "epochs": 8, "data": [{"path": str(digits)}]},
        tmp_path,
        workers=2,
        losses={"negated": lambda counts: lambda outputs, labels: nn.functional.cross_entropy(-outputs, labels)},
        models={"linear": lambda classes: nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, classes))},
    )
    scores = {row["arm"]: row["test_raw"] for row in rows}
    assert scores["plain"] > 0.6 and scores["negated"] < 0.2


def test_torchrun_ranks_share_the_runs_without_a_common_directory(small_study, tmp_path, skip_plots):
    study = small_study | {"seeds": [0, 1, 2], "learning_rates": [0.01, 0.05], "max_widening": 0}
    script = tmp_path / "launch.py"
    script.write_text(
        "import os, tailwise, tailwise.study.plots\n"
        "tailwise.study.plots.PLOTS.clear()\n"
        # Rank 1 computes other splits, as it can on another CPU.
        "from tailwise.training.examples import Examples\n"
        "split = Examples.split_holdout\n"
        "Examples.split_holdout = lambda self, fraction, seed: split(self, fraction, seed + int(os.environ['RANK']))\n"
        f"tailwise.run_study({study!r}, os.path.join({str(tmp_path)!r}, os.environ['RANK']))"
    )
    launcher = ("-m", "torch.distributed.run", "--nproc-per-node", 2, "--rdzv-backend", "c10d")
    run_python(*launcher, "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1", script)
    first, second = ({path.stem for path in (tmp_path / rank / "runs").glob("*.json")} for rank in "01")
    assert len(first) == len(second) == 2 and not first & second
    expected = {row["key"]: row["validation_loss"] for row in tailwise.run_study(study, tmp_path / "alone", workers=1)}
    actual = {row.key: row.validation_loss for row in read_rows(tmp_path / "0" / "runs.csv")}
    assert actual == pytest.approx(expected, abs=0.02)
