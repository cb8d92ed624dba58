"""The report, in a real browser."""

import shutil

import numpy as np
import pytest
from helpers import LENET_OPTIONS, load_digit_pairs, parse_csv_rows

import tailwise

MARKUP_NAME = "<img src=x onerror=alert(1)></script>{{7*7}}$x$"


@pytest.fixture
def open_report(browser):
    page, violations = browser.new_page(viewport={"width": 375, "height": 700}), []
    page.on("pageerror", lambda error: violations.append(error))
    page.on("dialog", lambda dialog: (violations.append(dialog), dialog.dismiss()))
    page.on("request", lambda request: request.url.startswith(("data:", "file:")) or violations.append(request))

    def open_page(run):
        page.goto((run / "report.html").as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        return page

    yield open_page
    page.close()
    assert not violations


def test_a_click_on_a_cell_shows_its_images(open_report, cnn_classifier):
    page, scores = open_report(cnn_classifier.directory.path), cnn_classifier.metrics["validation"]
    assert f"finds {scores['balanced_accuracy']:.0%}" in page.inner_text("#verdict")
    page.click('#matrix button[data-label="1"][data-predicted="1"]')
    assert page.locator("#cell img").count() == scores["confusion"]["nine"]["nine"]
    assert page.locator("#cell img").first.evaluate("image => image.decode().then(() => image.naturalWidth)") == 8
    page.click("#cell button")
    assert not page.locator("#cell").is_visible()
    mistake_count = len((cnn_classifier.directory.path / "mistakes.csv").read_text().splitlines()) - 1
    assert page.locator("#mistakes img").count() == mistake_count


@pytest.mark.parametrize("fixture", ["cnn_classifier", "multilabel_classifier"])
def test_the_toggle_hides_the_heat_maps(open_report, request, fixture):
    page = open_report(request.getfixturevalue(fixture).directory.path)
    picture = page.locator("img.heatmap").first
    with_map = picture.screenshot()
    page.uncheck("#heatmap-toggle input")
    assert picture.screenshot() != with_map
    page.check("#heatmap-toggle input")
    assert picture.screenshot() == with_map


def test_each_label_has_its_curve_misses_and_false_alarms(open_report, multilabel_classifier, tmp_path):
    run = shutil.copytree(multilabel_classifier.directory.path, tmp_path / "run")
    classifier = tailwise.decide(run, min_recall={"odd": 0.999}, prior={"odd": 0.9, "loop": 1e-6}, goal="accuracy")
    page, scores = open_report(run), classifier.metrics["validation"]
    assert "multi-label" in page.inner_text("#task") and "Limit NOT met" in page.inner_text("#verdict")
    assert scores["classes"]["loop"]["missed"] > 4 and scores["classes"]["odd"]["false_alarms"] > 0
    for name, entry in scores["classes"].items():
        section = page.locator(".label", has=page.get_by_role("heading", name=name))
        assert f"{entry['average_precision']:.1%}" in section.inner_text() and section.locator("polyline").count() == 1
        for selector, key in (('[data-predicted="-1"]', "missed"), ('[data-label="-1"]', "false_alarms")):
            assert section.locator(f".gallery{selector} img").count() == min(4, entry[key])
    page.click('button[data-label="0"][data-predicted="-1"]')
    assert "loop, missed" in page.inner_text("#cell h3")
    captions = page.locator("#cell figcaption").all_inner_texts()
    probabilities = [int(caption.split()[1].partition("%")[0]) for caption in captions]
    assert len(probabilities) == min(48, scores["classes"]["loop"]["missed"]) and probabilities == sorted(probabilities)
    rows = parse_csv_rows((run / "mistakes.csv").read_text())
    assert all(row["label"] != row["predicted"] for row in rows) and "loop;odd" in {row["label"] for row in rows}
    page.set_content(classifier._repr_html_())
    assert "Mean average precision" in page.inner_text("div") and "Threshold" in page.inner_text("table")


def test_the_label_for_unknown_images_is_no_class(open_report, run, run_cli):
    result = run_cli("decide", run, "--unknown", "other", "--review-share", "0.5")
    assert result.status == 0 and "labelled other" in result.out
    page = open_report(run)
    assert page.locator(".classes tr").count() == 4 and "other (has" not in page.inner_text("#verdict")
    page.click('#matrix button[data-predicted="3"] >> nth=0')
    assert "predicted other" in page.inner_text("#cell h3") and page.locator("#cell img").count() > 0


def test_with_two_classes_names_stay_text(open_report, tmp_path):
    images, labels = load_digit_pairs(30, 10)
    options = {"normal": "ok", "max_missed": 0.1, "effort": "high"}
    classifier = tailwise.train((images, np.array(["ok", MARKUP_NAME])[labels]), tmp_path, **options, **LENET_OPTIONS)
    page = open_report(tmp_path)
    assert MARKUP_NAME in page.inner_text(".classes")
    assert page.locator("#trade-off svg").is_visible() and page.locator("#alpha circle").count() == 3
    page.click('#matrix button[data-label="0"] >> nth=0')
    assert MARKUP_NAME in page.inner_text("#cell h3")
    for html in (
        classifier._repr_html_(),
        classifier.evaluate((images, np.array(["ok", MARKUP_NAME])[labels]))._repr_html_(),
    ):
        page.set_content(html)
        assert MARKUP_NAME in page.inner_text("table") and page.locator("svg").count() == 2


def test_with_a_thousand_classes_it_stays_small(open_report, tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (2000, 16, 16, 3), np.uint8)
    tailwise.train((images, np.arange(2000) % 1000), tmp_path, model="lenet", epochs=1)
    assert (tmp_path / "report.html").stat().st_size < 10e6
    page = open_report(tmp_path)
    assert page.locator("#matrix tr").count() == 31 and page.locator(".classes tr").count() == 1001
    page.click("#pairs button >> nth=0")
    assert page.locator("#cell figure").count() > 0
