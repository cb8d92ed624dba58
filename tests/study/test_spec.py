"""Study files: the shipped ones, and invalid ones."""

import random

import pytest

import tailwise
from tailwise.study.search import create_arms
from tailwise.study.spec import SHIPPED_DIRECTORY, read_study

STUDY = """
seeds = [0, 1]
methods = [
    "plain",
    { name = "other", method = "focal", options = { focal_gamma = 1 }, recipe = { alpha_start = 1 } },
]
alphas = [2, 4]
learning_rates = [0.01, 0.05]
same_rate_control = true
recipe = { batch_size = 16 }

[[data]]
path = "images"
cut = "step"
ratio = 3
model = "lenet"
epochs = 3
"""


@pytest.mark.parametrize("name", [path.stem for path in SHIPPED_DIRECTORY.glob("*.toml")])
@pytest.mark.parametrize("full", [False, True])
def test_shipped_studies_name_their_data_and_give_arms_equal_budgets(name, full, tmp_path):
    with pytest.raises(ValueError, match=r"(?s)--data.*(huggingface|github)"):
        read_study(name, tmp_path, full, [], [])
    for directory in ("mnist", "cifar10-lt", "cifar100-lt", "clothing", "coffee-leaf", "infrared-solar"):
        (tmp_path / directory).mkdir()
    tasks = read_study(name, tmp_path, full, [], [])
    assert name != "paper" or (len(tasks) > 3) == full
    for task in tasks:
        budgets = {len(set(arm.initial_points)) for arm in create_arms(task, 0.1) if arm.initial_points}
        assert budgets == {task.trial_count}
        assert name != "methods" or [method.name for method in task.methods] == list(tailwise.METHODS)


def test_fuzzed_study_files_give_tasks_or_an_input_error(tmp_path):
    (tmp_path / "images").mkdir()
    generator, outcomes = random.Random(0), set()
    keys = ["data", "full", "preset", "models", "model", "name", "budget", "recipe", "methods", "path", "alphas"]
    keys += ["seeds", "head_rates", "max_widening", "full_only", "validation_per_class", "other"]
    values = ["0", "-1", "1e999", "nan", "true", '""', '"x"', "[]", "[[]]", "[1]", "[1e-300, 1e300]", '["ldam"]']
    values += ["{}", "{a=1}", "[{}]", "1979-05-27", '"\\u0000"']
    for _ in range(600):
        lines = STUDY.splitlines()
        index = generator.randrange(len(lines))
        key = generator.choice([lines[index].partition("=")[0], generator.choice(keys)])
        replacements = [f"{key} = {generator.choice(values)}"] * 4 + ["", lines[index][: generator.randrange(20)]]
        lines[index] = generator.choice(replacements)
        (tmp_path / "study.toml").write_text("\n".join(lines))
        try:
            tasks = read_study(tmp_path / "study.toml", None, True, [], [])
            outcomes.add(all(create_arms(task, 0.1) for task in tasks))
        except tailwise.InputError:
            outcomes.add(False)
    assert outcomes == {True, False}
