"""The state behind the review page: the current run, the lists of images, the decisions and the background work."""

import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

from tailwise.api.classifier import Classifier
from tailwise.api.comparing import compare_stored_outputs, describe_comparison
from tailwise.api.curating import iter_suggestions, list_unlabelled_inputs
from tailwise.config.reader import ReaderOptions
from tailwise.curation.corrections import EXCLUDE, NO_LABEL, Correction, compute_image_key
from tailwise.data.samples import normalize_text
from tailwise.report.views.registry import VIEWS
from tailwise.server.review.decisions import DecisionStore
from tailwise.server.review.images import ReviewImage, RunImages
from tailwise.server.review.retraining import RetrainingJob, find_retraining_problem
from tailwise.utils.errors import InputError

_DEFAULT_FILE_NAME = "corrections.csv"


class _ScanCancelledError(Exception):
    pass


class ReviewSession:
    """One reviewer's work on a run. As a context manager, it ranks the unlabelled images in the background."""

    def __init__(
        self,
        classifier: Classifier,
        paths: Sequence[Path],
        options: ReaderOptions,
        corrections_path: Path | None = None,
    ) -> None:
        self.decisions = DecisionStore(corrections_path or classifier.directory.path / _DEFAULT_FILE_NAME)
        self._inputs = list_unlabelled_inputs(classifier, list(paths), options) if paths else []
        self._original, self._options = classifier, options
        self._retraining_problem = find_retraining_problem(classifier)
        self._images: dict[str, ReviewImage] = {}
        self._queues: dict[str, list[str]] = {"suggestions": []}
        self._version, self._lock, self._is_closed = 0, threading.Lock(), False
        self._threads: list[threading.Thread] = []
        self._job: RetrainingJob | None = None
        self._scan: dict[str, Any] = {"status": "done"}
        self._retraining: dict[str, Any] = {"status": "idle"}
        self._show_run(classifier)

    def __enter__(self) -> Self:
        self._start_thread(self._rank_inputs)
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        self.stop_retraining()
        for thread in self._threads:
            thread.join()

    def get_image(self, identifier: str) -> ReviewImage:
        """Return a listed image. Raise `KeyError` for any other identifier."""
        return self._images[identifier]

    def get_status(self) -> dict[str, Any]:
        """Return the progress of the background work. `version` changes whenever `list_images` does."""
        return {"version": self._version, "scan": self._scan, "retraining": self._retraining}

    def list_images(self) -> dict[str, Any]:
        """Return the run, each image with its decision, and the queues as lists of identifiers."""
        with self._lock:
            version, queues, images, run = self._version, dict(self._queues), dict(self._images), self.run
        labels, classifier = self.decisions.get_labels(), run.classifier
        return {
            "version": version,
            "run": str(classifier.directory.path),
            "classes": list(zip(classifier.classes, classifier.manifest.counts, strict=True)),
            "is_multilabel": not classifier.manifest.get_task().has_exclusive_classes,
            "corrections": str(self.decisions.path),
            "has_inputs": bool(self._inputs),
            "has_training_outputs": run.has_training_outputs,
            "retraining_problem": self._retraining_problem,
            "columns": ["id", "path", "box", "label", "suggested", "reason", "decision"],
            "images": [
                [
                    name,
                    image.path,
                    image.key[1],
                    image.label,
                    image.suggested_label,
                    image.reason,
                    labels.get(image.key),
                ]
                for name, image in images.items()
            ],
            "queues": queues,
        }

    def save_decisions(self, labels: dict[str, str | None]) -> None:
        """Record a label for each identifier. An empty one skips the image, and None withdraws its decision."""
        corrections, withdrawn_keys = [], []
        for identifier, text in labels.items():
            image = self.get_image(identifier)
            if text is None:
                withdrawn_keys.append(image.key)
                continue
            label, is_exclusive = normalize_text(text), self._original.manifest.get_task().has_exclusive_classes
            if (label == NO_LABEL and is_exclusive) or (EXCLUDE in label and label != EXCLUDE):
                raise InputError(f"The label {label!r} is not valid for this run.")
            corrections.append(Correction(image.path, label, image.box))
        self.decisions.save_decisions(corrections, withdrawn_keys)

    def start_retraining(self) -> None:
        """Train a new run with the decisions so far, in the background, and then show that run."""
        with self._lock:
            if self._retraining_problem or self._retraining["status"] == "running":
                raise InputError(self._retraining_problem or "Retraining is already in progress.")
            if not any(self.decisions.get_labels().values()):
                raise InputError("There is no decision to train with yet.")
            # The file holds every decision, so each round starts from the original run, and undo works across rounds.
            self._job = job = RetrainingJob(self._original, self.decisions.path)
            self._retraining = {"status": "running", "stage": "Starting", "fraction": None}
        self._start_thread(lambda: self._finish_retraining(job))

    def stop_retraining(self) -> None:
        """End the training process, if there is one."""
        if self._job:
            self._job.stop_process()

    def _finish_retraining(self, job: RetrainingJob) -> None:
        def report_progress(stage: str, fraction: float) -> None:
            is_finished = fraction >= 1
            progress = {"stage": "Training" if is_finished else stage, "fraction": None if is_finished else fraction}
            self._retraining = {"status": "running", **progress}

        try:
            before, after = self.run.classifier, job.wait_for_run(report_progress)
            summary = _summarize_retraining(before, after)
            self._show_run(after)
        except Exception as error:  # The page is the only place where a background failure can be seen.
            self._retraining = {"status": "failed", "error": str(error)}
        else:
            self._retraining = {"status": "done", **summary}
            self._rank_inputs()

    def _show_run(self, classifier: Classifier) -> None:
        run = RunImages(classifier, self._options)
        with self._lock:
            self.run = run
            self._set_queue("labelled", run.labelled)
            self._set_queue("errors", run.label_errors)

    def _rank_inputs(self) -> None:
        """Fill the queue of suggestions. A newer run or the end of the session cancels the work."""
        run, inputs, done_count = self.run, self._inputs, 0

        def advance_progress(count: float) -> None:
            nonlocal done_count
            if self._is_closed or self.run is not run:
                raise _ScanCancelledError
            done_count += int(count)
            self._scan = {"status": "running", "done": done_count, "total": len(inputs)}

        if not inputs:
            return
        try:
            advance_progress(0)
            images = []
            for row in iter_suggestions(run.classifier, inputs, (), self._options, advance_progress):
                path, source = str(Path(str(row.path)).absolute()), inputs[row.input_index].source
                key = compute_image_key(path, row.box)
                images.append(ReviewImage(key, path, row.box, source, row.suggested_label, row.reason))
            with self._lock:
                advance_progress(0)
                self._set_queue("suggestions", images)
                self._scan = {"status": "done"}
        except _ScanCancelledError:
            pass
        except Exception as error:
            self._scan = {"status": "failed", "error": str(error)}

    def _set_queue(self, name: str, images: Iterable[ReviewImage]) -> None:
        by_identifier = {image.identifier: image for image in images}
        self._images |= by_identifier
        self._queues[name], self._version = list(by_identifier), self._version + 1

    def _start_thread(self, function: Callable[[], None]) -> None:
        self._threads.append(thread := threading.Thread(target=function))
        thread.start()


def _summarize_retraining(before: Classifier, after: Classifier) -> dict[str, Any]:
    """Return the new run's directory, notes, and scores beside those of the run before it."""
    view, comparison = VIEWS[after.task], compare_stored_outputs(before, after)
    summary = {"run": str(after.directory.path), "notes": after.metrics["notes"], "scores": [], "classes": []}
    if comparison is None:
        return summary | {"verdict": "The two runs have no held-out image in common. Use `tailwise compare`."}
    metric, metric_title = next(iter(view.class_score_titles.items()))
    scores = comparison["scores"]
    return summary | {
        "verdict": describe_comparison(comparison, "The new run"),
        "basis": f"On the same {comparison['images']:,} {comparison['split']} images, with the corrected labels.",
        "scores": [{"name": title, **scores[name]} for name, title in view.score_titles.items() if name in scores],
        "class_metric": metric_title,
        "classes": [{"name": name, **entry[metric]} for name, entry in comparison["classes"].items()],
    }
