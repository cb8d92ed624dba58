"""Redraw every table and plot of docs/studies.md from the rows in docs/results. It needs no data and no training.

python benchmarks/redraw_studies.py

In the page, `<!-- table STUDY: TITLE -->` and `<!-- end -->` enclose the table of that title in the study's
results.md. `TITLE; rows: PATTERN` keeps the rows with a cell that matches. An image `images/STUDY-PLOT.png` is that
plot, for the tasks in PLOTTED_TASKS. The study `binary` is that of binary_losses.py.
"""

import re
import runpy
from functools import cache
from pathlib import Path

from tailwise.study.markup import format_markdown
from tailwise.study.plots import render_plot
from tailwise.study.results import ROWS_FILE_NAME, read_rows
from tailwise.study.statistics import group_rows
from tailwise.study.tables import build_tables

DOCS_DIRECTORY = Path(__file__).parent.parent / "docs"
TABLE_PATTERN = re.compile(
    r"(?P<marker><!-- table (?P<study>[\w-]+): (?P<title>[^;\n]+?)(; rows: (?P<cell>[^\n]+?))? -->\n)"
    r".*?(?=<!-- end -->)",
    re.DOTALL,
)
PLOTTED_TASKS = re.compile(r"(MNIST|CIFAR-100?), exponential 100, SGD")


@cache
def load_tasks(study):
    """Load a study's rows, grouped by task and arm."""
    return group_rows(read_rows(DOCS_DIRECTORY / "results" / study / ROWS_FILE_NAME))


@cache
def load_tables(study):
    """Compute a study's tables, by title."""
    if study == "binary":
        tables = runpy.run_path(str(Path(__file__).with_name("binary_losses.py")))["build_tables"]()
    else:
        tables = build_tables(load_tasks(study))
    return {table.title: table for table in tables}


def format_marked_table(match):
    """Format the table that a match of TABLE_PATTERN names, after its opening marker."""
    table = load_tables(match["study"])[match["title"]]
    rows = [row for row in table.rows if any(re.fullmatch(match["cell"] or ".*", cell) for cell in row)]
    return f"{match['marker']}\n{format_markdown(table._replace(rows=rows))}\n"


if __name__ == "__main__":
    page_path = DOCS_DIRECTORY / "studies.md"
    page = page_path.read_text("utf-8")
    redrawn_page = TABLE_PATTERN.sub(format_marked_table, page)
    page_path.write_text(redrawn_page, "utf-8")
    for study, plot in re.findall(r"\(images/(\w+)-([\w-]+)\.png\)", page):
        tasks = [arms for arms in load_tasks(study) if PLOTTED_TASKS.fullmatch(arms[0].first_run.data)]
        (DOCS_DIRECTORY / "images" / f"{study}-{plot}.png").write_bytes(render_plot(plot, tasks))
