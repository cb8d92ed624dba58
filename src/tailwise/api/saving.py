"""From a training result to the files of a run directory."""

from dataclasses import replace
from importlib.metadata import version
from itertools import compress
from typing import Any

import numpy as np
from onnx import ModelProto
from safetensors.numpy import save

from tailwise import __version__
from tailwise.api.cached_predictor import create_predictor
from tailwise.api.classifier import Classifier
from tailwise.api.correcting import CorrectionEffects
from tailwise.api.deciding import read_stored_outputs, render_result_files
from tailwise.api.held_out import (
    attach_report_images,
    collect_training_outputs,
    collect_validation_outputs,
    get_sample_indices,
    list_locations,
)
from tailwise.api.record import TrainingRecord
from tailwise.api.scoring import compute_outputs
from tailwise.artifacts import run_directory as names
from tailwise.artifacts.evaluator import ValidationEvaluator, apply_decision_config
from tailwise.artifacts.manifest import Manifest
from tailwise.artifacts.run_directory import RunDirectory, compute_checksum
from tailwise.config.decision import DecisionConfig
from tailwise.config.reader import ReaderOptions
from tailwise.curation.selection_bias import fit_class_mix_and_calibration
from tailwise.data import cache
from tailwise.data.audit import AuditedDataset
from tailwise.data.findings import UNKNOWN_CLASSES, UNVALIDATED_CLASSES
from tailwise.data.near_duplicates.fingerprints import compute_fingerprints
from tailwise.evaluation.decision_rule import DecisionRule
from tailwise.evaluation.novelty import compute_entropy_term, fit_entropy_weight
from tailwise.evaluation.review import ReviewRule
from tailwise.export.heatmap_extension import split_heatmap_extension
from tailwise.inference.predictor import Predictor
from tailwise.models.runtime import onnxruntime
from tailwise.tasks.registry import TASKS
from tailwise.training.dataset import select_examples
from tailwise.training.result import TrainingResult, select_error_sample


def create_manifest(
    result: TrainingResult,
    dataset: AuditedDataset,
    effects: CorrectionEffects,
    reader_options: ReaderOptions,
    fingerprint: str,
) -> Manifest:
    """Return the calibrated manifest of a result, without files and with a neutral decision rule.

    Images that corrections added are no random sample, so neither the class mix nor the calibration is fitted to them.
    """
    task, counts, is_train = TASKS[dataset.task], dataset.count_classes("train"), dataset.select_split_mask("train")
    targets = task.encode_targets(list(compress(dataset.samples, is_train)), list(counts))
    is_added, examples = effects.find_added_samples(dataset.samples), result.validation_examples
    is_sampled = ~is_added[get_sample_indices(dataset, examples)]
    logits, labels = result.validation_logits[is_sampled], examples.labels[is_sampled]
    frequencies, calibration = fit_class_mix_and_calibration(
        task, targets, is_added[is_train], logits, labels, result.class_counts, result.residual_prior
    )
    calibrated = calibration.compute_calibrated_logits(logits, result.class_counts)
    entropy_terms = compute_entropy_term(calibrated, np.log(frequencies))
    entropy_weight = fit_entropy_weight(result.validation_novelty[is_sampled], entropy_terms)
    libraries = {name: version(name) for name in ("torch", "timm", "pillow", "numpy")}
    return Manifest(
        task=task.name,
        classes=list(counts),
        counts=list(counts.values()),
        frequencies=frequencies.tolist(),
        learned_counts=result.class_counts.tolist(),
        preprocessing=dataset.preprocessing,
        alpha=result.alpha,
        alpha_chosen_by=result.alpha_chosen_by,
        calibration=calibration,
        log_prior=np.log(frequencies).tolist(),
        decision=DecisionConfig(),
        rule=DecisionRule(offsets=[0.0] * len(counts)),
        review=ReviewRule(),
        novelty_entropy_weight=entropy_weight if task.has_exclusive_classes else 0.0,
        merge=dict(reader_options.merge),
        ignore=list(reader_options.ignore),
        label_separator=reader_options.label_separator,
        label_columns=reader_options.list_label_columns(),
        settings=result.settings,
        # The module's own version, since onnxruntime-gpu installs it under another distribution name.
        versions={"tailwise": __version__, "onnxruntime": onnxruntime.__version__} | libraries,
        fingerprint=fingerprint,
        files={},
    )


