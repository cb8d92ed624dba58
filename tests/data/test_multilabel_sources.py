"""Every shape of multi-label data in every source, and the single-label data that resembles it."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.source_writers import encode_image, format_ods_row, write_csv, write_file, write_images, write_ods, write_xlsx
from hypothesis import given
from hypothesis import strategies as st

import tailwise
from tailwise import InputError
from tailwise.config.reader import ReaderOptions
from tailwise.data import findings as kinds
from tailwise.data.readers.registry import read_source, read_with_test
from tailwise.data.samples import NO_LABEL

LABELS = ["leaf miner", "phoma", "rust"]
LABEL_SETS = [["rust"], ["leaf miner", "rust"], [], ["phoma"], ["leaf miner"], LABELS] * 2
MATRIX = np.array([[label in labels for label in LABELS] for labels in LABEL_SETS], int)
IMAGES = np.random.default_rng(0).integers(0, 256, (len(LABEL_SETS), 8, 8), np.uint8)


@pytest.fixture
def names(tmp_path):
    return write_images(tmp_path, IMAGES)


def read_data(data, known_labels=(), **options):
    return read_source(data, ReaderOptions(**options), known_labels)


def list_labels(image_set, task="multilabel"):
    assert image_set.task == task
    return [list(sample.labels) for sample in image_set.samples]


def read_texts(texts, known_labels=(), **options):
    return read_data((IMAGES[: len(texts)], texts), known_labels, **options)


def write_json_lines(path, columns):
    records = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    return write_file(path, "\n".join(map(json.dumps, records)))


def list_rows(columns):
    return [list(columns), *zip(*columns.values(), strict=True)]


def write_parquet(root, columns, features=None):
    table = pa.table(columns | {"file_name": [{"bytes": encode_image(image), "path": None} for image in IMAGES]})
    metadata = features and {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(metadata), root / "train.parquet")
    return root / "train.parquet"


def create_hub_dataset(_, columns):
    import datasets

    cells = [{"bytes": encode_image(image), "path": None} for image in IMAGES]
    return datasets.Dataset.from_dict(columns | {"file_name": cells}).cast_column("file_name", datasets.Image())


TEXT_WRITERS = {
    "csv": lambda root, columns: write_csv(root / "labels.csv", list_rows(columns)),
    "semicolons": lambda root, columns: write_csv(root / "labels.csv", list_rows(columns), ";"),
    "xlsx": lambda root, columns: write_xlsx(root / "labels.xlsx", list_rows(columns)),
    "ods": lambda root, columns: write_ods(
        root / "labels.ods", "".join(format_ods_row(map(str, row)) for row in list_rows(columns))
    ),
    "metadata.csv": lambda root, columns: write_csv(root / "metadata.csv", list_rows(columns)).parent,
}
OBJECT_WRITERS = {
    "json lines": lambda root, columns: write_json_lines(root / "labels.jsonl", columns),
    "metadata.jsonl": lambda root, columns: write_json_lines(root / "metadata.jsonl", columns).parent,
    "data frame": lambda root, columns: pd.DataFrame(columns).assign(
        file_name=[str(root / name) for name in columns["file_name"]]
    ),
}
EMBEDDING_WRITERS = {
    "parquet": write_parquet,
    "hub data set": create_hub_dataset,
    "data frame of images": lambda _, columns: pd.DataFrame(columns | {"file_name": list(IMAGES)}),
}
WRITERS = TEXT_WRITERS | OBJECT_WRITERS | EMBEDDING_WRITERS
LIST_FORMATS = {
    "semicolon": ";".join,
    "bar": "|".join,
    "comma": ", ".join,
    "trailing separator": lambda labels: "".join(f"{label}; " for label in labels),
    "python list": str,
    "python tuple": lambda labels: str(tuple(labels)),
    "json": json.dumps,
    "numpy": lambda labels: np.array2string(np.array(labels, str), max_line_width=20),
    "numpy scalars": lambda labels: str(list(np.array(labels, str))),
    "unquoted": lambda labels: f"[{', '.join(labels)}]",
}


@pytest.mark.parametrize("source", WRITERS)
def test_several_labels_in_one_cell(tmp_path, names, source):
    formats = LIST_FORMATS if source in TEXT_WRITERS else LIST_FORMATS | {"list": list}
    for name, format_labels in formats.items():
        data = WRITERS[source](tmp_path, {"file_name": names, "labels": list(map(format_labels, LABEL_SETS))})
        image_set = read_data(data)
        assert list_labels(image_set) == LABEL_SETS, name
        assert len(image_set.findings[kinds.NEGATIVE_IMAGES]) == 2


@pytest.mark.parametrize("source", WRITERS)
def test_one_column_for_each_label(tmp_path, names, source):
    blank = "" if source in TEXT_WRITERS else None
    for one, zero in [(1, 0), (1.0, 0.0), ("1,00", "0.00e+00"), (True, False), ("Yes", "No"), ("x", blank), (1, -1)]:
        columns = {label: [one if label in labels else zero for labels in LABEL_SETS] for label in LABELS}
        extra = {"age": list(range(30, 42)), "sex": ["F", "M"] * 6, "is_test": [0, 1] * 6}
        data = WRITERS[source](tmp_path, {"file_name": names, **extra, **columns})
        assert list_labels(read_data(data)) == LABEL_SETS, one
    for selected in (["rust", "phoma"], ["rust"]):
        expected = [[label for label in labels if label in selected] for labels in LABEL_SETS]
        assert list_labels(read_data(data, label_column=selected, task="multilabel")) == expected


@pytest.mark.parametrize("source", WRITERS)
def test_minus_one_is_uncertain_and_a_blank_is_negative(tmp_path, names, source):
    columns = dict(zip(LABELS, MATRIX.T.tolist(), strict=True))
    columns["phoma"][:2] = -1, "" if source in TEXT_WRITERS else None
    image_set = read_data(WRITERS[source](tmp_path, {"file_name": names, **columns}))
    assert list_labels(image_set) == LABEL_SETS
    assert [sample.uncertain_labels for sample in image_set.samples[:2]] == [("phoma",), ()]
    assert len(image_set.findings[kinds.UNCERTAIN_ENTRIES]) == len(image_set.findings[kinds.BLANK_ENTRIES]) == 1


@pytest.mark.parametrize("source", TEXT_WRITERS | OBJECT_WRITERS)
def test_one_row_for_each_image_and_label(tmp_path, names, source):
    rows = [(name, label) for name, labels in zip(names, LABEL_SETS, strict=True) for label in labels or [""]]
    columns = dict(zip(("file_name", "label"), zip(*rows, strict=True), strict=True))
    assert list_labels(read_data(WRITERS[source](tmp_path, columns))) == LABEL_SETS
    melted = {"file_name": np.repeat(names, 3).tolist(), "label": LABELS * 12, "value": MATRIX.ravel().tolist()}
    assert list_labels(read_data(WRITERS[source](tmp_path, melted))) == LABEL_SETS


def test_columns_of_names(tmp_path, names):
    rows = [[name, *labels] for name, labels in zip(names, LABEL_SETS, strict=True)]
    path = write_csv(tmp_path / "labels.csv", [["image", "first", "second", "third"], *rows])
    assert list_labels(read_data(path, label_column=["first", "second", "third"])) == LABEL_SETS


def test_a_row_of_totals_is_left_out(tmp_path, names):
    rows = [["image", *LABELS], *zip(names, *MATRIX.T, strict=True), ["Total", *MATRIX.sum(0)]]
    assert list_labels(read_data(write_csv(tmp_path / "labels.csv", rows))) == LABEL_SETS


def test_a_typing_error_does_not_drop_its_column(tmp_path, names):
    columns = dict(zip(LABELS, MATRIX.T.tolist(), strict=True))
    columns["rust"][2] = "l"
    with pytest.raises(InputError, match="row 4 has 'l' in the label column 'rust'"):
        read_data(TEXT_WRITERS["csv"](tmp_path, {"image": names, **columns}))


@pytest.mark.parametrize("feature", [[{"names": LABELS}], {"_type": "List", "feature": {"names": LABELS}}])
def test_hub_lists_of_class_indices(tmp_path, feature):
    indices = [np.flatnonzero(row).tolist() for row in MATRIX]
    assert list_labels(read_data(write_parquet(tmp_path, {"tags": indices}, {"tags": feature}))) == LABEL_SETS


def create_label_studio_export(export_format, root, tasks):
    """`tasks` are pairs of a file name and each annotation's choices."""
    if export_format == "json":
        records = [
            {
                "id": index,
                "data": {"image": name},
                "annotations": [
                    {"result": [{"from_name": "kind", "value": {"choices": choices}}] * bool(choices)}
                    for choices in annotations
                ],
            }
            for index, (name, annotations) in enumerate(tasks)
        ]
        return write_file(root / "export.json", json.dumps(records))
    records = [
        {"id": index, "image": name}
        | ({} if choices is None else {"annotation_id": index + 1, "annotator": 1})
        | ({"kind": {"choices": choices} if len(choices) > 1 else choices[0]} if choices else {})
        for index, (name, annotations) in enumerate(tasks)
        for choices in annotations or [None]
    ]
    if export_format == "json-min":
        return write_file(root / "export.json", json.dumps(records))
    pd.DataFrame(records).map(lambda cell: json.dumps(cell) if isinstance(cell, dict) else cell).to_csv(
        root / "export.csv", index=False
    )
    return root / "export.csv"


