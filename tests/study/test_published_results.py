"""The tables in docs/studies.md are those of the committed rows."""

import runpy

from helpers import ROOT


def test_the_published_tables_match_their_rows():
    script = runpy.run_path(str(ROOT / "benchmarks" / "redraw_studies.py"))
    page = (ROOT / "docs" / "studies.md").read_text("utf-8")
    redrawn_page, table_count = script["TABLE_PATTERN"].subn(script["format_marked_table"], page)
    assert table_count == page.count("<!-- table") > 0
    assert redrawn_page == page
