"""The HTTP routes of the review page. Images are named by identifiers, so no request can name a file."""

import json
from pathlib import Path
from typing import Annotated, Any

from fastapi import Body, FastAPI, HTTPException, Request
from fastapi.responses import FileResponse, Response
from pydantic import StringConstraints

from tailwise.server.common import create_app
from tailwise.server.review.images import LARGE_SIDES, THUMBNAIL_SIDES, ReviewImage
from tailwise.server.review.session import ReviewSession
from tailwise.utils.errors import InputError

_STATIC_DIRECTORY = Path(__file__).with_name("static")

type _Label = Annotated[str, StringConstraints(max_length=10_000, pattern=r"^[^\x00-\x1f]*$")]


def create_review_app(session: ReviewSession) -> FastAPI:
    """Return the app that serves the page for `session`."""
    app = create_app("Tailwise review", _STATIC_DIRECTORY, openapi_url=None)

    def find_image(identifier: str) -> ReviewImage:
        try:
            return session.get_image(identifier)
        except KeyError:
            raise HTTPException(404, "This image is not in the list. Reload the page.") from None

    @app.exception_handler(InputError)
    @app.exception_handler(OSError)
    def report_error(_: Request, error: Exception) -> Response:
        return _create_json_response({"detail": str(error)}, 400 if isinstance(error, InputError) else 500)

    @app.get("/")
    def get_page() -> Response:
        return FileResponse(_STATIC_DIRECTORY / "index.html")

    @app.get("/api/status")
    def get_status() -> Response:
        return _create_json_response(session.get_status())

    @app.get("/api/images")
    def list_images() -> Response:
        return _create_json_response(session.list_images())

    @app.get("/api/images/{identifier}")
    def describe_image(identifier: str) -> Response:
        return _create_json_response(session.run.describe_image(find_image(identifier)))

    @app.get("/api/images/{identifier}/picture")
    def get_picture(identifier: str, large: bool = False) -> Response:
        side_range = LARGE_SIDES if large else THUMBNAIL_SIDES
        return _create_jpeg_response(session.run.render_picture(find_image(identifier), side_range))

    @app.get("/api/images/{identifier}/heatmap")
    def get_heatmap(identifier: str, label: str) -> Response:
        return _create_jpeg_response(session.run.render_heatmap(find_image(identifier), label))

    @app.post("/api/decisions", status_code=204)
    def save_decisions(labels: Annotated[dict[str, _Label | None], Body()]) -> None:
        for identifier in labels:
            find_image(identifier)
        session.save_decisions(labels)

    app.post("/api/retraining", status_code=204)(session.start_retraining)
    app.delete("/api/retraining", status_code=204)(session.stop_retraining)
    return app


def _create_json_response(content: Any, status_code: int = 200) -> Response:
    """Encode as ASCII, which also takes undecodable file names, and skip FastAPI's slow conversion of long lists."""
    return Response(json.dumps(content), status_code, {"cache-control": "no-store"}, "application/json")


def _create_jpeg_response(content: bytes | None) -> Response:
    if content is None:
        raise HTTPException(404, "The image cannot be read.")
    return Response(content, headers={"cache-control": "private, max-age=300"}, media_type="image/jpeg")
