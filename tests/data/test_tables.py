"""Label tables, as spreadsheets and public data sets save them."""

import csv
import itertools
import unicodedata

import openpyxl
import pandas as pd
import pytest
from data.data_helpers import get_findings, read_samples
from data.source_writers import encode_image, format_ods_row, write_csv, write_ods, write_xlsx
from helpers import load_digit_images, save_image

import tailwise
from tailwise.config.reader import ReaderOptions
from tailwise.data.readers.registry import read_with_test
from tailwise.data.workbook import write_workbook

LABELS = {"daño": 4, "brûlé": 3, "Größe": 2, "007": 2, "NA": 2, "None": 1, "a, b; c": 1}
ROWS = [
    [f"img_{index:02}.png", label]
    for index, label in enumerate(name for name, count in LABELS.items() for _ in range(count))
]


@pytest.fixture
def root(tmp_path):
    for (name, _), image in zip(ROWS, load_digit_images(2, len(ROWS)), strict=True):
        save_image(tmp_path / "photos" / name, image)
    return tmp_path


HEADER = ["image", "label"]
LAYOUTS = {
    "clean": [HEADER, *ROWS],
    "no header": ROWS,
    "title": [["Inspection, week 12"], [], HEADER, *ROWS],
    "empty rows": [HEADER, ["", ""], *ROWS[:3], [], *ROWS[3:], ["", ""], []],
    "spaces": [[" Image ", "LABEL "], *([f" {name}", f"{label}\xa0"] for name, label in ROWS)],
    "extra columns": [
        ["", "Class", "note", "File Name"],
        *([index, label, "seen\nagain", name] for index, (name, label) in enumerate(ROWS)),
    ],
    "bare ids": [["image_id", "dx"], *([name[:-4], label] for name, label in ROWS)],
    "other case": [HEADER, *([name.upper(), label] for name, label in ROWS)],
    "windows paths": [HEADER, *([f"C:\\Users\\lab\\photos\\{name}", label] for name, label in ROWS)],
    "relative paths": [["Bild", "Befund"], *([f"./photos/{name}", label] for name, label in ROWS)],
    "trailing separators": [[*row, "", ""] for row in (HEADER, *ROWS)],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_and_encoding_gives_the_same_classes(root, layout):
    rows = LAYOUTS[layout]
    for separator, encoding in itertools.product(",;\t|", ("utf-8", "utf-8-sig", "utf-16", "cp1252")):
        summary = tailwise.inspect(
            write_csv(root / "labels.csv", rows, separator, encoding),
            encoding=encoding if encoding == "cp1252" else None,
        )
        assert summary["classes"] == LABELS, (separator, encoding)
    for options in ({"quoting": csv.QUOTE_ALL}, {"lineterminator": "\n"}):
        assert tailwise.inspect(write_csv(root / "labels.tsv", rows, "\t", **options))["classes"] == LABELS
    assert tailwise.inspect(write_xlsx(root / "labels.xlsx", rows))["classes"] == LABELS


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1252", ["sano", "daño"]),
        ("cp1252", ["gut", "Größe"]),
        ("cp1252", ["normal", "corrosão"]),
        ("cp1252", ["tea", "café"]),
        ("cp1250", ["čepice", "łódź"]),
        ("cp1254", ["sağlam", "kırık"]),
        ("cp1251", ["норма", "трещина"]),
        ("gbk", ["正常", "裂纹"]),
        ("cp949", ["정상", "균열"]),
        ("cp932", ["正常", "ひび割れ"]),
        ("utf-8", ["正常", "τρύπα"]),
    ],
)
def test_short_tables_in_local_encodings(root, encoding, names):
    rows = [HEADER, *([name, names[index % 2]] for index, (name, _) in enumerate(ROWS))]
    table = write_csv(root / "labels.csv", rows, encoding=encoding)
    if encoding in ("cp1252", "utf-8"):
        assert set(tailwise.inspect(table)["classes"]) == set(names)
    else:
        with pytest.raises(ValueError, match="--encoding"):
            tailwise.inspect(table)
    assert set(tailwise.inspect(table, encoding=encoding)["classes"]) == set(names)


def test_decomposed_accents_and_letter_case_make_no_new_class(root):
    rows = [
        HEADER,
        *(
            [name, unicodedata.normalize("NFD", label) if index % 2 else label]
            for index, (name, label) in enumerate(ROWS)
        ),
    ]
    rows[1][1] = "Daño"
    summary = tailwise.inspect(write_csv(root / "labels.csv", rows))
    assert summary["classes"] == LABELS
    assert ["daño", "Daño"] in summary["similar_classes"]


