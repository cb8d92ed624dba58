"""`tailwise serve`, through real clients on loopback."""

import base64
import http.client
import io
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import httpx
import numpy as np
import pytest
import schemathesis
import uvicorn
from helpers import ROOT, load_digit_images, load_photo
from hypothesis import HealthCheck, given, settings
from PIL import Image
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

import tailwise
from tailwise.server import prediction_app, uploads
from tailwise.server.common import get_url, listen_on

IMAGES = np.concatenate([load_digit_images(digit, 20, 130) for digit in (3, 8, 9)])
MULTIPART_TYPE = "multipart/form-data; boundary=BOUNDARY"


def encode_png(image):
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def post_files(client, *contents, **options):
    return client.post("/predict", files=[("file", ("a.png", content)) for content in contents], **options)


def encode_part(content):
    """A part without a filename."""
    return b'--BOUNDARY\r\nContent-Disposition: form-data; name="file"\r\n\r\n%b\r\n--BOUNDARY--\r\n' % content


def start_upload(url, byte_count):
    """Send the headers of a request, and none of its body."""
    connection = http.client.HTTPConnection(urlsplit(str(url)).netloc, timeout=60)
    connection.request("POST", "/predict", headers={"Content-Type": MULTIPART_TYPE, "Content-Length": byte_count})
    return closing(connection)


