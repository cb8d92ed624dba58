"""`train`: from labelled data to a run directory."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tailwise.api.classifier import Classifier
from tailwise.api.correcting import CorrectionEffects, apply_corrections
from tailwise.api.deciding import decide, update_decision_config
from tailwise.api.record import TrainingRecord, create_record, inherit_options
from tailwise.api.resizing import decode_image_set, train_at_best_size
from tailwise.api.resuming import check_can_start, compute_run_fingerprint, is_finished_run, open_checkpoint_directory
from tailwise.api.saving import create_manifest, save_model, save_test_outputs
from tailwise.api.scoring import check_classes_overlap
from tailwise.api.signatures import expose_train_options
from tailwise.artifacts.run_directory import RunDirectory
from tailwise.config.decision import DecisionConfig
from tailwise.config.options import build_config, select_options
from tailwise.config.reader import ReaderOptions
from tailwise.config.run import RunOptions, TrainOptions
from tailwise.config.train import TrainConfig
from tailwise.data.audit import AuditedDataset
from tailwise.data.findings import format_findings
from tailwise.data.readers.registry import read_with_test
from tailwise.data.samples import ImageSet
from tailwise.export.graphs import build_graphs, check_exportable
from tailwise.models.devices import DistributedContext
from tailwise.tasks.registry import TASKS
from tailwise.training.dataset import list_training_classes, select_training_data
from tailwise.training.inputs import RuntimeOptions
from tailwise.training.resolution import can_select_image_size
from tailwise.training.result import TrainingResult
from tailwise.utils.errors import InputError
from tailwise.utils.terminal import log_message


@expose_train_options(TrainOptions)
def train(data: Any, out: str | Path, **options: Any) -> Classifier:
    """Train a classifier on `data`, save it in the run directory `out`, and return it.

    `data` is a directory of class directories, a label table, an annotation file, Parquet, an `hf://datasets/…`
    address, a data frame, a PyTorch or Hugging Face data set, or `(images, labels)`.

    `corrections` are files that relabel, add or exclude images. `like` is a run whose options are repeated, and on
    the same data also its corrections.

    Example: `train("photos", "runs/photos", mode="scratch", alpha=4, min_recall={"crack": 0.95})`
    """
    like, record = None, TrainingRecord()
    if like_path := build_config(RunOptions, options).like:
        options, record = inherit_options(like := Classifier(like_path), data, options)
    run_options = build_config(RunOptions, options)
    config, reader_options = build_config(TrainConfig, options), build_config(ReaderOptions, options)
    directory, context = RunDirectory(out), DistributedContext(config.device)
    check_can_start(directory, run_options)

    if options.get("min_recall") or options.get("normal"):  # New limits are fitted on the features that are served.
        record = replace(record, exact_features=True)
    record = create_record(record, data, run_options.test, config, reader_options)
    record = record.add_corrections(run_options.list_correction_paths(), reader_options)
    image_set, effects = _read_images(data, run_options, record, reader_options)
    if record.image_size and can_select_image_size(config):
        config = replace(config, mode="frozen", image_size=record.image_size)
    images = decode_image_set(image_set, record, config)
    dataset = images.dataset
    for line in format_findings(dataset.findings):
        log_message(line)
    classes, task = list_training_classes(dataset), TASKS[dataset.task]
    decision = like.manifest.decision if like and like.task == task.name else DecisionConfig(goal=task.default_goal)
    decision = update_decision_config(decision, options, classes, task)
    check_classes_overlap(list(dataset.count_classes("test")), classes)
    fingerprint = compute_run_fingerprint(dataset, config, effects.added_names)

    result = None
    if is_finished := is_finished_run(directory, fingerprint, run_options):
        log_message("This run is already trained.")
    else:
        training_data = select_training_data(dataset, classes, config.seed)
        check_exportable(training_data, config)
        with open_checkpoint_directory(directory, fingerprint, run_options, context) as checkpoint_directory:
            runtime = RuntimeOptions(
                context=context,
                exact_features=decision.has_limits if record.exact_features is None else record.exact_features,
                allows_second_pass=record.has_patch_head is not False,
                checkpoint_directory=checkpoint_directory,
            )
            result, (_, dataset, record) = train_at_best_size(images, training_data, config, runtime)
            if context.rank == 0:
                with context.use_all_cores():
                    manifest = create_manifest(result, dataset, effects, reader_options, fingerprint)
                    graphs, record = build_graphs(result, config), _complete_record(record, dataset, runtime, result)
                    unlimited = replace(decision, min_recall={}, normal=None, max_missed=None, max_false_alarms=None)
                    save_model(directory, manifest, result, graphs, dataset, effects, record, unlimited)
    context.barrier()
    # The model is saved by now, so a failure below loses no training.
    if context.rank == 0:
        with context.use_all_cores():
            if dataset.select_split_mask("test").any():
                save_test_outputs(directory, dataset, result)
            if decision.has_limits or is_finished:
                _apply_decision_options(
                    directory, select_options(DecisionConfig, asdict(decision) if like else options)
                )
    context.barrier()
    return Classifier(directory.path)


def _read_images(
    data: Any, run_options: RunOptions, record: TrainingRecord, reader_options: ReaderOptions
) -> tuple[ImageSet, CorrectionEffects]:
    """Read the data, and apply the corrections."""
    image_set, effects = read_with_test(data, run_options.test, reader_options), CorrectionEffects()
    if record.corrections or run_options.corrections:
        image_set, effects = apply_corrections(image_set, record.corrections, reader_options)
        log_message(effects.format_summary())
    return image_set, effects


def _complete_record(
    record: TrainingRecord, dataset: AuditedDataset, runtime: RuntimeOptions, result: TrainingResult
) -> TrainingRecord:
    """Add what a repeat must keep in order to reuse the cached features."""
    record = replace(record, typical_size=dataset.typical_size, exact_features=None, has_patch_head=None)
    if result.settings["mode"] != "frozen":
        return record
    return replace(record, exact_features=runtime.exact_features, has_patch_head=result.has_patch_head)


def _apply_decision_options(directory: RunDirectory, options: dict[str, Any]) -> None:
    try:
        if options:
            decide(directory.path, **options)
    except InputError as error:
        raise InputError(
            f"{error} The model is saved in {directory.path} without this change: set it with `tailwise decide`."
        ) from error