@pytest.mark.parametrize("export_format", ["json", "json-min", "csv"])
def test_label_studio_choices(tmp_path, names, export_format):
    tasks = [*zip(names, ([labels] for labels in LABEL_SETS[:-1]), strict=False), (names[-1], [])]
    image_set = read_data(create_label_studio_export(export_format, tmp_path, tasks))
    assert list_labels(image_set) == LABEL_SETS[:-1]
    assert image_set.findings[NO_LABEL] == [str(tmp_path / names[-1])]
    disagreements = [(name, [["rust"], ["phoma"]]) for name in names]
    assert read_data(create_label_studio_export(export_format, tmp_path, disagreements)).task == "multiclass"


class PairDataset:
    def __init__(self, labels, classes):
        self.labels, self.classes = labels, classes

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return IMAGES[index], self.labels[index]


def test_labels_in_memory():
    import torch
    from scipy.sparse import csr_array

    with_blanks, indices = np.where(MATRIX, 1.0, np.nan), [np.flatnonzero(row) for row in MATRIX]
    for labels in (LABEL_SETS, list(map(set, LABEL_SETS)), pd.Series(LABEL_SETS)):
        assert list_labels(read_texts(labels)) == LABEL_SETS
    for matrix in (MATRIX, MATRIX > 0, with_blanks, 2 * MATRIX - 1):
        assert list_labels(read_texts(pd.DataFrame(matrix, columns=LABELS))) == LABEL_SETS
        assert list_labels(read_data(PairDataset(torch.tensor(matrix), LABELS))) == LABEL_SETS
    assert list_labels(read_data(PairDataset(indices, LABELS))) == LABEL_SETS
    expected = [list(map(str, row)) for row in indices]
    texts = [list(map(str, rows)) for rows in (MATRIX > 0, (MATRIX > 0).tolist(), 1.0 * MATRIX)]
    for labels in (MATRIX, MATRIX > 0, with_blanks, torch.tensor(MATRIX).float(), indices, *texts):
        assert list_labels(read_texts(labels)) == expected
    assert list_labels(read_data((IMAGES, csr_array(MATRIX)))) == expected