def save_model(
    directory: RunDirectory,
    manifest: Manifest,
    result: TrainingResult,
    graphs: list[ModelProto],
    dataset: AuditedDataset,
    effects: CorrectionEffects,
    record: TrainingRecord,
    decision: DecisionConfig,
) -> None:
    """Commit a complete run directory, without test scores. `decision` must have no limits, which can fail."""
    files = {}
    for name, graph in zip((names.GRAPH, names.INT8_GRAPH), graphs, strict=False):
        if extension := split_heatmap_extension(graph):
            files[names.HEATMAP_EXTENSIONS[name]] = extension
        files[name] = graph.SerializeToString()
    files[names.WEIGHTS], files[names.RECORD] = save(result.weights), record.encode_json()
    files[names.REFERENCES] = save({"references": result.reference_embeddings.astype(np.float16)})
    task = manifest.get_task()
    training = select_examples(dataset, "train", manifest.classes)
    assert training is not None
    indices, strata = training.row_indices, training.strata
    key = "fingerprints", dataset.pixels_key, indices.tobytes(), strata.tobytes()
    files[names.FINGERPRINTS] = save(
        cache.load_or_compute(key, lambda: vars(compute_fingerprints(dataset.pixels, indices, strata)))
    )
    predictor = create_predictor(replace(manifest, files=dict.fromkeys(files, (0, 0))), files.__getitem__, result)
    validation, sample_indices = collect_validation_outputs(predictor, result, dataset, effects)
    manifest = replace(manifest, **_measure_logit_errors(predictor, result, dataset))
    manifest = apply_decision_config(manifest, decision, validation)
    validation = attach_report_images(predictor, ValidationEvaluator(manifest, validation), dataset, sample_indices)
    labelled = collect_training_outputs(manifest, result, dataset, training, validation, sample_indices)
    files[names.VALIDATION_OUTPUTS] = validation.encode_safetensors()
    files[names.TRAINING_OUTPUTS] = labelled.encode_safetensors()
    manifest = replace(manifest, files={name: compute_checksum(content) for name, content in files.items()})
    validated_counts = task.count_classes(validation.labels, len(manifest.classes))
    unvalidated = list(compress(manifest.classes, validated_counts < task.min_validated_count))
    validation_samples = [dataset.samples[index] for index in sample_indices]
    metrics = {
        "test": None,
        "held_out_by": result.validation_source,
        "search": result.alpha_search,
        "notes": result.notes + effects.describe_estimate(manifest, validation, validation_samples),
        "findings": _drop_empty(dataset.findings | {UNVALIDATED_CLASSES: unvalidated}),
        "images_per_process": result.images_per_process,
        "history": [{key: record[key] for key in ("loss", "score") if key in record} for record in result.history],
    }
    directory.commit_files(files | render_result_files(manifest, validation, None, labelled, metrics), {})


def save_test_outputs(directory: RunDirectory, dataset: AuditedDataset, result: TrainingResult | None) -> None:
    """Run the saved model on the test images that do not leak from training, and commit their outputs and scores.

    `result` is None if the model was trained by an earlier call.
    """
    is_test = dataset.select_split_mask("test")
    indices, leaked_count = np.flatnonzero(is_test & ~dataset.is_leaked), int(dataset.is_leaked[is_test].sum())
    with directory.acquire_lock():
        classifier = Classifier(directory.path)
        manifest, validation = classifier.manifest, read_stored_outputs(classifier, names.VALIDATION_OUTPUTS)
        assert validation is not None
        metrics: dict[str, Any] = classifier.metrics | {"test": None, "leaked_test_images": leaked_count}
        kept_checksums = {name: value for name, value in manifest.files.items() if name != names.TEST_OUTPUTS}
        files, test = {}, None
        if len(indices):
            samples = [dataset.samples[index] for index in indices]
            predictor = create_predictor(manifest, classifier.read_file, result)
            test, readable, _ = compute_outputs(predictor, samples)
            locations = list_locations([samples[index] for index in readable])
            test = replace(test, groups=dataset.groups[indices[readable]], leaked_count=leaked_count, **locations)
            files[names.TEST_OUTPUTS] = test.encode_safetensors()
            metrics["test"] = {"findings": _drop_empty({UNKNOWN_CLASSES: test.unknown_classes})}
        unvalidated = metrics["findings"].get(UNVALIDATED_CLASSES, [])
        metrics["findings"] = _drop_empty(dataset.findings | {UNVALIDATED_CLASSES: unvalidated})
        checksums = kept_checksums | {name: compute_checksum(content) for name, content in files.items()}
        training = read_stored_outputs(classifier, names.TRAINING_OUTPUTS)
        files |= render_result_files(replace(manifest, files=checksums), validation, test, training, metrics)
        directory.commit_files(files, kept_checksums)


def _measure_logit_errors(predictor: Predictor, result: TrainingResult, dataset: AuditedDataset) -> dict[str, Any]:
    """Return the manifest's two error fields, from a sample of images run through the float32 graph."""
    sample_indices = get_sample_indices(dataset, select_error_sample(result.validation_examples))
    sources = [dataset.samples[index].source for index in sample_indices]
    exact_logits = [image.logits for image in predictor.iter_results(sources, "exact")]

    def compute_rms_error(approximate_logits: Any) -> float:
        """Return the RMS error in the log odds of each image's leading class."""
        pairs = [pair for pair in zip(approximate_logits, exact_logits, strict=True) if min(map(len, pair))]
        if not pairs:
            return 0.0
        approximate, exact = map(predictor.manifest.compute_calibrated_logits, np.stack(pairs, 1))
        errors = predictor.manifest.get_task().compute_log_odds_errors(approximate, exact)
        return float(np.sqrt(np.mean(np.square(errors))))

    validation_error = fast_error = compute_rms_error(result.fitted_logits)
    if names.INT8_GRAPH in predictor.manifest.files:
        fast_error = compute_rms_error([image.logits for image in predictor.iter_results(sources, "fast")])
    return {"validation_logit_error": validation_error, "fast_logit_error": fast_error}


def _drop_empty(findings: dict[str, list[str]]) -> dict[str, list[str]]:
    return {kind: entries for kind, entries in findings.items() if entries}
