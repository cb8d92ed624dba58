"""Assignment of one image file to each row of a table."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from tailwise.data.file_system import has_image_suffix
from tailwise.data.samples import ImageSet
from tailwise.data.tables.file_index import DirectoryMatch, FileIndex, MatchMode, NameMatch, split_path
from tailwise.data.tables.table import Table
from tailwise.utils.errors import InputError, format_truncated_list

LOOSE_MATCHES = "rows matched to a file with another suffix, directory or zero padding, as the whole table needs"
MAX_SAMPLED_ROWS = 1000
_AUXILIARY_DIRECTORIES = {
    *("masks", "annotations", "segmentations", "segmentationclass", "segmentationobject", "thumbnails", "thumbs")
}


def match_rows(
    table: Table,
    index: FileIndex,
    image_column: int,
    hint_columns: Sequence[int],
    labels: Sequence[str],
    image_set: ImageSet,
) -> list[str | None]:
    """Return the image path of each row, or None if it is absent. Loose matches are reported in `image_set`.

    Among files of one name, the directory that a cell of `hint_columns` names is preferred, then the one named
    after the label.
    """
    cells = [row[image_column] for row in table.rows]
    mode = index.choose_mode(cells[:: len(cells) // MAX_SAMPLED_ROWS + 1])
    paths: list[str | None] = []
    hints = []
    shadowed_directories = set()
    for row, cell, label, location in zip(table.rows, cells, labels, table.locations, strict=True):
        hints.append({name.casefold() for column in hint_columns for name in split_path(row[column])})
        candidates = index.find_files(cell, mode)
        for names in (hints[-1], {label.casefold()}):
            if len(candidates) > 1:
                candidates = index.filter_by_directories(candidates, names)
        if len(candidates) > 1:
            preferred = _break_tie(index, cell, candidates)
            if len(preferred) > 1:
                raise InputError(
                    f"In {table.name}, {location} names {cell}, which could be any of "
                    f"{format_truncated_list(preferred)}. "
                    "Give the directory in the path or in a column, or narrow the search with --images."
                )
            shadowed_directories |= {split_path(path)[:-1] for path in candidates} - {split_path(preferred[0])[:-1]}
            candidates = preferred
        paths.append(candidates[0] if candidates else None)
    _reject_substitutes(index, cells, labels, hints, paths, shadowed_directories)
    _check_collisions(cells, paths, mode)
    if mode != MatchMode():
        image_set.findings[LOOSE_MATCHES] += [
            f"{cell} ({path})"
            for cell, path in zip(cells, paths, strict=True)
            if path
            and not index.find_files(cell, MatchMode(NameMatch.EXACT, min(mode.directory, DirectoryMatch.REROOTED)))
        ]
    return paths


def _break_tie(index: FileIndex, cell: str, paths: list[str]) -> list[str]:
    """Prefer files outside mask directories, then those directly at the cell's path, then the exact letter case."""
    *directories, name = split_path(cell)

    def rank_path(path: str) -> tuple[bool, ...]:
        file_name, file_directories = split_path(path)[-1], index.get_directories(path)
        typed_name = file_name if has_image_suffix(name) else file_name.rpartition(".")[0]
        is_direct = has_image_suffix(name) and len(file_directories) == len(directories)
        return not _AUXILIARY_DIRECTORIES.intersection(file_directories), is_direct, typed_name == name

    best_rank = max(map(rank_path, paths))
    return [path for path in paths if rank_path(path) == best_rank]


def _reject_substitutes(
    index: FileIndex,
    cells: Sequence[str],
    labels: Sequence[str],
    hints: Sequence[Collection[str]],
    paths: list[str | None],
    shadowed_directories: Collection[tuple[str, ...]],
) -> None:
    """Set to None each path that only shares the name of an absent image: a mask, or another row's file."""
    directories = [set(index.get_directories(path)) if path else set() for path in paths]
    hint_counts = [len(names.intersection(hint)) for names, hint in zip(directories, hints, strict=True)]
    best_hint_counts: defaultdict[str | None, int] = defaultdict(int)
    for path, count in zip(paths, hint_counts, strict=True):
        best_hint_counts[path] = max(best_hint_counts[path], count)
    has_primary_images = any(
        path and not names & _AUXILIARY_DIRECTORIES for path, names in zip(paths, directories, strict=True)
    )
    for row_index, (cell, path) in enumerate(zip(cells, paths, strict=True)):
        if not path or not (unnamed := directories[row_index] - {name.casefold() for name in split_path(cell)}):
            continue
        is_hinted = hint_counts[row_index] or labels[row_index].casefold() in unnamed
        is_copy = split_path(path)[:-1] in shadowed_directories or (
            has_primary_images and unnamed & _AUXILIARY_DIRECTORIES
        )
        if hint_counts[row_index] < best_hint_counts[path] or (is_copy and not is_hinted):
            paths[row_index] = None


def _check_collisions(cells: Sequence[str], paths: Sequence[str | None], mode: MatchMode) -> None:
    """Raise `InputError` if cells that name different images were matched to one file by ignoring a difference."""
    first_cells: dict[str, str] = {}
    for cell, path in zip(cells, paths, strict=True):
        is_loose = mode.directory == DirectoryMatch.IGNORED or "upload/" in cell
        if (
            path
            and is_loose
            and split_path(first_cells.setdefault(path, cell).casefold()) != split_path(cell.casefold())
        ):
            raise InputError(f"{first_cells[path]} and {cell} both match the file {path}. Check --images.")
