import os
import shutil
import sys
from dataclasses import dataclass

import pytest
from helpers import FAST_CNN_OPTIONS, write_digit_directories
from hypothesis import settings

import tailwise
from tailwise.cli.main import main

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def isolate_cache(tmp_path_factory):
    os.environ["TAILWISE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@dataclass
class CommandResult:
    status: int
    out: str
    err: str


@pytest.fixture
def run_cli(capsys, monkeypatch):
    def run_command(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["tailwise", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return CommandResult(exit_info.value.code, *capsys.readouterr())

    return run_command


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    """Real handwritten digits in class directories, with a skewed training part and an even test part."""
    root = tmp_path_factory.mktemp("digits")
    write_digit_directories(root / "train", {"three": (3, 120), "eight": (8, 60), "nine": (9, 25)})
    write_digit_directories(root / "test", {"three": (3, 40), "eight": (8, 40), "nine": (9, 40)}, skip=130)
    return root


@pytest.fixture(scope="session")
def cnn_classifier(digits, tmp_path_factory):
    """Read-only. The fixture `run` is a copy that a test may change."""
    return tailwise.train(digits, tmp_path_factory.mktemp("run"), validation_share=0.4, **FAST_CNN_OPTIONS)


@pytest.fixture
def run(cnn_classifier, tmp_path):
    return shutil.copytree(cnn_classifier.directory.path, tmp_path / "run")


@pytest.fixture(scope="session")
def download_weights():
    from tailwise.models.weights import find_pretrained

    def find_weights(name):
        try:
            return find_pretrained(name)
        except tailwise.InputError as error:
            if "Cannot download" not in str(error):
                raise
            pytest.skip(f"{name} cannot be downloaded here")

    return find_weights


@pytest.fixture(scope="session")
def frozen_classifier(digits, download_weights, tmp_path_factory):
    download_weights("vit_small_patch14_dinov2.lvd142m")
    return tailwise.train(digits / "train", tmp_path_factory.mktemp("frozen"), mode="frozen", image_size=42)


@pytest.fixture(scope="session")
def multilabel_classifier(digits, tmp_path_factory):
    """Read-only. Its labels are `odd` (three, nine) and `loop` (eight, nine)."""
    root, cells = tmp_path_factory.mktemp("multilabel"), {"three": "1,0", "eight": "0,1", "nine": "1,1"}
    rows = [f"{path},{cells[path.parent.name]}\n" for path in sorted(digits.glob("train/*/*.png"))]
    (root / "labels.csv").write_text("".join(["path,odd,loop\n", *rows]))
    return tailwise.train(root / "labels.csv", root / "run", validation_share=0.4, **FAST_CNN_OPTIONS)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    executable = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not executable:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=executable, args=flags)
