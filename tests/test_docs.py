"""The manual's `python` and `sh` examples run, its links resolve, and the API reference is current."""

import re
import runpy
import shlex
import shutil
import sys

import pytest
from helpers import ROOT, load_digit_images, save_image, write_digit_directories

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def list_examples(path):
    return re.findall(r"^```(python|sh)\n(.*?)^```", path.read_text("utf-8"), re.S | re.M)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, download_weights):
    """The directories that the examples name."""
    download_weights("vit_small_patch14_dinov2.lvd142m")
    root = tmp_path_factory.mktemp("manual")
    write_digit_directories(root / "photos", {"ok": (0, 24), "crack": (1, 10)})
    write_digit_directories(root / "held-out", {"ok": (0, 4), "crack": (1, 4)}, skip=100)
    shutil.copytree(root / "held-out" / "ok", root / "new-photos")
    save_image(root / "photo.jpg", load_digit_images(0, 1)[0])
    return root


def test_the_examples_run_in_the_order_of_the_manual(workspace, run_cli, monkeypatch):
    monkeypatch.chdir(workspace)
    linked_pages = re.findall(r"^\| \[.*?\]\((docs/.*?)\)", (ROOT / "README.md").read_text("utf-8"), re.M)
    assert sorted(ROOT / page for page in linked_pages) == PAGES[2:]
    command_count = 0
    for page in linked_pages:
        for name, content in re.findall(r"^```toml\n# (\S+)\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.S | re.M):
            (workspace / name).write_text(content, "utf-8")
        namespace = {}
        for language, code in list_examples(ROOT / page):
            if language == "python":
                exec(compile(code, page, "exec"), namespace)
                continue
            for line in code.splitlines():
                program, *arguments = shlex.split(line, comments=True)
                result = run_cli(*arguments)
                assert (program, result.status) == ("tailwise", 0), f"{page}: {line}\n{result.err}"
                command_count += 1
    assert command_count >= 10 and (workspace / "labels.csv").read_text().count("\n") == 5


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_relative_links_and_anchors_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}


@pytest.mark.skipif(sys.version_info < (3, 14), reason="earlier Pythons format signatures differently")
def test_the_api_reference_matches_the_docstrings():
    generator = runpy.run_path(str(ROOT / "docs" / "generate_api.py"))
    assert generator["render_page"]() == generator["PAGE_PATH"].read_text("utf-8"), "Run docs/generate_api.py."
