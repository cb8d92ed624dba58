"""Finished runs stay valid across releases: the same plan keeps its key and its result."""

from dataclasses import replace

import pytest
from training_helpers import create_digit_examples

from tailwise.study.runner import TaskRunner
from tailwise.study.search import GridPoint, RunSpec
from tailwise.study.spec import MethodConfig, TaskConfig
from tailwise.study.splits import TaskSplits

METHOD = MethodConfig(name="plain")
RECIPE = {"optimizer": "sgd", "batch_size": 32, "precision": "float32", "flip": "always", "jitter": 0}
RUN = RunSpec(METHOD, GridPoint(alpha=2.0, learning_rate=0.01), 0)


def create_runner(model="lenet", digest="digits", **recipe):
    task = TaskConfig(name="a", path="a", model=model, epochs=2, device="cpu", methods=[METHOD], recipe=RECIPE | recipe)
    held_out = create_digit_examples(10, 10, 10, skip=100)
    return TaskRunner(task, TaskSplits(create_digit_examples(60, 30, 6), held_out, held_out, (8, 8), digest), {}, {})


@pytest.mark.parametrize(
    ("model", "recipe", "expected_key", "expected_losses"),
    [
        ("lenet", {}, "11756fc55c1d2c4d22174d5ef9f2e33b", [0.526, 0.465]),
        ("fast-cnn", {"optimizer": "adamw", "head": "cosine"}, "6810f5f664faf86482e9ba849bedf895", [0.531, 0.266]),
    ],
)
def test_a_plan_keeps_its_key_and_its_result(model, recipe, expected_key, expected_losses, tmp_path):
    (result,) = create_runner(model, **recipe).train_runs([RUN], tmp_path)
    assert result.key == expected_key, "The keys in docs/results are no longer valid."
    losses = [result.loss[0], result.loss[4]]
    assert losses == pytest.approx(expected_losses, rel=0.02), "Training changed: increment TRAINING_REVISION."


def test_every_input_of_a_run_changes_its_key():
    runs = [RUN, RUN._replace(seed=1), RUN._replace(method=replace(METHOD, name="focal", method="focal"))]
    runs += [RUN._replace(point=RUN.point._replace(**{name: 3.0})) for name in GridPoint._fields]
    runners = [create_runner("resnet8"), create_runner(digest="other"), create_runner(clip=1), create_runner(shift=0)]
    keys = [*map(create_runner().compute_key, runs), *(runner.compute_key(RUN) for runner in runners)]
    assert len(set(keys)) == len(keys)
