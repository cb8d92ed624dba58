"""The options of `train` that concern the run directory, and the union of all its options."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from tailwise.config.decision import DecisionConfig
from tailwise.config.options import Help
from tailwise.config.reader import ReaderOptions
from tailwise.config.train import TrainConfig


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """What `train` reads besides its data, and how it treats an existing run directory."""

    test: Annotated[
        Any, Help("Labelled images on which to score the finished model. They steer no choice.", "DATA")
    ] = None
    corrections: Annotated[
        Sequence[str] | str, Help("A table of `path` and `label` that relabels, adds or excludes images.", "FILE.csv")
    ] = ()
    like: Annotated[str | None, Help("Repeat the options of this run. Options given here take precedence.", "RUN")] = (
        None
    )
    resume: Annotated[
        bool, Help("Continue an interrupted run. On a finished one, apply new test data and decision options.")
    ] = False
    overwrite: Annotated[bool, Help("Replace the run directory's model, once the new one is complete.")] = False

    def list_correction_paths(self) -> list[str]:
        """Return `corrections` as a list."""
        return [self.corrections] if isinstance(self.corrections, str) else list(self.corrections)


@dataclass(frozen=True, kw_only=True)
class TrainOptions(DecisionConfig, ReaderOptions, TrainConfig, RunOptions):
    """Every option of `train`. Only its fields are used, as the keywords of the function and the command's flags."""
