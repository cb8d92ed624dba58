"""The scripts in examples/, and the code blocks of docs/drop-in.md."""

import re
import runpy

import pytest
from helpers import ROOT


@pytest.mark.parametrize("name", ["plain_loop", "with_lightning", "with_trainer", "with_fastai", "segmentation"])
def test_example_reaches_its_minimum_score(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    assert runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["score"] > 0.7


def test_the_drop_in_page_runs_as_written():
    blocks, namespace = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "drop-in.md").read_text("utf-8"), re.S), {}
    exec("\n".join(blocks), namespace)
    assert namespace["head"].alpha_ >= 1 and namespace["model"].weight.grad.isfinite().all()