def read_metrics(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def wait_until(is_done):
    assert any(is_done() or threading.Event().wait(0.01) for _ in range(3000))


@contextmanager
def open_client(classifier, token=None):
    """Run the server on a thread, and yield a client for it."""
    app = prediction_app.create_prediction_app(classifier, token)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with listen_on("127.0.0.1", 0) as listener, httpx.Client(base_url=get_url(listener), timeout=60) as client:
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            yield client
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def client(cnn_classifier):
    with open_client(cnn_classifier) as client:
        yield client


@pytest.mark.parametrize("name", ["multiclass", "multilabel", "format-1", "format-2"])
def test_concurrent_requests_get_the_answers_of_predict(name, cnn_classifier, multilabel_classifier):
    trained = {"multiclass": cnn_classifier, "multilabel": multilabel_classifier}
    classifier = trained.get(name) or tailwise.load(ROOT / "tests" / "runs" / name)
    with open_client(classifier) as client, ThreadPoolExecutor(16) as pool:
        entries = list(pool.map(lambda image: post_files(client, encode_png(image)).json()[0], IMAGES))
        summary, metrics = client.get("/summary").json(), read_metrics(client)
    assert [entry["labels" if name == "multilabel" else "label"] for entry in entries] == classifier.predict(IMAGES)
    for entry, expected in zip(entries, classifier.predictions(IMAGES), strict=True):
        assert list(entry["probabilities"]) == classifier.classes
        assert list(entry["probabilities"].values()) == pytest.approx(expected.probabilities, abs=1e-5)
        assert entry["confidence"] == pytest.approx(expected.confidence, abs=1e-5)
        assert (entry["review"], entry["error"]) == (expected.review, "")
    for label, counts in classifier.summarize_batch(IMAGES)["classes"].items():
        assert summary["classes"][label]["estimate"] == pytest.approx(counts["estimate"], abs=0.02)
    assert metrics["tailwise_requests_total", "200"] == metrics["tailwise_batch_images_sum",] == 60


def test_a_bad_file_costs_one_entry_and_a_bad_body_is_refused(client, cnn_classifier):
    png, oversized = encode_png(IMAGES[0]), b"P5 13000 13000 255 "
    with pytest.warns(Image.DecompressionBombWarning):
        entries = post_files(client, png, b"", png[:60], oversized, png).json()
        assert post_files(client, oversized).status_code == 413
    assert [(bool(entry["label"]), bool(entry["error"])) for entry in entries] == [(1, 0), *[(0, 1)] * 3, (1, 0)]
    headers, body = {"Content-Type": MULTIPART_TYPE}, encode_part(png)
    assert client.post("/predict", content=body, headers=headers).json()[0]["label"] == entries[0]["label"]
    for invalid_body in (body[:-20], b"text", body.replace(b'"file"', b'"image"')):
        assert client.post("/predict", content=invalid_body, headers=headers).status_code == 400
    assert client.post("/predict", content=png).status_code == 415


def test_uploads_past_a_limit_are_refused_without_being_read(client, monkeypatch):
    with start_upload(client.base_url, uploads.MAX_REQUEST_BYTES + 1) as connection:
        assert connection.getresponse().status == 413
    assert post_files(client, *[b"x"] * (uploads.MAX_PART_COUNT + 1)).status_code == 413
    assert post_files(client, *[b"x"] * 17, params={"heatmaps": True}).status_code == 413
    monkeypatch.setattr(uploads, "MAX_REQUEST_BYTES", 5000)
    monkeypatch.setattr(uploads, "MAX_BUFFERED_BYTES", 6000)
    chunks = iter([encode_part(bytes(5000))])
    assert client.post("/predict", content=chunks, headers={"Content-Type": MULTIPART_TYPE}).status_code == 413
    with start_upload(client.base_url, 5000) as connection:
        connection.send(encode_part(bytes(4000))[:4000])
        wait_until(lambda: read_metrics(client)["tailwise_upload_bytes",] == 4000)
        assert post_files(client, bytes(3000)).status_code == 503
    wait_until(lambda: post_files(client, bytes(3000)).status_code == 200)
    monkeypatch.setattr(uploads, "UPLOAD_TIMEOUT_SECONDS", 0.01)
    with start_upload(client.base_url, 5000) as connection:
        assert connection.getresponse().status == 408


def test_a_full_queue_refuses_new_requests_and_answers_the_rest_in_batches(run, monkeypatch):
    classifier, is_released = tailwise.load(run), threading.Event()
    predict_batch = classifier.predictor.predict_batch
    monkeypatch.setattr(prediction_app, "MAX_QUEUED_IMAGES", 12)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    with open_client(classifier) as client, ThreadPoolExecutor(12) as pool:
        classifier.predictor.predict_batch = lambda *sources, **options: (
            is_released.wait(60) and predict_batch(*sources, **options)
        )
        futures = [pool.submit(post_files, client, encode_png(image)) for image in IMAGES[::5]]
        wait_until(lambda: read_metrics(client)["tailwise_queued_images",] == 12)
        response = post_files(client, b"")
        assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
        assert client.get("/health").json()["status"] == "ok"
        is_released.set()
        assert [future.result().json()[0]["label"] for future in futures] == classifier.predict(IMAGES[::5])
        assert read_metrics(client)["tailwise_batch_images_count",] <= 6


def test_drift_is_reported_and_ends(client):
    post_files(client, *map(encode_png, IMAGES // 3))
    assert "darker" in client.get("/health").json()["drift"]["reason"]
    assert read_metrics(client)["tailwise_drift_detected",] == 1
    clean_images = np.concatenate([load_digit_images(digit, 100) for digit in (3, 8)])
    post_files(client, *map(encode_png, clean_images))
    assert not client.get("/health").json()["drift"]["detected"]
    assert client.get("/summary", params={"last": 1000}).json()["image_count"] == 260


def test_other_sites_are_refused_and_no_page_loads_from_a_network(client):
    assert client.get("/health", headers={"Host": "photos.example"}).status_code == 403
    assert post_files(client, b"", headers={"Origin": "http://photos.example"}).status_code == 403
    assert client.get("/docs").status_code == client.get("/redoc").status_code == 404
    assert "default-src 'self'" in client.get("/").headers["Content-Security-Policy"]


def test_a_public_host_needs_a_token_before_anything_is_bound(run, run_cli, monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("A socket was bound."))
    monkeypatch.setenv("TAILWISE_TOKEN", "")
    for host in ("0.0.0.0", "::", "", "photos.example"):
        result = run_cli("serve", run, "--host", host)
        assert result.status == 2 and "TAILWISE_TOKEN" in result.err


def test_a_token_guards_everything_about_the_model(cnn_classifier):
    with open_client(cnn_classifier, "s3cret") as client:
        for value in (b"", b"Bearer s3cre", b"Basic s3cret", b"Bearer \xe9"):
            headers = {"Authorization": value}
            responses = [client.get(path, headers=headers) for path in ("/metrics", "/summary")]
            assert {response.status_code for response in [*responses, post_files(client, b"", headers=headers)]} == {
                401
            }
            assert client.get("/health", headers=headers).json() == {"status": "ok"}
        assert post_files(client, b"", headers={"Authorization": "Bearer s3cret"}).status_code == 200


@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGTERM")
def test_sigterm_finishes_the_requests_in_progress(run, run_cli):
    command, body = [sys.executable, "-m", "tailwise", "serve", run, "--port", "0"], encode_part(encode_png(IMAGES[0]))
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            address = urlsplit(url).hostname, urlsplit(url).port
            assert address[0] == "127.0.0.1" and "Cannot listen" in run_cli("serve", run, "--port", address[1]).err
            with start_upload(url, len(body)) as connection, start_upload(url, 0) as idle_connection:
                assert idle_connection.getresponse().read()
                process.send_signal(signal.SIGTERM)
                assert idle_connection.sock.recv(1) == b""  # The shutdown has begun.
                connection.send(body)
                assert json.loads(connection.getresponse().read())[0]["label"] == "three"
            assert process.wait(60) == 0
        finally:
            process.kill()


@pytest.mark.parametrize("token", [None, "s3cret"])
def test_responses_follow_the_openapi_schema(cnn_classifier, multilabel_classifier, token):
    with open_client(multilabel_classifier if token else cnn_classifier, token) as client:
        client.headers["Authorization"] = f"Bearer {token}"
        schema = schemathesis.openapi.from_url(str(client.base_url.join("/openapi.json")))
        response = post_files(client, encode_png(IMAGES[0]), b"", params={"heatmaps": True})
        response.request.read()
        assert response.status_code == 200
        schema["/predict"]["POST"].validate_response(response)

        @settings(max_examples=20, suppress_health_check=list(HealthCheck))
        @given(schema.as_strategy())
        def check_case(case):
            case.call_and_validate(headers={"Authorization": f"Bearer {token}"} if token else {})

        check_case()


def test_the_page_shows_a_dropped_image(browser, multilabel_classifier):
    name, photo = "<img src=x onerror=alert(1)>.png", load_photo()
    with open_client(multilabel_classifier, "s3cret") as client, browser.new_page() as page:
        page.set_viewport_size({"width": 375, "height": 700})
        url, problems = str(client.base_url), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: "Security Policy" in message.text and problems.append(message.text))
        page.on("request", lambda request: request.url.startswith((url, "data:")) or problems.append(request.url))
        page.goto(url)
        page.get_by_label("Token").fill("s3cret")
        page.locator("#files").set_input_files({"name": "a.txt", "mimeType": "text/plain", "buffer": b"text"})
        expect(page.locator("article .error")).to_contain_text("not an image")
        transfer = page.evaluate_handle(
            """([name, text]) => {
                const transfer = new DataTransfer();
                transfer.items.add(new File([Uint8Array.from(atob(text), (item) => item.charCodeAt(0))], name));
                return transfer;
            }""",
            [name, base64.b64encode(encode_png(photo)).decode()],
        )
        page.dispatch_event("#drop-zone", "drop", {"dataTransfer": transfer})
        article, (expected,) = page.locator("article").first, multilabel_classifier.predictions(photo)
        expect(article.locator("h2")).to_have_text(", ".join(expected.labels) or "No label")
        expect(article.locator(".filename")).to_have_text(name)
        expect(article.locator("tr").first).to_contain_text(f"{100 * expected.probabilities.max():.1f}%")
        expect(article.locator("img").first).to_have_js_property("naturalWidth", 224)
        assert page.evaluate("document.documentElement.scrollWidth") <= 375 and not problems
