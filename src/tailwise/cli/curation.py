"""The commands of the labelling loop: `suggest`, `review` and `compare`."""

from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import tailwise
from tailwise.cli.options import DataArgument, JsonFlag, RunArgument, add_options
from tailwise.config.reader import ReaderOptions
from tailwise.utils.errors import InputError

_LABEL_OPTIONS = ("group", "label_column", "label_separator", "task", "merge", "ignore")
_PATHS_HELP = "Unlabelled image files, directories of images, or a table of them."
_MAX_LISTED_CHANGES = 20


@add_options(ReaderOptions, excluded=_LABEL_OPTIONS)
def suggest_images(
    run: RunArgument,
    paths: Annotated[list[Path], Argument(metavar="PATH...", help=_PATHS_HELP)],
    out: Annotated[Path, Option(metavar="FILE.csv", help="The table to write. Filled in, it is a corrections file.")],
    count: Annotated[int, Option(metavar="N", help="The number of images to suggest.")] = 50,
    classes: Annotated[
        list[str] | None, Option("--class", metavar="NAME", help="Look only for this class. May be repeated.")
    ] = None,
    **options: Any,
) -> None:
    """Choose the unlabelled images whose labels would help most: rare classes, unfamiliar images and close calls."""
    from tailwise.cli.display import print_lines
    from tailwise.curation.corrections import format_box_cells
    from tailwise.data.samples import Box
    from tailwise.utils.files import write_csv
    from tailwise.utils.outputs import protected_path

    classifier = tailwise.load(run)
    _check_suggestions_path(out)
    with protected_path(out) as temporary_path:
        suggestions = classifier.suggest_images(paths, count, classes=classes or (), **options)
        header = ["path", "suggested_label", "reason", "label", *Box._fields * any(row.box for row in suggestions)]
        rows = ([row.path, row.suggested_label, row.reason, "", *format_box_cells(row.box)] for row in suggestions)
        write_csv(temporary_path, [header, *rows])
    reasons = Counter(row.reason.partition(":")[0] for row in suggestions)
    print_lines(
        f"Wrote {len(suggestions):,} suggestions to {out}"
        + "".join(f"; {reason}: {number:,}" for reason, number in reasons.most_common())
        + ".",
        *["No other image is new and distinct."] * (len(suggestions) < count),
        "Fill in the column `label`, and give the file to `tailwise train --corrections`. Or use `tailwise review`.",
    )


@add_options(ReaderOptions, excluded=_LABEL_OPTIONS)
def review_images(
    run: RunArgument,
    paths: Annotated[list[Path] | None, Argument(metavar="[PATH...]", help=_PATHS_HELP)] = None,
    port: Annotated[int, Option(metavar="N", help="The port on localhost. 0 selects a free one.")] = 8765,
    corrections: Annotated[
        Path | None, Option(metavar="FILE.csv", help="Where decisions are kept. Default: corrections.csv in RUN.")
    ] = None,
    **options: Any,
) -> None:
    """Serve a page on localhost for labelling suggested images, fixing likely label errors, and retraining."""
    from tailwise.api.classifier import parse_reader_options
    from tailwise.cli.display import print_lines
    from tailwise.server.common import get_url, listen_on, run_server
    from tailwise.server.review.app import create_review_app
    from tailwise.server.review.session import ReviewSession

    classifier, reader_options = tailwise.load(run), parse_reader_options(options)
    with (
        listen_on("127.0.0.1", port) as listener,
        ReviewSession(classifier, paths or [], reader_options, corrections) as session,
    ):
        app = create_review_app(session)
        print_lines(f"Open {get_url(listener)} in a browser. Ctrl+C stops the server.")
        print_lines(f"Each decision is saved at once in {session.decisions.path}")
        run_server(app, listener)


@add_options(ReaderOptions)
def compare_runs(
    first: Annotated[Path, Argument(metavar="RUN", help="The earlier run.")],
    second: Annotated[Path, Argument(metavar="RUN", help="The run to compare with it.")],
    data: DataArgument,
    json: JsonFlag = False,
    **options: Any,
) -> None:
    """Score two runs on the same labelled images, and say whether the difference is more than noise."""
    from tailwise.cli.display import print_json

    (print_json if json else _print_comparison)(tailwise.compare(first, second, data, **options))


def _check_suggestions_path(path: Path) -> None:
    """Raise `InputError` unless `path` is free, or holds suggestions in which no label is filled in."""
    from tailwise.artifacts.run_directory import check_not_run_file
    from tailwise.curation.corrections import read_corrections

    check_not_run_file(path)
    if path.suffix.lower() != ".csv":
        raise InputError(f"--out must end in .csv, got {path}.")
    if not (path.is_file() and path.stat().st_size):
        return
    with suppress(InputError):
        if all("suggested_label" in row.other_cells and not row.label for row in read_corrections(path)):
            return
    raise InputError(f"--out {path} exists, and holds labels or something other than suggestions. Choose another name.")


def _print_comparison(comparison: dict[str, Any]) -> None:
    from tailwise.api.comparing import describe_comparison
    from tailwise.cli.display import print_lines, print_table
    from tailwise.data.findings import format_findings
    from tailwise.report.views.registry import VIEWS

    def format_cells(entry: dict[str, Any]) -> list[str]:
        difference = "{:+.1f} [{:+.1f}, {:+.1f}]".format(
            *(100 * value for value in (entry["difference"], *entry["interval"]))
        )
        verdict = "within noise" if entry["within_noise"] else "better" if entry["difference"] > 0 else "worse"
        return [f"{entry['first']:.1%}", f"{entry['second']:.1%}", difference, verdict]

    view, changed, columns = VIEWS[comparison["task"]], comparison["changed"], ["first", "second", "difference", ""]
    titles, (metric, metric_title) = (
        {"accuracy": "Accuracy", **view.score_titles},
        next(iter(view.class_score_titles.items())),
    )
    print_lines(f"First:  {comparison['runs'][0]}", f"Second: {comparison['runs'][1]}", "")
    rows = ([titles[name], *format_cells(entry)] for name, entry in comparison["scores"].items())
    print_table([f"{comparison['images']:,} images", *columns], rows)
    print_lines("")
    rows = (
        [name, f"{entry['support']:,}", *format_cells(entry[metric])] for name, entry in comparison["classes"].items()
    )
    print_table([f"{metric_title} by class", "images", *columns], rows)
    outcomes = Counter(row["outcome"] for row in changed)
    print_lines(
        "Brackets hold 95% intervals, so chance alone can mark one class in 20.",
        "",
        f"Changed labels: {len(changed):,}, of which {outcomes['better']:,} better and {outcomes['worse']:,} worse.",
        *(
            "  {path} ({label}): {first} -> {second}".format_map({key: text or "no label" for key, text in row.items()})
            for row in changed[:_MAX_LISTED_CHANGES]
        ),
        *["  --json lists all of them."] * (len(changed) > _MAX_LISTED_CHANGES),
        *format_findings(comparison["findings"]),
        "",
        describe_comparison(comparison),
    )
    if comparison["includes_overlap"]:
        print_lines("Every image is a training image of one of the runs, so this says nothing about new images.")
    elif comparison["overlap_images"]:
        print_lines(f"{comparison['overlap_images']:,} training images of one of the runs were left out.")
