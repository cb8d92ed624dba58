"""report.html, and the HTML that a notebook displays."""

from functools import cache
from typing import Any

import jinja2

from tailwise.artifacts.evaluator import Evaluator
from tailwise.artifacts.manifest import Manifest
from tailwise.report import charts, text
from tailwise.report.gallery import SHOWN_MISTAKE_COUNT, describe_image, list_gallery_records
from tailwise.report.mistakes import list_label_error_records
from tailwise.report.views.base import NO_CLASS
from tailwise.report.views.registry import VIEWS, get_scores_view

_MAX_TABLE_CLASSES = 2000


def render_report(evaluator: Evaluator, metrics: dict[str, Any], labelled: Evaluator) -> str:
    """Return report.html for a run's validation outputs and the content of its metrics.json.

    `labelled` holds the images to search for label errors.
    """
    manifest, scores, view = evaluator.manifest, metrics["validation"], VIEWS[evaluator.task.name]
    context: dict[str, Any] = {"manifest": manifest, "metrics": metrics, "scores": scores, "view": view}
    if scores:
        records = list_gallery_records(evaluator)
        context |= {
            "details": view.create_page_context(evaluator, scores),
            "trade_off": None if manifest.rule.normal_index is None else charts.create_trade_off_chart(evaluator),
            "class_indices": {name: index for index, name in enumerate(evaluator.classes)},
            "has_heatmaps": any(record["overlay"] for record in records),
            "gallery": {
                "classes": [name[:80] for name in evaluator.classes],
                "images": {
                    index: describe_image(evaluator.stored, index) for index in {record["image"] for record in records}
                },
                "decisions": records,
                "labelErrors": list_label_error_records(labelled),
                "maxCount": SHOWN_MISTAKE_COUNT,
                "noClass": NO_CLASS,
            },
        }
    return _create_environment().get_template("report.html").render(context)


def render_notebook_html(scores: dict[str, Any] | None, manifest: Manifest | None = None) -> str:
    """Return an HTML fragment with the tables and charts of `scores`."""
    view = VIEWS[manifest.task] if manifest else get_scores_view(scores or {})
    return _create_environment().get_template("notebook.html").render(scores=scores, manifest=manifest, view=view)


@cache
def _create_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tailwise.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals.update(text=text, charts=charts, max_table_classes=_MAX_TABLE_CLASSES, no_class=NO_CLASS)
    return environment
