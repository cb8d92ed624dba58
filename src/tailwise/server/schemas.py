"""The bodies of the prediction server, as its OpenAPI schema describes them."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from tailwise.evaluation.drift import Drift

UPLOAD_BODY: dict[str, Any] = {
    "required": True,
    "content": {
        "multipart/form-data": {
            "schema": {
                "type": "object",
                "required": ["file"],
                "properties": {
                    "file": {"type": "array", "minItems": 1, "items": {"type": "string", "format": "binary"}}
                },
            }
        }
    },
}


class _Entry(BaseModel):
    filename: str | None
    confidence: float | None = Field(description="The probability of the label, or of the least certain decision.")
    review: bool = Field(description="Whether a person should check the image.")
    probabilities: dict[str, float] = Field(description="By class name. Empty with an error.")
    error: str = Field(description="Why the file cannot be read, or empty.")
    novelty: float | None = Field(description="Larger is less like any known class.")
    review_reason: str
    fault_probability: float | None = Field(description="With a normal class: the probability of any other class.")
    heatmaps: dict[str, str] = Field({}, description="If requested: a PNG data URL for each predicted class.")


class LabelEntry(_Entry):
    """One file's prediction."""

    label: str | None


class LabelsEntry(_Entry):
    """One file's prediction, from a multi-label run."""

    labels: list[str] | None


ENTRY_MODELS: dict[str, Any] = {"label": LabelEntry, "labels": LabelsEntry}
"""By the task's `label_field`."""


class Health(BaseModel):
    """The server's state. A client without the server's token gets `status` alone."""

    status: Literal["ok"] = "ok"
    task: str | None = None
    classes: list[str] | None = None
    drift: Drift | None = None


class CountEstimate(BaseModel):
    """A class's number of images, with its 95% interval."""

    estimate: float
    low: int
    high: int


class Summary(BaseModel):
    """Counts and drift of the most recent readable images."""

    image_count: int
    classes: dict[str, CountEstimate]
    drift: Drift


class Error(BaseModel):
    """Why a request was refused."""

    detail: str


def describe_errors(descriptions: dict[int, str]) -> dict[int | str, dict[str, Any]]:
    """Return FastAPI's `responses` argument for errors with these statuses."""
    return {status: {"model": Error, "description": text} for status, text in descriptions.items()}
