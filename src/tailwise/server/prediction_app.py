"""The app of `tailwise serve`."""

import base64
import json
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import FileResponse, PlainTextResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from tailwise.api.classifier import Classifier
from tailwise.api.summarizing import create_summarizer
from tailwise.data.inputs import PredictionInput
from tailwise.inference.heatmap_files import render_heatmaps
from tailwise.inference.predictor import ImageResult
from tailwise.server import schemas, uploads
from tailwise.server.batching import BatchQueue
from tailwise.server.common import create_app
from tailwise.server.metrics import RequestMetricsMiddleware, ServerMetrics
from tailwise.server.monitor import DRIFT_WINDOW_SIZE, Monitor
from tailwise.utils.limits import MAX_PIXELS

MAX_QUEUED_IMAGES = 256
MAX_HEATMAP_FILES = 16
_STATIC_DIRECTORY = Path(__file__).with_name("static")
_COPIED_FIELDS = ("confidence", "review", "error", "novelty", "review_reason", "fault_probability")
_ACCESS_ERRORS = {401: "The token is missing or wrong.", 403: "The request comes from another web site."}
_PREDICT_ERRORS = {
    400: "The body is invalid, or has no part named `file`.",
    408: f"The upload took more than {uploads.UPLOAD_TIMEOUT_SECONDS} s.",
    413: f"The request has more than {uploads.MAX_REQUEST_BYTES >> 20} MB or {uploads.MAX_PART_COUNT:,} parts "
    f"({MAX_HEATMAP_FILES} files with heat maps), or each of its images has more than {MAX_PIXELS:,} pixels.",
    415: "The body is not multipart/form-data.",
    503: f"{MAX_QUEUED_IMAGES} images or {uploads.MAX_BUFFERED_BYTES >> 20} MB are waiting already.",
}

type _Entry = dict[str, Any]


class _Job(NamedTuple):
    upload: uploads.Upload
    with_heatmaps: bool


def create_prediction_app(classifier: Classifier, token: str | None = None) -> FastAPI:
    """Return the app. Without a `token`, it answers local clients alone."""
    for precision in ("fast", "exact"):  # Loads the graphs, so that a damaged run fails before the first request.
        classifier.predictor.predict_batch([np.zeros((8, 8, 3), np.uint8)], precision)
    monitor, metrics = Monitor(create_summarizer(classifier)), ServerMetrics(classifier.classes)
    queue = BatchQueue(partial(_process_batch, classifier, monitor, metrics), classifier.predictor.batch_size)
    reader = uploads.UploadReader()

    @asynccontextmanager
    async def run_queue(app: FastAPI) -> AsyncIterator[None]:
        queue.start_threads()
        yield
        queue.stop_threads()

    def is_authorized(request: Request) -> bool:
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        return not token or (
            scheme.lower() == "bearer" and secrets.compare_digest(credentials.encode(), token.encode())
        )

    async def check_token(request: Request) -> None:
        if not is_authorized(request):
            raise HTTPException(401, "Send the header `Authorization: Bearer TOKEN`.", {"WWW-Authenticate": "Bearer"})

    def check_queue_length() -> None:
        if queue.pending_count >= MAX_QUEUED_IMAGES:
            raise uploads.create_overload_error(f"{MAX_QUEUED_IMAGES} queued images")

    app = create_app(
        "Tailwise",
        _STATIC_DIRECTORY,
        is_local=not token,
        lifespan=run_queue,
        responses=schemas.describe_errors(_ACCESS_ERRORS),
    )
    app.add_middleware(RequestMetricsMiddleware, metrics=metrics)
    # HTTPBearer only declares the scheme in the OpenAPI schema.
    guards = [Depends(HTTPBearer(auto_error=False)), Depends(check_token)] if token else []

    @app.post(
        "/predict",
        dependencies=guards,
        response_model=list[schemas.ENTRY_MODELS[classifier.manifest.get_task().label_field]],  # type: ignore[misc]
        responses=schemas.describe_errors(_PREDICT_ERRORS),
        openapi_extra={"requestBody": schemas.UPLOAD_BODY},
    )
    async def predict_labels(request: Request, heatmaps: bool = False) -> Response:
        """Return one entry for each part named `file`, in order. A file that cannot be read has an `error`."""
        check_queue_length()
        async with reader.read_files(request) as files:
            if heatmaps and len(files) > MAX_HEATMAP_FILES:
                raise HTTPException(413, f"heatmaps=true takes at most {MAX_HEATMAP_FILES} files, got {len(files)}.")
            check_queue_length()
            entries = await queue.submit_items([_Job(file, heatmaps) for file in files], is_batchable=not heatmaps)
        if all("past the limit" in entry["error"] for entry in entries):
            raise HTTPException(413, f"The image is too large: {entries[0]['error']}.")
        return Response(json.dumps(entries), media_type="application/json")

    @app.get("/summary", dependencies=guards, response_model=schemas.Summary)
    def get_summary(last: Annotated[int, Query(ge=1, le=monitor.max_window_size)] = DRIFT_WINDOW_SIZE) -> Any:
        """Estimate each class's count among the `last` readable images, and test them for drift."""
        return monitor.create_summary(last)

    @app.get("/health", response_model_exclude_none=True)
    def get_health(request: Request) -> schemas.Health:
        """Answer while the server runs. `drift` is that of the last 200 readable images."""
        if not is_authorized(request):
            return schemas.Health()
        return schemas.Health(task=classifier.task, classes=classifier.classes, drift=monitor.detect_drift())

    @app.get("/metrics", dependencies=guards, response_class=PlainTextResponse)
    def get_metrics() -> Response:
        """Return Prometheus metrics."""
        text = metrics.render_text(queue.pending_count, reader.buffered_bytes, monitor.detect_drift())
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/", include_in_schema=False)
    def get_page() -> FileResponse:
        return FileResponse(_STATIC_DIRECTORY / "index.html")

    return app


def _process_batch(classifier: Classifier, monitor: Monitor, metrics: ServerMetrics, jobs: list[_Job]) -> list[_Entry]:
    """Predict the jobs, which either all or none ask for heat maps, and return their entries."""
    sources = [memoryview(job.upload.content) for job in jobs]
    results = classifier.predictor.predict_batch(sources, with_heatmaps=jobs[0].with_heatmaps)
    entries = [
        _create_entry(classifier, PredictionInput(job.upload.filename, source), result)
        for job, source, result in zip(jobs, sources, results, strict=True)
    ]
    monitor.add_results([result for result in results if not result.error])
    metrics.count_results(results)
    return entries


def _create_entry(classifier: Classifier, item: PredictionInput, result: ImageResult) -> _Entry:
    prediction, task = classifier.create_prediction(item, result), classifier.manifest.get_task()
    entry = {"filename": item.path, task.label_field: None if result.error else task.format_labels(result.labels)}
    entry["probabilities"] = dict(zip(classifier.manifest.classes, result.probabilities.tolist(), strict=False))
    entry |= {name: getattr(prediction, name) for name in _COPIED_FIELDS}
    if result.heatmaps is not None:
        pictures = render_heatmaps(classifier.manifest, item.source, result).items()
        entry["heatmaps"] = {name: f"data:image/png;base64,{base64.b64encode(png).decode()}" for name, png in pictures}
    return entry