def test_unclear_columns_are_listed_with_the_option(root, run_cli):
    table = write_csv(root / "labels.csv", [["image", "colour", "shape"], *([*row, "round"] for row in ROWS)])
    result = run_cli("inspect", table)
    assert result.status == 2 and all(word in result.err for word in ("colour", "shape", "--label-column"))
    assert tailwise.inspect(table, label_column="Colour")["classes"] == LABELS


def test_a_split_column_is_honoured_and_labels_can_be_merged_or_ignored(root):
    rows = [[*HEADER, "Split"], *([*row, "Test" if index < 2 else "train"] for index, row in enumerate(ROWS))]
    summary = tailwise.inspect(write_csv(root / "labels.csv", rows), merge={"None": "NA"}, ignore=["007", "a, b; c"])
    assert summary["parts"] == {"train": {"Größe": 2, "NA": 3, "brûlé": 3, "daño": 2}, "test": {"daño": 2}}
    with pytest.raises(ValueError, match="Did you mean 'None'"):
        tailwise.inspect(root / "labels.csv", ignore=["Nome"])


def test_every_omitted_row_and_image_is_reported(root, run_cli):
    rows = [HEADER, ["gone.png", "NA"], [ROWS[0][0], ""], *ROWS[2:]]
    result = run_cli("inspect", write_csv(root / "labels.csv", rows))
    assert all(name in result.out for name in ("gone.png", ROWS[0][0], ROWS[1][0]))


def test_the_images_option_names_another_directory(root, tmp_path_factory):
    table = write_csv(tmp_path_factory.mktemp("tables") / "labels.csv", LAYOUTS["clean"])
    with pytest.raises(ValueError, match="--images"):
        tailwise.inspect(table)
    assert tailwise.inspect(table, images=root)["classes"] == LABELS


def test_tables_past_the_limits_are_refused(root):
    with (root / "huge.csv").open("wb") as file:
        file.truncate(101 * 2**20)
    workbook = openpyxl.Workbook()
    workbook.active["A1"], workbook.active["XFD1000000"] = "image", "stray"
    workbook.save(root / "sparse.xlsx")
    for name in ("huge.csv", "sparse.xlsx"):
        with pytest.raises(ValueError, match="limit"):
            tailwise.inspect(root / name)
    with pytest.raises(ValueError, match="limit is 10,000"):
        tailwise.inspect(
            write_csv(root / "many.csv", [HEADER, *([ROWS[0][0], f"c{index}"] for index in range(10_001))])
        )


def test_a_label_merged_over_rows_belongs_to_each(root):
    workbook = openpyxl.load_workbook(write_xlsx(root / "labels.xlsx", LAYOUTS["title"]))
    workbook.active.merge_cells("A1:D1")
    workbook.active.merge_cells("B4:B7")
    workbook.save(root / "labels.xlsx")
    assert tailwise.inspect(root / "labels.xlsx")["classes"] == LABELS


def test_text_that_is_read_as_windows_1252_is_reported(root):
    table = write_csv(root / "labels.csv", [HEADER, [ROWS[0][0], "corrosão"]], encoding="cp1252")
    assert get_findings(tailwise.inspect(table), "--encoding") == [str(table)]


def test_number_labels_give_the_same_classes_in_every_format(root):
    names, texts = [name for name, _ in ROWS[:6]], ["1", "1.0", "007", "1.1", "1.10", "#N/A"]
    summary = tailwise.inspect(write_csv(root / "a.csv", [HEADER, *zip(names, texts, strict=True)]))
    assert summary["classes"] == {"1": 2, "007": 1, "1.1": 1, "1.10": 1}
    assert ["1", "1.0"] in summary["similar_classes"] and len(get_findings(summary, "no label")) == 1

    values = [1, 1.0, 7, 1.1, 1.1, "#N/A"]
    workbook = openpyxl.load_workbook(write_xlsx(root / "a.xlsx", [HEADER, *zip(names, values, strict=True)]))
    workbook.active["B4"].number_format, workbook.active["B6"].number_format = "000", "0.00"
    workbook.save(root / "a.xlsx")
    template = (
        '<t:table-row><t:table-cell><x:p>{}</x:p></t:table-cell><t:table-cell o:value="{}"><x:p>{}</x:p></t:table-cell>'
    )
    rows = [template.format(*cells) + "</t:table-row>" for cells in zip(names[:5], values, texts, strict=False)]
    write_ods(root / "a.ods", format_ods_row(HEADER) + "".join(rows) + format_ods_row([names[5], "#N/A"]))
    for name in ("a.xlsx", "a.ods"):
        assert tailwise.inspect(root / name)["classes"] == summary["classes"]

    frame = pd.DataFrame({"image": map(encode_image, load_digit_images(0, 4)), "label": [1.0, 1.0, 1.1, None]})
    frame.to_parquet(root / "a.parquet")
    for data in (root / "a.parquet", frame, frame.assign(image=[root / "photos" / name for name in names[:4]])):
        assert tailwise.inspect(data)["classes"] == {"1": 2, "1.1": 1}


