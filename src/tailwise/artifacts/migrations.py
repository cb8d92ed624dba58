"""Migrations of model.json from earlier formats. They run in memory; `decide` then saves the current format."""

from pathlib import Path
from typing import Any

from tailwise.utils.errors import InputError

FORMAT_VERSION = 3


def migrate_manifest(content: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return the `content` of the model.json at `path` in the current format."""
    version = content.get("format_version")
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{path} is damaged or not Tailwise's: its format_version is {version!r}.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format_version {version}, from a newer Tailwise. This one reads up to {FORMAT_VERSION}: "
            "upgrade it."
        )
    try:
        for migrate in _MIGRATIONS[version - 1 :]:
            content = migrate(content)
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise InputError(f"{path} is damaged: it is not valid format {version} ({error!r}).") from error
    return content


def _migrate_format_1(content: dict[str, Any]) -> dict[str, Any]:
    """Separate the class prior and the review thresholds from the decision rule."""
    calibration, rule = content["calibration"], content["rule"]
    return content | {
        "format_version": 2,
        "task": "multiclass",
        "calibration": {"temperature": calibration["temperature"], "residual_prior": calibration["prior_left"]},
        "log_prior": rule["log_prior"],
        "rule": {"offsets": rule["offsets"], "normal_index": rule["normal"], "fault_threshold": rule["fault_above"]},
        "review": {"max_novelty": rule["novel_above"], "min_margin": rule["unsure_below"]},
    }


def _migrate_format_2(content: dict[str, Any]) -> dict[str, Any]:
    """Add the class frequencies, which a multi-label run cannot derive from its counts."""
    total = sum(content["counts"])
    return content | {"format_version": 3, "frequencies": [count / total for count in content["counts"]]}


_MIGRATIONS = (_migrate_format_1, _migrate_format_2)