def test_two_indices_are_not_a_row_of_indicators():
    assert list_labels(read_data(PairDataset([[0], [0, 1], [1]], ["a", "b"]))) == [["a"], ["a", "b"], ["b"]]
    assert list_labels(read_texts(["0", ["0", "1"], "1"])) == [["0"], ["0", "1"], ["1"]]


@pytest.mark.parametrize("classes", [None, ["a", "b"]])
def test_probabilities_are_refused(classes):
    with pytest.raises(InputError, match=r"0\.25"):
        read_data(PairDataset([[0.25, 0.75], [1.0, 0.0]], classes))


@given(st.lists(st.sets(st.sampled_from(["a", "b c", "d,e", "it's", 'say "x"', "é", "[f]", "g|h"])), max_size=8))
def test_a_list_keeps_its_names(label_sets):
    expected = [["a", "b c"], *map(sorted, label_sets)]
    for format_labels in (list, str, json.dumps):
        assert list_labels(read_texts(list(map(format_labels, expected)))) == expected


@pytest.mark.parametrize(("texts", "separator"), [(["rust", "miner", "rust miner"], " "), (["1", "5", "1,5"], ",")])
def test_an_ambiguous_separator_needs_an_option(texts, separator):
    with pytest.raises(InputError, match=f'--label-separator "{separator}".*--task multiclass'):
        read_texts(texts)
    assert list_labels(read_texts(texts, label_separator=separator))[-1] == sorted(texts[:2])
    assert list_labels(read_texts(texts, task="multiclass"), "multiclass")[-1] == texts[-1:]


@pytest.mark.parametrize(
    "texts",
    [
        ["tench, Tinca tinca", "goldfish, Carassius auratus", "hen"],
        ["red shirt", "blue shirt", "red dress", "blue dress"],
        ["sea lion", "lion", "no finding"],
        ["aves;corvidae;raven", "aves;corvidae;jay", "mammalia;felidae;lynx", "empty"],
        ["black|white", "colour"],
        ["[blank]", "cat", "dog"],
        ["(0, 10]", "(10, 20]"],
        ["0,5", "1,5", "2"],
    ],
)
def test_class_names_are_not_split(texts):
    assert list_labels(read_texts(texts), "multiclass") == [[text] for text in texts]


