"""The server's Prometheus metrics."""

import time
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tailwise.evaluation.drift import Drift
from tailwise.inference.predictor import ImageResult


class ServerMetrics:
    """The metrics of one server, in a registry of its own."""

    def __init__(self, classes: list[str]) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def create_metric[Metric](kind: Callable[..., Metric], name: str, text: str, **options: object) -> Metric:
            return kind(name, text, namespace="tailwise", registry=registry, **options)

        self.requests = create_metric(Counter, "requests", "Requests to /predict.", labelnames=["status"])
        self.durations = create_metric(Histogram, "request_seconds", "Duration of successful requests to /predict.")
        self._images = create_metric(Counter, "images", "Images, by outcome.", labelnames=["outcome"])
        self._labels = create_metric(Counter, "labels", "Labels given. /summary has counts.", labelnames=["label"])
        self._batch_sizes = create_metric(Histogram, "batch_images", "Images in a batch.", buckets=(1, 2, 4, 16, 64))
        self._queue_length = create_metric(Gauge, "queued_images", "Images that are queued or being predicted.")
        self._upload_bytes = create_metric(Gauge, "upload_bytes", "Size of the requests in progress.")
        self._is_drift = create_metric(Gauge, "drift_detected", "1 if the latest images are unlike those of training.")
        self._p_value = create_metric(Gauge, "drift_p_value", "The p-value of that test.")
        for name in classes:  # A rate needs a series to exist before its first increment.
            self._labels.labels(name)

    def count_results(self, results: list[ImageResult]) -> None:
        """Count one batch."""
        self._batch_sizes.observe(len(results))
        for result in results:
            self._images.labels("error" if result.error else "review" if result.review_reason else "ok").inc()
            for name in result.labels:
                self._labels.labels(name).inc()

    def render_text(self, queue_length: int, upload_bytes: int, drift: Drift) -> bytes:
        """Return all metrics in Prometheus's text format."""
        self._queue_length.set(queue_length)
        self._upload_bytes.set(upload_bytes)
        self._is_drift.set(drift.detected)
        self._p_value.set(drift.p_value)
        return generate_latest(self._registry)


class RequestMetricsMiddleware:
    """Counts and times the requests to /predict."""

    def __init__(self, app: ASGIApp, metrics: ServerMetrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time = time.perf_counter()

        async def count_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.requests.labels(message["status"]).inc()
                if message["status"] == 200:
                    self._metrics.durations.observe(time.perf_counter() - start_time)
            await send(message)

        await self._app(scope, receive, count_and_send if scope.get("path") == "/predict" else send)
