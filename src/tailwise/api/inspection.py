"""`inspect`: the audit that `train` starts with, on its own."""

from typing import Any

from tailwise.api.signatures import expose_options
from tailwise.config.options import build_config
from tailwise.config.reader import ReaderOptions
from tailwise.data.audit import audit_dataset
from tailwise.data.decoding import Size
from tailwise.data.readers.registry import read_source

_MAX_SIDE = 64


@expose_options(ReaderOptions)
def inspect(data: Any, **options: Any) -> dict[str, Any]:
    """Return the class sizes and problems of labelled `data`, as `tailwise inspect --json` prints them."""
    return audit_dataset(read_source(data, build_config(ReaderOptions, options)), _limit_size).summarize_content()


def _limit_size(typical_size: Size) -> Size:
    """Return a size that suffices for finding near-duplicates."""
    return min(typical_size[0], _MAX_SIDE), min(typical_size[1], _MAX_SIDE)
