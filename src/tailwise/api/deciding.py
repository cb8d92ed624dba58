"""`decide`: new decision options for a trained model."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tailwise.api.classifier import Classifier
from tailwise.api.signatures import expose_options
from tailwise.artifacts.evaluator import Evaluator, ValidationEvaluator, apply_decision_config
from tailwise.artifacts.manifest import Manifest
from tailwise.artifacts.outputs import StoredOutputs
from tailwise.artifacts.run_directory import (
    MANIFEST,
    METRICS,
    MISTAKES,
    REPORT,
    TEST_OUTPUTS,
    TRAINING_OUTPUTS,
    VALIDATION_OUTPUTS,
)
from tailwise.config.decision import NAMED_PRIORS, DecisionConfig
from tailwise.config.options import select_options
from tailwise.data.prior import read_prior
from tailwise.evaluation.limits import list_error_limits
from tailwise.report.mistakes import list_mistake_rows
from tailwise.report.page import render_report
from tailwise.tasks.base import Task
from tailwise.utils.files import encode_csv, encode_json, encode_text
from tailwise.utils.terminal import log_warning
from tailwise.utils.validation import validate_as

_KEYS_THAT_KEEP_LIMITS = {"prior", "review_share", "confidence", "unknown"}


@expose_options(DecisionConfig, has_defaults=False)
def decide(run: str | Path | Classifier, **options: Any) -> Classifier:
    """Change how the run's labels are decided, rescore its stored outputs, and return the updated classifier.

    Nothing is trained. An option that is not given keeps its value, except that a new goal or limit replaces all
    earlier limits. Those that are dropped are named on standard error.
    """
    directory = (run if isinstance(run, Classifier) else Classifier(run)).directory
    with directory.acquire_lock():
        classifier = Classifier(directory.path)
        manifest, metrics = classifier.manifest, classifier.metrics
        if not {"search", "held_out_by", "notes", "findings"} <= metrics.keys():
            raise directory.create_damage_error(METRICS)
        metrics.pop("caveats", None)  # Format 1's sentences about the previous limits.
        file_names = (VALIDATION_OUTPUTS, TEST_OUTPUTS, TRAINING_OUTPUTS)
        validation, test, training = (read_stored_outputs(classifier, name) for name in file_names)
        assert validation is not None
        if select_options(DecisionConfig, options):
            config = update_decision_config(manifest.decision, options, manifest.classes, manifest.get_task())
            manifest = apply_decision_config(manifest, config, validation)
        previous = classifier.manifest
        if (
            test is None
            and metrics.get("test")
            and (manifest.rule, manifest.log_prior) != (previous.rule, previous.log_prior)
        ):
            log_warning(
                "This run has no stored test outputs, so its test scores move to `earlier_test` in metrics.json."
            )
            metrics |= {"test": None, "earlier_test": metrics["test"]}
        directory.commit_files(render_result_files(manifest, validation, test, training, metrics), manifest.files)
    _log_dropped_limits(previous, manifest)
    return Classifier(directory.path)


def update_decision_config(
    config: DecisionConfig, options: Mapping[str, Any], classes: list[str], task: Task
) -> DecisionConfig:
    """Return `config` with the decision options among `options` applied, checked against `classes`."""
    changes, values = select_options(DecisionConfig, options), asdict(config)
    if changes.keys() - _KEYS_THAT_KEEP_LIMITS:
        normal = config.normal if changes.keys() & {"max_missed", "max_false_alarms"} else None
        values |= {"min_recall": {}, "normal": normal, "max_missed": None, "max_false_alarms": None}
    if isinstance(prior := changes.get("prior"), str) and prior not in NAMED_PRIORS:
        changes["prior"] = read_prior(Path(prior), classes)
    if changes.get("unknown") == "none":
        changes["unknown"] = None
    updated = validate_as(DecisionConfig, values | changes)
    task.check_decision_config(updated, classes)
    return updated


def read_stored_outputs(classifier: Classifier, name: str) -> StoredOutputs | None:
    """Return the outputs in the run's file `name`, or None if it has no such file."""
    return StoredOutputs.decode_safetensors(classifier.read_file(name)) if name in classifier.manifest.files else None


def render_result_files(
    manifest: Manifest,
    validation: StoredOutputs,
    test: StoredOutputs | None,
    training: StoredOutputs | None,
    metrics: dict[str, Any],
) -> dict[str, bytes]:
    """Return the files that depend on the decision options, with the scores in `metrics` recomputed."""
    evaluator = ValidationEvaluator(manifest, validation)
    scores = {"validation": evaluator.compute_scores(), "limits": evaluator.summarize_limits()}
    if test is not None:
        test_scores = Evaluator(manifest, test).compute_scores()
        scores["test"] = test_scores and (metrics.get("test") or {}) | test_scores
    metrics = scores | metrics | scores
    labelled = Evaluator(manifest, training) if training else evaluator
    return {
        MANIFEST: encode_json(asdict(manifest)),
        METRICS: encode_json(metrics),
        REPORT: encode_text(render_report(evaluator, metrics, labelled)),
        MISTAKES: encode_csv(list_mistake_rows(labelled)),
    }


def _log_dropped_limits(previous: Manifest, current: Manifest) -> None:
    kept = {(limit.option, limit.class_name) for limit in list_error_limits(current.decision, current.classes)}
    for limit in list_error_limits(previous.decision, previous.classes):
        if (limit.option, limit.class_name) not in kept:
            log_warning(f"Dropped the earlier limit {limit.format_option()}. Name it again to keep it.")
