"""`suggest`: running a classifier over unlabelled images, and ranking them by what a label would bring."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load, save

from tailwise import __version__
from tailwise.api.classifier import Classifier
from tailwise.api.deciding import read_stored_outputs
from tailwise.api.record import read_record
from tailwise.artifacts.run_directory import TEST_OUTPUTS, TRAINING_OUTPUTS, VALIDATION_OUTPUTS
from tailwise.config.reader import ReaderOptions
from tailwise.curation.corrections import LABEL_SEPARATOR, NO_LABEL, ImageKey, compute_image_key
from tailwise.curation.suggestions import CLOSE_CALL, Candidates, LabelledSet, RankedImage, iter_ranked_images
from tailwise.data import cache
from tailwise.data.grouping import find_duplicate_links
from tailwise.data.inputs import PredictionInput
from tailwise.data.near_duplicates.embeddings import merge_groups_by_embeddings
from tailwise.data.near_duplicates.fingerprints import compute_pixel_digests
from tailwise.data.near_duplicates.graph import find_connected_components
from tailwise.data.near_duplicates.thumbnails import compute_thumbnails
from tailwise.data.samples import Box, get_image_source
from tailwise.utils.errors import InputError, check_choice, format_truncated_list
from tailwise.utils.terminal import log_message, track_progress

_MEAN_CHUNK_SIZE, _MAX_CHUNK_SIZE = 128, 256
_RECHECKED_COUNT = 600
"""A large set is searched for sparse copies only by sampling, so the head of the ranking is searched again."""

type _Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Suggestion:
    """One row of `tailwise suggest`."""

    path: str | None
    """None for an image in memory."""
    suggested_label: str
    """The model's label, as a corrections file spells it."""
    reason: str
    input_index: int
    """The position among the images of `inputs`."""
    box: Box | None = None


def suggest_images(
    classifier: Classifier, inputs: Any, count: int, classes: str | Sequence[str], options: ReaderOptions
) -> list[Suggestion]:
    """Return the suggestions that `Classifier.suggest_images` describes."""
    if isinstance(count, bool) or not isinstance(count, int | np.integer) or count < 1:
        raise InputError(f"count must be a positive integer, got {count!r}.")
    names = [classes] if isinstance(classes, str) else list(classes)
    for name in names:
        check_choice("class", name, classifier.classes)
    items = list_unlabelled_inputs(classifier, inputs, options)
    with track_progress("Predicting", len(items)) as advance_progress:
        return list(islice(iter_suggestions(classifier, items, names, options, advance_progress), count))


def list_unlabelled_inputs(classifier: Classifier, inputs: Any, options: ReaderOptions) -> list[PredictionInput]:
    """Return the images of `inputs`. Raise `InputError` if a path does not exist, or there are none."""
    paths = [
        item for item in (inputs if isinstance(inputs, list | tuple) else [inputs]) if isinstance(item, str | Path)
    ]
    if missing := [path for path in paths if not Path(path).exists()]:
        raise InputError(f"{format_truncated_list(missing)} does not exist.")
    if not (items := list(classifier.iter_inputs(inputs, options))):
        raise InputError(f"There are no images in {format_truncated_list(paths) or 'the inputs'}.")
    return items


def iter_suggestions(
    classifier: Classifier,
    items: Sequence[PredictionInput],
    classes: Sequence[str],
    options: ReaderOptions,
    advance_progress: Callable[[float], object],
) -> Iterator[Suggestion]:
    """Yield the items that are new to the run, one of each set of near-duplicates, the most useful first."""
    arrays = _compute_new_outputs(classifier, items, options, advance_progress)
    if not arrays:
        return
    manifest, task = classifier.manifest, classifier.manifest.get_task()
    logits = manifest.compute_calibrated_logits(arrays["logits"])
    predicted = task.predict_labels(manifest.rule, logits, np.array(manifest.log_prior))[0]
    strata, digest_indices = task.compute_strata(predicted), np.unique(arrays["digests"], return_inverse=True)[1]

    def find_duplicate_groups(rows: np.ndarray) -> np.ndarray:
        links = find_duplicate_links(arrays["thumbnails"], strata, digest_indices, rows, np.ones(len(strata), bool))
        return find_connected_components(len(strata), links.certain)

    groups = find_duplicate_groups(np.arange(len(strata)))
    if manifest.settings["mode"] == "frozen":  # A trained network maps a whole class to nearly one point.
        groups = merge_groups_by_embeddings(arrays["embeddings"], np.unique(strata, return_inverse=True)[1], groups)
    validation = read_stored_outputs(classifier, VALIDATION_OUTPUTS)
    assert validation is not None
    candidates = Candidates(logits=logits, embeddings=arrays["embeddings"], novelty=arrays["novelty"], groups=groups)
    labelled = LabelledSet(
        task=task,
        class_counts=np.array(manifest.counts),
        frequencies=np.array(manifest.frequencies),
        held_out_novelty=validation.novelty,
    )
    ranking = iter_ranked_images(candidates, labelled, [manifest.classes.index(name) for name in classes])
    head = list(islice(ranking, _RECHECKED_COUNT))
    rows = np.array([image.image_index for image in head])
    first_positions = np.unique(find_duplicate_groups(np.sort(rows))[rows], return_index=True)[1]

    def create_suggestion(image: RankedImage) -> Suggestion:
        row, input_index = image.image_index, int(arrays["indices"][image.image_index])
        label = LABEL_SEPARATOR.join(task.decode_labels(predicted[row], manifest.classes)) or NO_LABEL
        subject = "" if image.class_index is None else f": {manifest.classes[image.class_index]}"
        if image.reason == CLOSE_CALL and task.has_exclusive_classes:
            subject = ": " + " or ".join(manifest.classes[index] for index in (-logits[row]).argsort()[:2])
        return Suggestion(items[input_index].path, label, image.reason + subject, input_index, items[input_index].box)

    yield from (create_suggestion(head[position]) for position in np.sort(first_positions))
    yield from map(create_suggestion, ranking)


