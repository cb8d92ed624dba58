"""A model's outputs for labelled images, from which decision rules are fitted and metrics are computed."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from tailwise.evaluation.calibration import compute_importance_weights


@dataclass(frozen=True, kw_only=True)
class CalibratedOutputs:
    """Calibrated logits with their labels. Every array but the last two has one row for each image."""

    logits: np.ndarray
    """(images, classes): log probabilities under a uniform prior, up to a constant per row."""
    labels: np.ndarray
    """The task's targets. A class past the model's classes is one that it was not trained on."""
    groups: np.ndarray
    """Equal for images that are not independent, such as near-duplicates or those of one patient."""
    novelty: np.ndarray
    train_counts: np.ndarray
    """(classes,): the number of training images."""
    log_prior: np.ndarray
    """(classes,): the log class mix that the model will meet."""
    logit_error: float = 0.0
    """The RMS difference, in log odds, between `logits` and those that are served."""

    @cached_property
    def weights(self) -> np.ndarray:
        """Importance weights that give the images the class mix of `log_prior`, for class indices."""
        return compute_importance_weights(self.labels, np.exp(self.log_prior))

    def select_images(self, mask: np.ndarray) -> Self:
        """Return the outputs of the images where `mask` is true."""
        return replace(self, **{name: getattr(self, name)[mask] for name in ("logits", "labels", "groups", "novelty")})

    def select_label(self, index: int) -> Self:
        """Return one label of multi-label outputs as the classes absent (0) and present (1), where it is certain."""
        mask, log_frequency = self.labels[:, index] >= 0, self.log_prior[index]
        return replace(
            self,
            logits=np.column_stack([np.zeros(mask.sum()), self.logits[mask, index]]),
            labels=self.labels[mask, index].astype(np.int64),
            groups=self.groups[mask],
            novelty=self.novelty[mask],
            train_counts=self.train_counts[index] * np.array([np.expm1(-log_frequency), 1]),
            log_prior=np.array([np.log(-np.expm1(log_frequency)), log_frequency]),
        )