def test_single_labels_in_a_multi_label_shape_stay_multiclass(tmp_path, names):
    expected = [[label] for label in LABELS * 4]
    one_hot = np.tile(np.eye(3, dtype=int), (4, 1))
    flags = {"image": names, "label": LABELS * 4, "blurry": [0, 1] * 6, "dark": [1, 1, 0] * 4}
    binary = {"image": names, "target": [0, 1] * 6, "blurry": [1, 1, 0] * 4}
    conflicts = {"image": [*names, *names[:2]], "label": [*LABELS * 4, "rust", "rust"]}
    opinions = {"image": names * 3, "label": LABELS * 8 + LABELS[::-1] * 4}
    for labels in (expected, pd.DataFrame(one_hot, columns=LABELS), pd.DataFrame({"kind": LABELS * 4})):
        assert list_labels(read_texts(labels), "multiclass") == expected
    for labels in (one_hot, one_hot.argmax(1)[:, None], pd.DataFrame({"kind": one_hot.argmax(1)})):
        assert list_labels(read_texts(labels), "multiclass") == [["0"], ["1"], ["2"]] * 4
    for columns in (flags, binary, conflicts, opinions):
        assert read_data(TEXT_WRITERS["csv"](tmp_path, columns)).task == "multiclass"


def test_flags_do_not_replace_an_empty_label_column(tmp_path, names):
    columns = {"image": names, "label": [""] * 12, "blurry": [0, 1] * 6, "dark": [1, 1, 0] * 4}
    with pytest.raises(InputError, match=r"'label'.* is empty"):
        read_data(TEXT_WRITERS["csv"](tmp_path, columns))


def test_task_multiclass_makes_each_combination_a_class():
    texts = ["rust", "miner", "rust;miner"]
    assert list_labels(read_texts(texts, task="multiclass"), "multiclass") == [[text] for text in texts]


def test_merge_and_ignore_apply_to_each_label():
    image_set = read_texts(
        ["Rust|Miner", "No Finding", "rust|Phoma", "Rust"], ignore=["No Finding"], merge={"Phoma": "Miner"}
    )
    assert list_labels(image_set) == [["Miner", "Rust"], [], ["Miner", "Rust"], ["Rust"]]


def test_a_test_split_without_labels_is_left_out(tmp_path, names):
    columns = {
        "image": names,
        "labels": [*map(";".join, LABEL_SETS[:6]), *[""] * 6],
        "split": ["train"] * 6 + ["test"] * 6,
    }
    image_set = read_data(TEXT_WRITERS["csv"](tmp_path, columns))
    assert list_labels(image_set) == LABEL_SETS[:6] and len(image_set.findings[NO_LABEL]) == 6


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["rust", "", "leaf miner"], [["rust"], [], ["leaf miner"]]),
        (["rust, mildew"], [["mildew", "rust"]]),
        (["rust phoma", "leaf miner"], [["phoma", "rust"], ["leaf miner"]]),
        (["rust;"], [["rust"]]),
    ],
)
def test_a_test_set_is_read_with_the_labels_of_the_run(texts, expected):
    image_set = read_with_test((IMAGES, LABEL_SETS), (IMAGES[: len(texts)], texts), ReaderOptions())
    assert list_labels(image_set.select_splits("test")) == expected


def test_an_empty_column_is_negative_and_an_absent_one_is_not_scored(tmp_path, names):
    path = TEXT_WRITERS["csv"](tmp_path, {"image": names[:2], "Rust": ["x", ""], "phoma": ["", ""]})
    image_set = read_data(path, LABELS, task="multilabel")
    assert list_labels(image_set) == [["Rust"], []]
    assert {sample.uncertain_labels for sample in image_set.samples} == {("leaf miner",)}


def test_the_label_columns_of_a_run_are_the_default(tmp_path, names):
    columns = {"image": names, "label": ["a", "b"] * 6, **dict(zip(LABELS, MATRIX.T.tolist(), strict=True))}
    image_set = read_source(TEXT_WRITERS["csv"](tmp_path, columns), ReaderOptions(), LABELS[1:], LABELS[1:])
    assert image_set.classes == LABELS[1:]


def test_inspect_says_that_data_is_multi_label(tmp_path, names, run_cli):
    path = TEXT_WRITERS["csv"](tmp_path, {"image": names, "labels": list(map(";".join, LABEL_SETS))})
    result, summary = run_cli("inspect", path), tailwise.inspect(path)
    assert "multi-label" in result.out and "--task multiclass" in result.err
    assert summary["classes"] == {"leaf miner": 6, "phoma": 4, "rust": 6} and summary["images"] == 12
