"""Downloads from the Hugging Face Hub. No other module uses the network."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tailwise.utils.errors import InputError

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
_MAX_TIMEOUT_SECONDS = 86_400


def download_repository(
    name: str, advice: str, *, filenames: Sequence[str] = (), revision: str | None = None, **options: Any
) -> Path:
    """Download the repository `name` at `revision`, and return its local directory.

    With `filenames`, only those files are fetched, and no request is made if all are cached. Otherwise `options` go
    to `snapshot_download`. `advice` ends the message of the `InputError` that a failure raises.
    """
    import huggingface_hub
    from huggingface_hub import constants

    # The caller may have imported the library, which reads the environment, before this module set the variable.
    constants.HF_HUB_DISABLE_TELEMETRY = True
    # A huge value in the environment means no timeout, but the library's HTTP client overflows above 24 days.
    for timeout in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        setattr(constants, timeout, min(getattr(constants, timeout), _MAX_TIMEOUT_SECONDS))
    try:
        if not filenames:
            return Path(huggingface_hub.snapshot_download(name, revision=revision, **options))
        paths = [huggingface_hub.try_to_load_from_cache(name, file, revision=revision) for file in filenames]
        if not all(isinstance(path, str) for path in paths):
            paths = [huggingface_hub.hf_hub_download(name, file, revision=revision) for file in filenames]
        return Path(str(paths[-1])).parent
    except Exception as error:  # The exception types of the library's HTTP client change between releases.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"Cannot download {name} from huggingface.co ({cause}) {advice}") from error


def download_dataset(address: str) -> Path:
    """Download `hf://datasets/OWNER/NAME[@REVISION][/PATH]`, and return the local path that it names."""
    from huggingface_hub import parse_hf_uri

    expected = f"{address} is not of the form hf://datasets/OWNER/NAME[@REVISION][/PATH]"
    try:
        uri = parse_hf_uri(address)
    except ValueError as error:
        raise InputError(f"{expected}: {error}") from error
    if uri.type != "dataset":
        raise InputError(f"{expected}.")
    path = uri.path_in_repo.rstrip("/")
    # The images of a table lie elsewhere in the repository, so only Parquet files and directories are fetched alone.
    patterns = [path, f"{path}/*"] if path and Path(path).suffix in ("", ".parquet") else None
    advice = "Download it on another machine, and give the directory."
    return (
        download_repository(uri.id, advice, revision=uri.revision, repo_type="dataset", allow_patterns=patterns) / path
    )
