"""model.json: everything about a trained classifier except its weights."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from annotated_types import Interval, Len

from tailwise.artifacts.migrations import FORMAT_VERSION, migrate_manifest
from tailwise.config.decision import DecisionConfig
from tailwise.data.decoding import Preprocessing
from tailwise.evaluation.calibration import Calibration
from tailwise.evaluation.decision_rule import DecisionRule
from tailwise.evaluation.novelty import compute_entropy_term
from tailwise.evaluation.review import ReviewRule
from tailwise.tasks.base import Task
from tailwise.tasks.registry import TASKS
from tailwise.utils.errors import InputError, check_choice
from tailwise.utils.files import check_settings_size
from tailwise.utils.limits import MAX_CLASSES, MAX_IMAGE_SIZE
from tailwise.utils.validation import STRICT_FIELDS, validate_as

type _ClassCounts = list[Annotated[int, Interval(ge=1, le=2**40)]]
type _LogOdds = Annotated[float, Interval(ge=0, le=1e6)]


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The content of model.json. `calibration` and `log_prior` give probabilities; `rule` gives labels."""

    __pydantic_config__ = STRICT_FIELDS

    format_version: int = FORMAT_VERSION
    task: str
    classes: Annotated[list[str], Len(2, MAX_CLASSES)]
    counts: _ClassCounts
    """The training split's class counts."""
    frequencies: list[Annotated[float, Interval(gt=0, lt=1)]]
    """The fraction of images that have each class, which is the prior "train"."""
    learned_counts: _ClassCounts
    """The class counts that the weights were trained on: without any holdout."""
    preprocessing: Preprocessing
    alpha: float
    alpha_chosen_by: str
    calibration: Calibration
    log_prior: list[Annotated[float, Interval(ge=-1e3, le=0)]]
    """The log frequencies that probabilities are calibrated for."""
    decision: DecisionConfig
    rule: DecisionRule
    review: ReviewRule
    validation_logit_error: _LogOdds = 0.0
    """The RMS difference in log odds between the validation outputs' numeric path and the float32 graph."""
    fast_logit_error: _LogOdds = 0.0
    """The same for int8 and for reduced-scale JPEG decoding, which `predict` tries first."""
    novelty_entropy_weight: Annotated[float, Interval(ge=0, le=1e6)] = 0.0
    """0 for a multi-label run and before format 3: novelty is then the distance alone."""
    merge: dict[str, str]
    ignore: list[str]
    label_separator: str | None = None
    label_columns: list[str] = field(default_factory=list)
    settings: dict[str, Any]
    versions: dict[str, str]
    fingerprint: str
    """A hash of the training data and options, by which --resume recognises its run."""
    files: dict[str, tuple[int, int]]
    """The size and CRC-32 of each file that does not depend on the decision options."""

    def __post_init__(self) -> None:
        check_choice("task", self.task, TASKS)
        calibration = self.calibration
        per_class = [set(self.classes), self.counts, self.frequencies, self.learned_counts, self.log_prior]
        per_class += [self.rule.offsets, *filter(None, [calibration.scales, calibration.biases])]
        (height, width), ranges = self.preprocessing.size, self.preprocessing.ranges
        normal_index, temperature = self.rule.normal_index, calibration.temperature
        terms = [calibration.residual_prior, *calibration.biases, *self.rule.offsets]
        checks = {
            "its lists do not have one entry for each class": {*map(len, per_class)} == {len(self.classes)},
            f"normal_index {normal_index} is no class": normal_index in (None, *range(len(self.classes))),
            f"temperature {temperature} is out of range": 1e-6 < temperature < 1e6,
            "a scale is out of range": all(1e-6 < scale < 1e6 for scale in calibration.scales),
            "residual_prior, a bias or an offset is out of range": np.abs(terms).max() < 1e12,
            f"the image size {width}x{height} is past the limit": height * width <= 2 * MAX_IMAGE_SIZE**2,
            f"an intensity range of {ranges} is empty": all(low < high for low, high in ranges.values()),
        }
        for problem, is_valid in checks.items():
            if not is_valid:
                raise InputError(f"{problem}.")
        self.get_task().check_decision_config(self.decision, self.classes)

    def get_task(self) -> Task:
        """Return the task that `task` names."""
        return TASKS[self.task]

    def compute_novelty(self, distances: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """Return the novelty scores, from the distances to the nearest training embedding and the graph's logits."""
        entropy_terms = compute_entropy_term(self.compute_calibrated_logits(logits), np.log(self.frequencies))
        return (distances + self.novelty_entropy_weight * entropy_terms).astype(np.float32)

    def find_unknown_images(self, novelty: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Return the mask of the images that get the label `decision.unknown`."""
        is_unknown = (novelty > self.review.max_novelty) & bool(self.decision.unknown)
        if self.get_task().has_exclusive_classes:
            is_unknown &= ~np.isin(predicted, list(map(self.classes.index, self.decision.list_protected_classes())))
        return is_unknown

    def compute_calibrated_logits(self, logits: np.ndarray) -> np.ndarray:
        """Map the graph's logits, (images, classes), to float64 logits from which the prior is removed."""
        if logits.shape[-1] != len(self.classes):
            raise InputError(f"model.json lists {len(self.classes)} classes, but the model has {logits.shape[-1]}.")
        return self.calibration.compute_calibrated_logits(logits.astype(float), np.array(self.learned_counts))


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file of a run directory."""
    try:
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it must hold a JSON object")
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from error
    return content


def read_manifest(path: Path) -> Manifest:
    """Read, migrate and validate a model.json of any released format."""
    check_settings_size(path)
    return validate_as(Manifest, migrate_manifest(read_json_object(path), path), f"{path} is damaged: ")
