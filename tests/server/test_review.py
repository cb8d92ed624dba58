"""`tailwise review`: its routes, and its page in Chromium."""

import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import httpx
import pytest
import uvicorn
from helpers import LENET_OPTIONS, ROOT, write_digit_directories
from playwright.sync_api import expect

import tailwise
from tailwise.config.reader import ReaderOptions
from tailwise.curation.corrections import read_corrections
from tailwise.server.common import get_url, listen_on
from tailwise.server.review.app import create_review_app
from tailwise.server.review.session import ReviewSession

TIMEOUT_MS, TRAINING_TIMEOUT_MS = 30_000, 180_000
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    return write_digit_directories(tmp_path_factory.mktemp("pool"), {"a": (8, 12), "b": (9, 12)}, skip=80)


@contextmanager
def serve_session(session):
    server = uvicorn.Server(uvicorn.Config(create_review_app(session), log_level="error", ws="none"))
    with session, listen_on("127.0.0.1", 0) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            yield get_url(listener)
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def open_page(browser, tmp_path):
    @contextmanager
    def open_review_page(classifier, *paths, session_type=ReviewSession):
        session, errors = session_type(classifier, paths, ReaderOptions(), tmp_path / "decisions.csv"), []
        with serve_session(session) as url, browser.new_page(viewport={"width": 1280, "height": 800}) as page:
            page.on("pageerror", lambda error: errors.append(error))
            page.on("request", lambda request: request.url.startswith(url) or errors.append(request.url))
            page.goto(url)
            expect(page.locator(".tile").first).to_be_visible(timeout=TIMEOUT_MS)
            yield page
        assert not errors

    return open_review_page


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def add_class(page, name):
    page.keyboard.press("n")
    page.locator("#class-search").fill(name)
    page.keyboard.press("Enter")


def read_saved_labels(page, path):
    expect(page.locator("#saved")).to_contain_text("saved in", timeout=TIMEOUT_MS)
    return [row.label for row in read_corrections(path)]


def test_keys_decide_images_and_every_decision_is_on_disk(open_page, frozen_classifier, pool, tmp_path):
    path, contents = tmp_path / "decisions.csv", {file: file.read_bytes() for file in pool.glob("*/*")}
    with open_page(frozen_classifier, pool) as page:
        for selector in ("#picture", "#heatmap", "#neighbors img"):
            expect(page.locator(selector).first).not_to_have_js_property("naturalWidth", 0, timeout=TIMEOUT_MS)
        suggested = page.locator("#accept span").inner_text().removeprefix("Accept ")
        press_keys(page, "Enter", "3", "s", "x")
        add_class(page, MARKUP)
        assert read_saved_labels(page, path) == [suggested, "three", "", "<exclude>", MARKUP]
        expect(page.locator(".tile").nth(4)).to_contain_text(MARKUP)
        press_keys(page, "u", "u", "Shift+ArrowRight", "Shift+ArrowRight", "r", "n", "i", "Enter")
        assert read_saved_labels(page, path) == [suggested, "three", "", "nine", "nine", "nine"]

        page.reload()
        expect(page.locator("#summary")).to_contain_text("7 of", timeout=TIMEOUT_MS)
        page.get_by_role("button", name="Labelled").click()
        page.locator("#class-filter").select_option("nine")
        assert all("nine" in text for text in page.locator(".tile").all_inner_texts())
        press_keys(page, "Space")
        expect(page.locator("#grid")).to_be_hidden()

        path.unlink()
        path.mkdir()
        press_keys(page, "x")
        expect(page.locator("#error")).to_contain_text("A decision was not saved")
        expect(page.locator("#saved")).to_contain_text("6 saved")
    assert {file: file.read_bytes() for file in pool.glob("*/*")} == contents


def test_multilabel_keys_switch_labels(open_page, multilabel_classifier, pool, tmp_path):
    with open_page(multilabel_classifier, pool) as page:
        for expected_state in ("true", "false"):
            for index in range(2):
                if page.locator("#choices button").nth(index).get_attribute("aria-pressed") != expected_state:
                    press_keys(page, str(index + 1))
            press_keys(page, "Enter")
        add_class(page, "smudged")
        press_keys(page, "Enter")
        both, neither, extended = read_saved_labels(page, tmp_path / "decisions.csv")
    assert (sorted(both.split(";")), neither, extended.split(";")[-1]) == (["loop", "odd"], "<none>", "smudged")


def test_grid_holds_few_elements_for_50000_images(open_page, cnn_classifier):
    class LargeSession(ReviewSession):
        def __enter__(self):
            image = self.run.labelled[0]
            self._set_queue("errors", [replace(image, key=(str(index), "")) for index in range(50_000)])
            return self

    with open_page(cnn_classifier, session_type=LargeSession) as page:
        press_keys(page, "End")
        expect(page.locator("#summary")).to_contain_text("50,000 of 50,000")
        expect(page.locator('.tile[data-index="49999"]')).to_be_in_viewport()
        assert page.locator(".tile").count() < 60


def test_retrain_shows_the_scores_of_both_runs(open_page, digits, pool, tmp_path):
    first = tailwise.train(digits / "test", tmp_path / "run", **LENET_OPTIONS)
    with open_page(first, pool) as page:
        page.locator("#retrain").click()
        expect(page.locator("#error")).to_contain_text("no decision")
        press_keys(page, "1", "1")
        page.locator("#retrain").click()
        expect(page.locator("#activity")).to_contain_text("Retraining")
        expect(page.locator("#scores")).to_contain_text("Balanced accuracy", timeout=TRAINING_TIMEOUT_MS)
        expect(page.locator("#run-name")).to_have_text("run-2")
    assert tailwise.load(tmp_path / "run-2").manifest.counts == [42, 40, 40]
    assert tailwise.load(tmp_path / "run").manifest == first.manifest


def test_command_serves_only_its_list_to_its_own_page_and_a_kill_loses_nothing(tmp_path):
    run = shutil.copytree(next((ROOT / "tests" / "runs" / "format-2").rglob("model.json")).parent, tmp_path / "run")
    (run / "corrections.csv").write_text("path,label,note\n/elsewhere.png,kept,by hand\n")
    command = [sys.executable, "-m", "tailwise", "review", run, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            with httpx.Client(base_url=process.stdout.readline().split()[1], timeout=60, trust_env=False) as client:
                identifier, image_path, *_ = client.get("/api/images").json()["images"][0]
                for url in ("/api/images/model.json/picture", "/static/..%2Fapp.py", "/model.json"):
                    assert client.get(url).status_code == 404
                for headers in ({"origin": "https://other.example"}, {"host": "other.example"}):
                    assert client.post("/api/decisions", json={identifier: "x"}, headers=headers).status_code == 403
                assert client.post("/api/decisions", json={str(run / "model.json"): "x"}).status_code == 404
                assert client.post("/api/decisions", json={identifier: "<none>"}).status_code == 400
                assert "before version 0.6" in client.post("/api/retraining").json()["detail"]
                assert client.post("/api/decisions", json={identifier: "new"}).status_code == 204
        finally:
            process.kill()
    rows = [(Path(row.path), row.label, row.other_cells["note"]) for row in read_corrections(run / "corrections.csv")]
    assert rows == [(Path("/elsewhere.png"), "kept", "by hand"), (Path(image_path), "new", "")]
