"""Image classification for rare classes, built on output layer multiplication.

Each name loads its own module on first use: the losses need torch alone, and prediction needs no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tailwise.api.classifier import Classifier as Classifier
    from tailwise.api.classifier import load as load
    from tailwise.api.comparing import compare as compare
    from tailwise.api.deciding import decide as decide
    from tailwise.api.estimator import OLMClassifier as OLMClassifier
    from tailwise.api.evaluation import Evaluation as Evaluation
    from tailwise.api.inspection import inspect as inspect
    from tailwise.api.training import train as train
    from tailwise.config.methods import METHODS as METHODS
    from tailwise.config.methods import Method as Method
    from tailwise.losses.binary import OLMBinaryLoss as OLMBinaryLoss
    from tailwise.losses.binary import olm_binary_cross_entropy as olm_binary_cross_entropy
    from tailwise.losses.long_tail import LongTailLoss as LongTailLoss
    from tailwise.losses.olm import OLMLoss as OLMLoss
    from tailwise.losses.olm import olm_cross_entropy as olm_cross_entropy
    from tailwise.losses.output import fold as fold
    from tailwise.losses.output import multiply_output as multiply_output
    from tailwise.losses.sampling import ClassSampler as ClassSampler
    from tailwise.losses.stages import CosineHead as CosineHead
    from tailwise.losses.stages import mixup as mixup
    from tailwise.losses.stages import remove_prior as remove_prior
    from tailwise.losses.stages import tau_normalize as tau_normalize
    from tailwise.study.running import run_study as run_study
    from tailwise.utils.errors import InputError as InputError

__version__ = "0.9.0"
_NAMES_BY_MODULE = {
    "api.classifier": ("Classifier", "load"),
    "api.evaluation": ("Evaluation",),
    "api.comparing": ("compare",),
    "api.deciding": ("decide",),
    "utils.errors": ("InputError",),
    "api.estimator": ("OLMClassifier",),
    "api.inspection": ("inspect",),
    "losses.binary": ("OLMBinaryLoss", "olm_binary_cross_entropy"),
    "losses.long_tail": ("LongTailLoss",),
    "losses.olm": ("OLMLoss", "olm_cross_entropy"),
    "losses.output": ("fold", "multiply_output"),
    "losses.sampling": ("ClassSampler",),
    "losses.stages": ("CosineHead", "mixup", "remove_prior", "tau_normalize"),
    "config.methods": ("METHODS", "Method"),
    "study.running": ("run_study",),
    "api.training": ("train",),
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
__all__ = sorted(_MODULE_BY_NAME)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'tailwise' has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(f"tailwise.{_MODULE_BY_NAME[name]}"), name)
        return value


def __dir__() -> list[str]:
    return __all__
