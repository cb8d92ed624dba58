"""training.json: the data, options and corrections of a run, from which `--like` and `review` repeat it."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from pydantic_core import to_jsonable_python

from tailwise.api.classifier import Classifier
from tailwise.artifacts.outputs import StoredOutputs
from tailwise.artifacts.run_directory import RECORD
from tailwise.config.methods import METHODS
from tailwise.config.options import list_options, select_options
from tailwise.config.reader import ReaderOptions
from tailwise.config.train import TrainConfig
from tailwise.curation.corrections import Correction, ImageKey, compute_image_key, read_corrections, split_image_name
from tailwise.utils.errors import InputError
from tailwise.utils.files import encode_json
from tailwise.utils.terminal import log_message
from tailwise.utils.validation import validate_as

_HUB_PREFIX = "hf://"


@dataclass(frozen=True, kw_only=True)
class TrainingRecord:
    """How a run was trained. Its decision options are in the manifest."""

    working_directory: str = "."
    """What relative paths are relative to, here and in the run's other files."""
    data: str | None = None
    """None for an object in memory, as is `test`."""
    test: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    """The training and reader options that differ from their defaults, except the device."""
    function_options: list[str] = field(default_factory=list)
    """The options that were Python functions."""
    corrections: list[Correction] = field(default_factory=list)
    typical_size: tuple[int, int] | None = None
    """The median image size. A repeat keeps it, so that added images cannot invalidate the cached features."""
    image_size: int | None = None
    """The size that validation chose over the default. A repeat keeps it, without further trials."""
    exact_features: bool | None = None
    """Whether frozen features were computed in float32. A repeat keeps that too."""
    has_patch_head: bool | None = None
    """If false, a repeat makes no second pass of the backbone to try one."""

    def resolve_path(self, path: str) -> str:
        """Return a recorded path as this process can open it. If the file has moved, return it unchanged."""
        moved_path = Path(self.working_directory, path)
        is_elsewhere = (
            Path(self.working_directory) != Path.cwd() and Path(split_image_name(str(moved_path))[0]).exists()
        )
        return str(moved_path) if is_elsewhere else path

    def list_image_keys(self, outputs: StoredOutputs) -> list[ImageKey]:
        """Return the identity of each image of the run's stored `outputs`."""
        return [
            compute_image_key(self.resolve_path(name), outputs.get_box(row)) for row, name in enumerate(outputs.names)
        ]

    def has_data(self, data: Any) -> bool:
        """Return whether `data` is the recorded source. An object in memory never is, since it may have changed."""
        address = _get_address(data)
        if address is None or self.data is None:
            return False
        if address.startswith(_HUB_PREFIX):
            return address == self.data
        return Path(address).resolve() == Path(self.resolve_path(self.data)).resolve()

    def add_corrections(self, paths: list[str], options: ReaderOptions) -> Self:
        """Return the record with the labelled rows of the files `paths`. A later file takes precedence."""
        source = Path(self.data or ".")
        directories = [Path(options.images or "."), source if source.is_dir() else source.parent]
        rows = {row.key: row for row in self.corrections}
        for path in paths:
            for row in read_corrections(Path(path).expanduser(), directories, options.encoding):
                if row.label:
                    cells = {name: cell for name, cell in row.other_cells.items() if name == options.group}
                    rows[row.key] = replace(row, other_cells=cells)
        return replace(self, corrections=list(rows.values()))

    def encode_json(self) -> bytes:
        """Serialise the record."""
        return encode_json(asdict(self))


def read_record(classifier: Classifier) -> TrainingRecord:
    """Return a run's record. For a run of format 1 or 2, return the options that its manifest shows."""
    manifest = classifier.manifest
    if RECORD in manifest.files:
        return validate_as(TrainingRecord, json.loads(classifier.read_file(RECORD)), f"{RECORD} is damaged: ")
    options = {name: manifest.settings.get(name) for name in ("mode", "model", "effort", "seed")}
    options |= {"merge": manifest.merge, "ignore": manifest.ignore, "bands": manifest.preprocessing.bands}
    method = manifest.settings.get("method")
    options["method"] = method if isinstance(method, dict) or method in METHODS else None
    options["alpha"] = manifest.alpha if manifest.alpha_chosen_by == "as given" else None
    return TrainingRecord(options={name: value for name, value in options.items() if value})


def inherit_options(like: Classifier, data: Any, options: Mapping[str, Any]) -> tuple[dict[str, Any], TrainingRecord]:
    """Return `options` over those of the run `like`, and a record of what else carries over to the same `data`."""
    record, given = read_record(like), {name: value for name, value in options.items() if value is not None}
    if missing := [name for name in record.function_options if name not in given]:
        raise InputError(
            f"like={like.directory.path} was trained with a Python function as {missing[0]}. Pass it again."
        )
    if RECORD not in like.manifest.files:
        log_message(
            f"{like.directory.path} is from before version 0.6, so only its mode, model, method, effort, alpha, seed, "
            "label and decision options are repeated. Give any others again, such as --group or --image-size."
        )
    inherited = record.options | {"test": record.test}
    for name in ("model", "images", "test"):
        inherited[name] = (path := inherited.get(name)) and record.resolve_path(path)
    if not record.has_data(data):
        if record.corrections or record.test:
            log_message(
                f"The corrections and --test of {like.directory.path} belong to other data, and are not repeated."
            )
        return inherited | {"images": None, "test": None} | given, TrainingRecord()
    corrections = [replace(row, path=record.resolve_path(row.path)) for row in record.corrections]
    return inherited | given, replace(record, corrections=corrections)


def create_record(
    inherited: TrainingRecord, data: Any, test: Any, config: TrainConfig, options: ReaderOptions
) -> TrainingRecord:
    """Return `inherited` with this run's data and options."""
    values = select_options(TrainConfig, vars(config)) | select_options(ReaderOptions, vars(options))
    defaults = {option.name: option.default for option in list_options(TrainConfig, ReaderOptions)}
    changed = {name: value for name, value in values.items() if value != defaults[name] and name != "device"}
    plain_values = {name: value for name, value in changed.items() if not callable(value)}
    return replace(
        inherited,
        working_directory=str(Path.cwd()),
        data=_get_address(data),
        test=_get_address(test),
        options=to_jsonable_python(plain_values, fallback=lambda number: number.item()),  # Such as a NumPy integer.
        function_options=[name for name, value in changed.items() if callable(value)],
    )


def _get_address(data: Any) -> str | None:
    return os.path.expanduser(data) if isinstance(data, str | os.PathLike) else None  # noqa: PTH111
