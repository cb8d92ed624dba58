"""The options that turn probabilities into labels."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated

from tailwise.config.options import Help
from tailwise.utils.errors import InputError, check_choice, format_truncated_list
from tailwise.utils.validation import STRICT_FIELDS

GOALS = ("balanced", "f1", "accuracy")
NAMED_PRIORS = ("train", "uniform")


@dataclass(frozen=True, kw_only=True)
class DecisionConfig:
    """The user's goal, class prior and error limits. Changing them needs no training."""

    __pydantic_config__ = STRICT_FIELDS

    goal: Annotated[
        str, Help("The metric that labels maximise. Initially balanced, or f1 for a multi-label run.", "|".join(GOALS))
    ] = "balanced"
    prior: Annotated[
        str | Mapping[str, float],
        Help(
            "The class mix that the model will meet. FILE is a table or JSON of shares or counts; Python also takes "
            "a dict. Initially train.",
            "train|uniform|FILE",
        ),
    ] = "train"
    min_recall: Annotated[Mapping[str, float], Help("The minimum recall of a class.", "CLASS=0.95")] = field(
        default_factory=dict
    )
    normal: Annotated[
        str | None, Help("The class that passes. All others are faults. Needs one of the next two options.", "CLASS")
    ] = None
    max_missed: Annotated[float | None, Help("The largest fraction of faults that may pass.", "FRACTION")] = None
    max_false_alarms: Annotated[
        float | None, Help("The largest fraction of normal images that may be labelled as faults.", "FRACTION")
    ] = None
    confidence: Annotated[
        float, Help("The confidence level at which all limits hold together. Initially 0.95.", "LEVEL")
    ] = 0.95
    review_share: Annotated[
        float, Help("The fraction of ordinary images to mark for review. Initially 0.05.", "FRACTION")
    ] = 0.05
    unknown: Annotated[
        str | None, Help("The label for images that are unlike every class. `none` turns it off again.", "NAME")
    ] = None

    @property
    def has_limits(self) -> bool:
        """Whether a minimum recall or a maximum error rate is set."""
        return bool(self.min_recall or self.normal)

    def list_protected_classes(self) -> list[str]:
        """Return the classes whose label `unknown` never replaces, since that would break a limit."""
        return [self.normal] if self.normal and self.max_false_alarms is not None else list(self.min_recall)

    def check_values(self, classes: Sequence[str]) -> None:
        """Raise `InputError` unless the options are in range, consistent, and name only these classes."""
        check_choice("goal", self.goal, GOALS)
        self._check_prior(classes)
        for name in (*self.min_recall, *filter(None, [self.normal])):
            check_choice("class", name, classes)
        rates = {"max_missed": self.max_missed, "max_false_alarms": self.max_false_alarms}
        limits = {name: rate for name, rate in rates.items() if rate is not None}
        if len(limits) != bool(self.normal):
            raise InputError(
                "--normal CLASS needs exactly one of --max-missed and --max-false-alarms, got "
                f"normal={self.normal!r}, max_missed={self.max_missed}, max_false_alarms={self.max_false_alarms}."
            )
        if self.normal and self.min_recall:
            raise InputError(f"--normal {self.normal} cannot be combined with --min-recall. Use one of them.")
        limits |= {f"min_recall of {name}": recall for name, recall in self.min_recall.items()}
        for name, value in (limits | {"confidence": self.confidence}).items():
            if not 0 < value < 1:
                hint = f" For {value:g}%, pass {value / 100:g}." if 1 <= value < 100 else ""
                raise InputError(f"{name} must be in (0, 1), got {value:g}.{hint}")
        if not 0 <= self.review_share < 1:
            raise InputError(f"review_share must be in [0, 1), got {self.review_share:g}.")
        if self.unknown is not None and (self.unknown in classes or not self.unknown.strip() or ";" in self.unknown):
            raise InputError(
                f"unknown must be a name without `;` that is not one of the classes, got {self.unknown!r}."
            )
        if self.unknown and not self.review_share:
            raise InputError("unknown needs a review_share above 0: half of that share sets its novelty threshold.")

    def _check_prior(self, classes: Sequence[str]) -> None:
        if isinstance(self.prior, str):
            check_choice("prior", self.prior, NAMED_PRIORS)
        elif mismatches := set(classes) ^ set(self.prior):
            names = format_truncated_list(sorted(mismatches))
            raise InputError(f"prior must list each class once. Missing or unknown: {names}.")
        elif not (0 < sum(shares := self.prior.values()) < math.inf and min(shares) >= 0):
            raise InputError(f"prior must be finite, non-negative and not all 0, got {format_truncated_list(shares)}.")
