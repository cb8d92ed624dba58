"""The install without torch, in a fresh environment, from the files that the Dockerfile copies."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib

import httpx
import numpy as np
import pytest
from helpers import ROOT, load_photo, parse_csv_rows, save_image
from packaging.requirements import Requirement
from tifffile import imwrite
from uv import find_uv_bin

REQUIREMENTS = "requirements-serve.txt"


def test_the_pinned_versions_satisfy_the_project():
    versions = dict(re.findall(r"^([\w-]+)==(\S+)", (ROOT / REQUIREMENTS).read_text(), re.M))
    assert not versions.keys() & {"torch", "timm", "scipy"}
    for requirement in map(
        Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    ):
        assert requirement.name not in versions or versions[requirement.name] in requirement.specifier


@pytest.mark.skipif(os.name == "nt" or sys.version_info < (3, 14), reason="the image has Python 3.14 on Linux")
def test_predict_and_serve_run_without_torch(cnn_classifier, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    options = {"cwd": tmp_path, "env": environment, "stdout": subprocess.PIPE, "text": True}

    def run_command(*arguments):
        return subprocess.run(arguments, check=True, **options).stdout

    for name in " ".join(re.findall(r"^COPY (.*) \S+$", (ROOT / "Dockerfile").read_text(), re.M)).split():
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, tmp_path / name)
    uv, program, run = find_uv_bin(), tmp_path / ".venv" / "bin" / "tailwise", cnn_classifier.directory.path
    run_command(uv, "venv", "--quiet", "--python", sys.executable)
    run_command(uv, "pip", "install", "--quiet", "--no-deps", "-r", REQUIREMENTS)
    run_command(uv, "pip", "check")
    run_command(uv, "pip", "install", "--quiet", "--no-deps", ".")

    paths = [save_image(tmp_path / "images" / name, load_photo()) for name in ("a.jpg", "b.png")]
    imwrite(tmp_path / "images" / "c.tif", np.asarray(load_photo()), compression="lzw")
    (tmp_path / "boxes.csv").write_text("image,xmin,ymin,xmax,ymax\nimages/a.jpg,1,1,30,30\n")
    table = run_command(program, "predict", run, "images", "boxes.csv", "--summary", "a.json", "--heatmaps", "maps")
    expected = cnn_classifier.predict([tmp_path / "images", tmp_path / "boxes.csv"])
    assert [row["label"] for row in parse_csv_rows(table)] == expected
    assert json.loads((tmp_path / "a.json").read_text())["image_count"] == 4
    with subprocess.Popen([program, "serve", run, "--port", "0"], **options) as process:
        try:
            with httpx.Client(base_url=process.stdout.readline().split()[-1], timeout=60) as client:
                response = client.post("/predict?heatmaps=true", files={"file": paths[0].read_bytes()})
                assert response.json()[0]["label"] == expected[0]
                assert all(client.get(path).is_success for path in ("/", "/shared/page.css", "/metrics", "/summary"))
        finally:
            process.terminate()