def _list_labelled_keys(classifier: Classifier) -> set[ImageKey]:
    """Return the images of every split of the run, and those that its corrections exclude."""
    record = read_record(classifier)
    keys = {compute_image_key(record.resolve_path(row.path), row.box) for row in record.corrections}
    for file_name in (TRAINING_OUTPUTS, VALIDATION_OUTPUTS, TEST_OUTPUTS):
        if outputs := read_stored_outputs(classifier, file_name):
            keys.update(record.list_image_keys(outputs))
    return keys


def _compute_new_outputs(
    classifier: Classifier,
    items: Sequence[PredictionInput],
    options: ReaderOptions,
    advance_progress: Callable[[float], object],
) -> _Arrays:
    """Return arrays with a row for each readable item that is neither labelled nor a copy of a training image."""
    labelled_keys, chunks, unreadable = _list_labelled_keys(classifier), [], []
    indices = [
        i
        for i, item in enumerate(items)
        if not item.path or compute_image_key(item.path, item.box) not in labelled_keys
    ]
    advance_progress(len(items) - len(indices))
    for chunk_indices in _split_into_chunks(items, indices):
        arrays = _load_or_compute_chunk(classifier, [items[index] for index in chunk_indices], options)
        readable_indices = np.array(chunk_indices)[arrays.pop("readable_rows")]
        unreadable += [items[index].path or f"image {index}" for index in np.setdiff1d(chunk_indices, readable_indices)]
        if arrays and (is_new := ~arrays.pop("is_copy")).any():
            chunks.append({name: array[is_new] for name, array in (arrays | {"indices": readable_indices}).items()})
        advance_progress(len(chunk_indices))
    cache.evict_entries()
    if unreadable:
        log_message(f"{len(unreadable):,} could not be read: {format_truncated_list(unreadable)}.")
    if known_count := len(items) - len(unreadable) - sum(len(chunk["indices"]) for chunk in chunks):
        log_message(f"{known_count:,} images are already labelled in this run, or are copies, and were left out.")
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in (chunks[0] if chunks else ())}


def _split_into_chunks(items: Sequence[PredictionInput], indices: list[int]) -> Iterator[list[int]]:
    """Cut where a path's hash says so, so that an added or removed file changes one chunk alone."""
    chunk: list[int] = []
    for index in indices:
        chunk.append(index)
        if len(chunk) == _MAX_CHUNK_SIZE or zlib.crc32(ascii(items[index][::2]).encode()) % _MEAN_CHUNK_SIZE == 0:
            yield chunk
            chunk = []
    if chunk:
        yield chunk


def _load_or_compute_chunk(classifier: Classifier, items: list[PredictionInput], options: ReaderOptions) -> _Arrays:
    """Return the outputs of `items`. Those of files are cached, for `review` and for a second `suggest`."""
    sources = [get_image_source(item.source) for item in items]
    if not all(isinstance(source, str) and Path(source).is_file() for source in sources):
        return _compute_chunk(classifier, items, options)
    statuses = [Path(source).stat() for source in sources]
    files = [(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses]
    model = (__version__, classifier.manifest.files, classifier.manifest.fingerprint, options.bands)
    name = cache.compute_key("unlabelled", model, sources, files, [item.box for item in items])
    if (content := cache.load_array(name)) is not None:
        return load(content.tobytes())
    arrays = _compute_chunk(classifier, items, options)
    cache.save_array(name, np.frombuffer(save(arrays), np.uint8))
    return arrays


def _compute_chunk(classifier: Classifier, items: list[PredictionInput], options: ReaderOptions) -> _Arrays:
    """Return `readable_rows`, and unless it is empty, arrays with one row for each of them."""
    all_results = classifier.select_predictor(options).iter_results([item.source for item in items], "fast")
    results = {row: result for row, result in enumerate(all_results) if not result.error}
    arrays = {"readable_rows": np.array(list(results), np.int64)}
    if not results:
        return arrays
    pixels, rows = np.stack([result.pixels for result in results.values()]), np.arange(len(results))
    fingerprints, has_boxes = classifier.fingerprints, classifier.manifest.preprocessing.box_margin is not None
    return arrays | {
        "logits": np.array([result.logits for result in results.values()], np.float32),
        "embeddings": np.array([result.embedding for result in results.values()], np.float16),
        "novelty": np.array([result.novelty for result in results.values()], np.float32),
        "thumbnails": compute_thumbnails(pixels, rows),
        "digests": compute_pixel_digests(pixels, rows).copy(),
        "is_copy": fingerprints.match_images(pixels, has_boxes) if fingerprints else np.zeros(len(rows), bool),
    }
