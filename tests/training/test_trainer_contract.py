"""The contract that every registered trainer fulfils, on every available device."""

import json
from dataclasses import fields, replace

import numpy as np
import pytest
from pydantic import TypeAdapter
from safetensors.numpy import load, save
from training_helpers import DEVICES, DINOV2_SMALL, TrainingRun, create_digit_examples, create_runtime, save_timm_model

from tailwise.config.train import TrainConfig
from tailwise.evaluation.novelty import compute_novelty, l2_normalize
from tailwise.models.description import ModelDescription
from tailwise.tasks.registry import MULTICLASS
from tailwise.training.registry import TRAINERS, create_trainer, select_mode
from tailwise.training.result import VALIDATION_SPLIT, select_error_sample

TRAIN = create_digit_examples(60, 30, 15)
TEST = create_digit_examples(20, 20, 20, skip=100)
OPTIONS = {
    "frozen": {"image_size": 28},
    "adapt": {"image_size": 32, "epochs": 8, "recipe": {"learning_rate": 1e-2, "flip": "never", "batch_size": 16}},
    "finetune": {"image_size": 32, "epochs": 12, "recipe": {"learning_rate": 3e-3, "flip": "never", "batch_size": 16}},
    "scratch": {"model": "fast-cnn-tiny", "epochs": 10, "recipe": {"batch_size": 16}},
}


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module", params=TRAINERS)
def run(request, device, download_weights, tmp_path_factory):
    options = dict(OPTIONS[request.param], mode=request.param)
    if request.param == "frozen":
        download_weights(DINOV2_SMALL)
    if request.param in ("adapt", "finetune"):
        options["model"] = save_timm_model(tmp_path_factory.mktemp("weights"), "test_resnet")
    return TrainingRun(TRAIN, runtime=create_runtime(device, exact_features=True), **options)


def test_the_model_learns(run):
    assert run.compute_score(TEST) > 0.7


def test_the_result_is_plain_data(run):
    result = run.result
    assert not any(callable(getattr(result, field.name)) for field in fields(result))
    json.dumps([result.settings, result.alpha_search, result.history, result.notes, result.images_per_process])
    assert result.settings["mode"] == run.plan.mode and result.alpha in run.plan.alphas


def test_validation_outputs_have_one_row_per_example(run):
    result, examples = run.result, run.result.validation_examples
    assert result.validation_logits.shape == (len(examples), 3)
    assert result.validation_novelty.shape == (len(examples),) and result.validation_novelty.min() > 1e-6
    assert np.array_equal(TRAIN.labels[examples.row_indices], examples.labels)
    np.testing.assert_allclose(np.linalg.norm(result.reference_embeddings, axis=1), 1, rtol=1e-5)


def test_the_float32_graph_gives_the_fitted_logits_and_the_embeddings(run):
    examples = run.result.validation_examples
    logits, embeddings = run.run_float32_graph(examples)
    sample_logits = run.run_float32_graph(select_error_sample(examples))[0]
    np.testing.assert_allclose(sample_logits, run.result.fitted_logits, atol=0.01)
    np.testing.assert_allclose(logits, run.compute_logits(examples), atol=0.01)
    distances = compute_novelty(embeddings, run.result.reference_embeddings)
    assert (distances < run.result.validation_novelty + 1e-3).all()
    np.testing.assert_allclose(
        l2_normalize(embeddings), run.result.training_embeddings[examples.row_indices], atol=0.02
    )


def test_the_final_model_is_trained_on_every_example(run):
    assert run.result.class_counts.tolist() == [60, 30, 15]


def test_every_training_example_has_logits_on_the_validation_scale(run):
    logits, result = run.result.training_logits, run.result
    assert logits.shape == (len(TRAIN), 3) and MULTICLASS.compute_validation_score(TRAIN.labels, logits) > 0.6
    assert 0.1 < logits.std(1).mean() / result.validation_logits.std(1).mean() < 10


def test_saved_weights_and_description_load_back(run):
    description = json.dumps(run.result.settings["description"])
    loaded = replace(
        run.result,
        model=TypeAdapter(ModelDescription).validate_json(description),
        weights=load(save(run.result.weights)),
    )
    assert loaded.model == run.result.model
    assert np.array_equal(run.trainer.compute_logits(loaded, TEST, run.plan), run.compute_logits(TEST))


def test_a_validation_split_is_scored_by_the_task_and_not_trained_on(run):
    class RecordingTask(type(MULTICLASS)):
        call_count = 0

        def compute_validation_score(self, targets, logits):
            self.call_count += 1
            return super().compute_validation_score(targets, logits)

    data = replace(run.data, validation=TEST, task=RecordingTask())
    plan = replace(run.plan, recipe=replace(run.plan.recipe, epochs=1))
    result = create_trainer(plan.mode, data, run.trainer.runtime).train(plan)
    assert result.validation_source == VALIDATION_SPLIT and result.validation_examples is TEST
    assert result.class_counts.tolist() == [60, 30, 15] and data.task.call_count


def test_the_same_seed_gives_the_same_weights(run, device):
    if device != "cpu":
        pytest.skip("CUDA kernels are not deterministic")
    plan = replace(run.plan, recipe=replace(run.plan.recipe, epochs=1))
    first, second = (run.trainer.train(plan).weights for _ in range(2))
    assert all(np.array_equal(first[name], second[name]) for name in first)


def test_one_registration_adds_a_mode(monkeypatch):
    with pytest.raises(ValueError, match="Unknown mode 'custom'"):
        select_mode(TrainConfig(mode="custom"))
    monkeypatch.setitem(TRAINERS, "custom", TRAINERS["scratch"])
    assert select_mode(TrainConfig(mode="custom")) == "custom"
