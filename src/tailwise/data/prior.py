"""A file that gives the class prior expected in deployment."""

import json
from pathlib import Path
from typing import Any

from tailwise.utils.errors import InputError
from tailwise.utils.files import check_settings_size

_EXPECTED_FORMAT = (
    'a table with a class and its share or count in each row, or JSON such as {"ok": 0.99, "crack": 0.01}'
)


def read_prior(path: Path, classes: list[str]) -> Any:
    """Return the share or count of each class name, from a JSON object or a two-column table."""
    from tailwise.data.tables.files import read_sheets

    if not path.is_file():
        raise InputError(f"--prior takes train, uniform or a file, and there is no file {path}.")
    check_settings_size(path)
    try:
        if path.suffix.lower() == ".json":
            return json.loads(path.read_bytes())
        known = set(classes)
        sheet = next(iter(read_sheets(path, known.__contains__, None)[0].values()))
        rows = [cells for row in sheet if len(cells := [cell for cell in row if cell]) > 1]
        rows = rows[next((index for index, row in enumerate(rows) if row[0] in known), 0) :]  # Skips any header.
        if len({row[0] for row in rows}) < len(rows):
            raise ValueError("a class is listed twice")
        # Counts such as 1,000 would be misread as decimals, so a comma before three digits stays an error.
        return {
            name: float(share.rstrip("% ").replace(",", "." if _has_decimal_comma(share) else ","))
            for name, share in rows
        }
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} must be {_EXPECTED_FORMAT} ({error}).") from error


def _has_decimal_comma(number: str) -> bool:
    integer, _, fraction = number.partition(",")
    return integer == "0" or len(fraction) != 3
