"""`export`: a run as one ONNX file."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from safetensors.numpy import load

from tailwise.artifacts.run_directory import GRAPH, REFERENCES, check_not_run_file
from tailwise.evaluation.novelty import l2_normalize
from tailwise.export.standalone import Postprocessing, build_standalone_model, is_standalone_model
from tailwise.utils.errors import InputError
from tailwise.utils.outputs import write_protected

if TYPE_CHECKING:
    from tailwise.api.classifier import Classifier


def export_classifier(classifier: "Classifier", out: str | Path, review: bool = False) -> None:
    """Write the file that `Classifier.export` describes."""
    path, manifest = Path(out).expanduser(), classifier.manifest
    check_not_run_file(path)
    if path.suffix.lower() != ".onnx":
        raise InputError(f"--out must end in .onnx, got {path}.")
    if path.exists() and not (path.is_file() and is_standalone_model(path)):
        raise InputError(f"--out {path} exists and is not an earlier export. Choose another name.")
    classes, unknown = manifest.classes, manifest.decision.unknown
    biases, shifted = manifest.compute_calibrated_logits(np.repeat([[0], [1]], len(classes), 1))
    parameters = Postprocessing(
        task=manifest.get_task(),
        scales=shifted - biases,
        biases=biases,
        log_prior=np.array(manifest.log_prior, float),
        rule=manifest.rule,
        review=manifest.review,
        references=l2_normalize(load(classifier.read_file(REFERENCES))["references"]),
        entropy_weight=manifest.novelty_entropy_weight,
        log_frequencies=np.log(manifest.frequencies),
        has_review_output=review,
        has_unknown_label=bool(unknown),
        protected_indices=list(map(classes.index, manifest.decision.list_protected_classes())),
    )
    metadata = {
        "task": manifest.task,
        "classes": [*classes, unknown] if unknown else classes,
        "alpha": manifest.alpha,
        "preprocessing": asdict(manifest.preprocessing),
    }
    network = classifier.read_file(GRAPH)
    write_protected(path, build_standalone_model(network, manifest.preprocessing.size, parameters, metadata))