def test_an_ods_file_is_refused_for_a_far_cell_but_not_for_empty_padding(root):
    rows = "".join(map(format_ods_row, LAYOUTS["clean"]))
    padding = '<t:table-row t:number-rows-repeated="1000000"><t:table-cell t:number-columns-repeated="16000"/>'
    assert tailwise.inspect(write_ods(root / "a.ods", f"{rows}{padding}</t:table-row>"))["classes"] == LABELS
    far_cell = "<t:table-cell><x:p>stray</x:p></t:table-cell>"
    for stray_rows in (f"{padding}{far_cell}</t:table-row>", padding + "</t:table-row>" + format_ods_row(["a"] * 99)):
        with pytest.raises(tailwise.InputError, match=r"limit of 20,000,000 cells"):
            tailwise.inspect(write_ods(root / "a.ods", rows + stray_rows))


def test_a_very_long_cell_is_read_but_an_unclosed_quote_is_refused(root):
    rows = [[*HEADER, "mask"], *([*row, "1 " * 150_000 * (index == 0)] for index, row in enumerate(ROWS))]
    assert tailwise.inspect(write_csv(root / "labels.csv", rows))["classes"] == LABELS
    (root / "labels.csv").write_text('image,label,note\nimg_00.png,a,"open\nimg_01.png,b,\n')
    with pytest.raises(tailwise.InputError, match=r"Row 2.*quote"):
        tailwise.inspect(root / "labels.csv")


@pytest.mark.parametrize("write_table", [write_csv, write_xlsx])
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "is empty: it has no rows"),
        ([HEADER], "is empty: it has a header but no rows"),
        ([[*HEADER, "site"], *([name, "", "north"] for name, _ in ROWS)], "column 'label' of .* is empty"),
        ([["image", "patient"], *([name, 1] for name, _ in ROWS)], "no label column"),
    ],
)
def test_the_message_says_what_is_empty(root, write_table, rows, message):
    with pytest.raises(tailwise.InputError, match=message):
        tailwise.inspect(write_table(root / f"labels.{'csv' if write_table is write_csv else 'xlsx'}", rows))


@pytest.mark.parametrize(("one", "zero"), [(1, 0), ("1.0", "0.0"), ("TRUE", "FALSE"), (1, "")])
def test_one_hot_columns_are_single_labels(root, one, zero):
    rows = [
        ["image", *LABELS],
        *([name, *(one if other == label else zero for other in LABELS)] for name, label in ROWS),
    ]
    assert tailwise.inspect(write_csv(root / "labels.csv", rows))["classes"] == LABELS


def test_a_data_frame_is_read_as_a_table(root, monkeypatch):
    frame = pd.DataFrame(ROWS, columns=HEADER).assign(patient=range(len(ROWS))).sample(frac=1, random_state=0)
    assert tailwise.inspect(frame, images=root)["classes"] == LABELS
    monkeypatch.chdir(root / "photos")
    assert len({sample.group for sample in read_samples(frame.set_index("image"), group="patient")}) == len(ROWS)


@pytest.mark.parametrize(("column", "expected"), [("patient", "7"), ("note", "")])
def test_a_test_table_keeps_its_groups_if_it_has_the_column(root, column, expected):
    train = write_csv(root / "a.csv", [[*HEADER, "patient"], [*ROWS[0], "7"]])
    test = write_csv(root / "b.csv", [[*HEADER, column], [*ROWS[1], "7.0"]])
    samples = read_with_test(train, test, ReaderOptions(group="patient")).samples
    assert [(sample.split, sample.group) for sample in samples] == [("train", "7"), ("test", expected)]


def test_a_written_workbook_keeps_text_as_text(tmp_path):
    row = ("łódź", "007", "=1+1", "https://example.org", 0.25, True)
    write_workbook(tmp_path / "a.xlsx", iter([row]))
    (cells,) = openpyxl.load_workbook(tmp_path / "a.xlsx").active.iter_rows()
    assert tuple(cell.value for cell in cells) == row and [cell.data_type for cell in cells] == list("ssssnb")
