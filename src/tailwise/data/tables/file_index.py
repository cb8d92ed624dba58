"""Lookup of the image files that a table's cells name."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from enum import IntEnum
from functools import cached_property, lru_cache
from itertools import product
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from tailwise.data.file_system import has_image_suffix, is_image_file, iter_image_files
from tailwise.data.samples import normalize_text

_MIN_STRICT_SHARE = 0.1
"""A looser match mode is used only if each stricter one finds under this share of the cells that it finds."""
_ABSOLUTE_PATH = re.compile(r"[/\\]|[A-Za-z][\w+]*:[/\\]")
_LABEL_STUDIO_UPLOAD = re.compile(r"(?:^|/)upload/\d+/[0-9a-f]{8}-([^/]+)$")


class DirectoryMatch(IntEnum):
    """How the directories in a cell must agree with those of a file."""

    FULL = 0
    """The file's path ends with the cell's path."""
    REROOTED = 1
    """The cell's path ends with the file's path below the root."""
    IGNORED = 2


class NameMatch(IntEnum):
    """How the last component of a cell must agree with a file name. Letter case never matters."""

    EXACT = 0
    """The whole name, or the stem if the cell has no image suffix."""
    STEM = 1
    NUMBER = 2
    """The stem without leading zeros, which spreadsheets remove."""
    UPLOAD = 3
    """The name as Label Studio stores it: with underscores for spaces, and without punctuation."""


class MatchMode(NamedTuple):
    """The rule by which all cells of a column are matched to files."""

    name: NameMatch = NameMatch.EXACT
    directory: DirectoryMatch = DirectoryMatch.FULL


_MODES = [MatchMode(*pair) for pair in product(list(NameMatch)[:3], DirectoryMatch)]
_Key = tuple[str, ...]


class FileIndex:
    """The image files below `root`. Without `scan`, only paths relative to `root` and absolute paths are found."""

    def __init__(self, root: Path, *, scan: bool = True) -> None:
        self.root = root
        self.paths = list(iter_image_files(root)) if scan else []
        self._root_depth = len(split_path(str(root)))
        self._tables: dict[NameMatch, tuple[dict[_Key, list[str]], dict[_Key, list[str]]]] = {}
        self._directory_indices: dict[int, tuple[list[str], dict[str, set[str]]]] = {}

    def find_files(self, cell: str, mode: MatchMode) -> list[str]:
        """Return the files that match `cell` equally well. The list is shared, and must not be modified."""
        path = _strip_url(cell)
        if not (components := split_path(path)):
            return []
        if (len(components) > 1 or not self.paths) and (exact := self._find_exact_file(path)):
            return [exact]
        *directories, name = components
        directory_match = max(mode.directory, DirectoryMatch(bool(_ABSOLUTE_PATH.match(cell))))
        upload = _LABEL_STUDIO_UPLOAD.search(path)
        if upload:
            directory_match = DirectoryMatch.IGNORED
        name_matches = [mode.name] if mode.name or has_image_suffix(name) else [NameMatch.EXACT, NameMatch.STEM]
        queries = [(name, match) for match in name_matches] + ([(upload[1], NameMatch.UPLOAD)] if upload else [])
        for query, match in queries:
            key = (_get_name_key(query, match), *(directory.casefold() for directory in reversed(directories)))
            if matches := self._look_up_key(key, match, directory_match):
                return matches
        return []

    def is_file_reference(self, cell: str) -> bool:
        """Return whether `cell` matches a file under the loosest mode."""
        return bool(self.find_files(cell, _MODES[-1]))

    def choose_mode(self, cells: Sequence[str]) -> MatchMode:
        """Return the strictest mode that fits the column as a whole."""
        counts = []
        for mode in _MODES:
            counts.append(sum(bool(self.find_files(cell, mode)) for cell in cells))
            if counts[-1] == len(cells):
                break
        mode = next(
            mode for mode, count in zip(_MODES, counts, strict=False) if count >= _MIN_STRICT_SHARE * max(counts)
        )
        if counts[0] < len(cells) and self._has_lost_leading_zeros(cells, mode._replace(name=NameMatch.NUMBER)):
            return mode._replace(name=NameMatch.NUMBER)
        return mode

    def filter_by_directories(self, paths: list[str], names: Collection[str]) -> list[str]:
        """Return those of `paths` whose directories include the most of the case-folded `names`."""
        if id(paths) not in self._directory_indices:
            by_directory = defaultdict(set)
            for path in paths:
                for directory in self.get_directories(path):
                    by_directory[directory].add(path)
            # The reference to `paths` keeps its id from being reused.
            self._directory_indices[id(paths)] = (paths, by_directory)
        index = self._directory_indices[id(paths)][1]
        subsets = sorted((index[name] for name in names if name in index), key=len)
        if not subsets:
            return paths
        if common := subsets[0].intersection(*subsets[1:]):
            return sorted(common)
        counts = Counter(path for subset in subsets for path in subset)
        best_count = max(counts.values())
        return sorted(path for path, count in counts.items() if count == best_count)

    def get_directories(self, path: str) -> list[str]:
        """Return the case-folded directory names between the root and the file `path`."""
        return [directory.casefold() for directory in split_path(path)[self._root_depth : -1]]

    def _look_up_key(self, key: _Key, name_match: NameMatch, directory_match: DirectoryMatch) -> list[str]:
        if name_match not in self._tables:
            by_suffix, by_path = defaultdict(list), defaultdict(list)
            for path in self.paths:
                path_key = (_get_name_key(split_path(path)[-1], name_match), *reversed(self.get_directories(path)))
                by_path[path_key].append(path)
                for length in range(1, len(path_key) + 1):
                    by_suffix[path_key[:length]].append(path)
            self._tables[name_match] = (by_suffix, by_path)
        suffix_table, path_table = self._tables[name_match]
        if key[:1] not in suffix_table:
            return []
        if key in suffix_table or directory_match == DirectoryMatch.FULL:
            return suffix_table.get(key, [])
        table = path_table if directory_match == DirectoryMatch.REROOTED else suffix_table
        return next((table[key[:length]] for length in range(min(len(key), 99), 0, -1) if key[:length] in table), [])

    def _has_lost_leading_zeros(self, cells: Sequence[str], mode: MatchMode) -> bool:
        """Return whether all cells are unpadded numbers, and the files that they match are padded to one width."""
        if not all(re.fullmatch(r"0|[1-9][0-9]*", cell.removesuffix(".0")) for cell in cells if cell):
            return False
        stems = [_get_stem(split_path(paths[0])[-1]) for cell in cells if (paths := self.find_files(cell, mode))]
        padded_widths = {len(stem) for stem in stems if len(stem) > 1 and stem[0] == "0"}
        return padded_widths == {min(map(len, stems), default=0)}

    def _find_exact_file(self, cell: str) -> str | None:
        # On Windows, a path that starts with two slashes would contact another machine.
        if cell.replace("\\", "/").startswith("//"):
            return None
        path = os.path.join(self.root, cell.replace("\\", "/"))  # noqa: PTH118
        if path in self._path_set:
            return path
        return str(Path(path)) if os.path.isfile(path) and is_image_file(path) else None  # noqa: PTH113

    @cached_property
    def _path_set(self) -> set[str]:
        return set(self.paths)


@lru_cache(maxsize=4096)
def split_path(path: str) -> tuple[str, ...]:
    """Split a POSIX or Windows path into its components."""
    return tuple(name for name in normalize_text(path).replace("\\", "/").split("/") if name not in ("", "."))


def _strip_url(cell: str) -> str:
    """Return the path within a URL, including Label Studio's `/data/local-files/?d=PATH`."""
    if "/local-files/?d=" in cell:
        return unquote(cell.partition("?d=")[2])
    if re.match(r"(https?|s3|gs)://[\w.:-]+/|/data/upload/", cell):
        return unquote(urlsplit(cell).path)
    return cell


def _get_stem(name: str) -> str:
    """pandas writes the id 7 as 7.0."""
    return name.rpartition(".")[0] if has_image_suffix(name) else name.removesuffix(".0")


def _get_name_key(name: str, match: NameMatch) -> str:
    name = name.casefold()
    if match == NameMatch.EXACT:
        return name
    if match == NameMatch.UPLOAD:
        return re.sub(r"[^-\w.]", "", name.replace(" ", "_"))
    stem = _get_stem(name)
    return stem.lstrip("0") or "0" if match == NameMatch.NUMBER and stem.isdigit() else stem
