"""The commands. Each imports its implementation only when it runs, which keeps `--help` fast."""

import errno
import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

import tailwise
from tailwise.cli import curation, predictions, serving
from tailwise.cli.options import DataArgument, JsonFlag, RunArgument, add_options
from tailwise.config.decision import DecisionConfig
from tailwise.config.reader import ReaderOptions
from tailwise.config.run import TrainOptions
from tailwise.utils.errors import InputError

app = Typer(
    help="Image classifiers for data in which some classes are rare. Start with: tailwise train DATA --out RUN",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
_INPUT_ERRNOS = (errno.ENOENT, errno.EACCES, errno.EISDIR, errno.ENOTDIR, errno.EEXIST, errno.EROFS, errno.ENAMETOOLONG)


def _import_display() -> Any:
    return import_module("tailwise.cli.display")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"tailwise {tailwise.__version__}")
        sys.exit()


@app.callback()
def _accept_global_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command("demo")
def run_demo(
    out: Annotated[Path, Option(metavar="RUN", help="The run directory to write.")] = Path("runs/demo"),
) -> None:
    """Train on long-tailed digits, with and without OLM. Needs no network."""
    from tailwise.api import demo

    _import_display().print_demo(*demo.run_demo(out))


@app.command("inspect")
@add_options(ReaderOptions)
def inspect_data(data: DataArgument, json: JsonFlag = False, **options: Any) -> None:
    """Show class sizes, unreadable files, duplicates, leaks and similar class names."""
    display = _import_display()
    (display.print_json if json else display.print_audit)(tailwise.inspect(data, **options))


@app.command("train")
@add_options(TrainOptions)
def train_classifier(
    data: DataArgument, out: Annotated[Path, Option(metavar="RUN", help="The run directory to write.")], **options: Any
) -> None:
    """Train a classifier, and write it with its scores and report to a run directory."""
    _import_display().print_training_result(tailwise.train(data, out, **options))


@app.command("evaluate")
@add_options(ReaderOptions)
def evaluate_classifier(run: RunArgument, data: DataArgument, json: JsonFlag = False, **options: Any) -> None:
    """Score a classifier on labelled images: on their test split, if they have splits."""
    display = _import_display()
    (display.print_json if json else display.print_scores)(tailwise.load(run).evaluate(data, **options))


app.command("predict")(predictions.predict_labels)


@app.command("decide")
@add_options(DecisionConfig)
def change_decision(run: RunArgument, **options: Any) -> None:
    """Change how labels are decided, with no training, and show the effect on the scores.

    An option that is not given keeps its value, except that a new goal or limit replaces all earlier limits.
    """
    classifier = tailwise.load(run)
    previous_scores = classifier.metrics.get("validation")
    _import_display().print_decision(previous_scores, tailwise.decide(classifier, **options) if options else classifier)


app.command("export")(predictions.export_model)


app.command("suggest")(curation.suggest_images)
app.command("review")(curation.review_images)
app.command("compare")(curation.compare_runs)
app.command("serve")(serving.serve_classifier)


@app.command("study")
def run_study(
    study: Annotated[
        str, Argument(metavar="NAME_OR_FILE.toml", help="paper, methods, cifar-lt, or a study file of your own.")
    ],
    out: Annotated[Path, Option(metavar="DIRECTORY", help="The results directory. Its finished runs are reused.")],
    data: Annotated[Path | None, Option(metavar="DIRECTORY", help="The directory of the study's data sets.")] = None,
    full: Annotated[bool, Option("--full", help="Use the study's full size, which is meant for a GPU.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only estimate the time.")] = False,
    workers: Annotated[int | None, Option(metavar="N", help="Worker processes. Default: one per GPU or core.")] = None,
) -> None:
    """Compare methods and values of alpha under one tuning budget, with intervals."""
    from tailwise.utils.terminal import is_main_process

    tailwise.run_study(study, out, data=data, full=full, dry_run=dry_run, workers=workers)
    if not dry_run and is_main_process():
        _import_display().print_lines(f"{(out / 'results.md').read_text('utf-8')}\nTables and plots are in {out}.")


@app.command("cache")
def show_cache(clear: Annotated[bool, Option("--clear", help="Delete every entry.")] = False) -> None:
    """Show the cache of decoded images and features. TAILWISE_CACHE_DIR and TAILWISE_CACHE_GB configure it."""
    from tailwise.data import cache
    from tailwise.utils.files import get_cache_directory

    if clear:
        cache.evict_entries(0)
    sizes = [status.st_size for status in cache.list_entries().values()]
    _import_display().print_lines(
        str(get_cache_directory()),
        f"{len(sizes):,} entries, {sum(sizes) / 1e6:,.1f} MB of at most {cache.get_size_limit() / 1e6:,.0f} MB",
    )


def main() -> None:
    """Run the command line. The exit status is 2 for invalid input, and 1 for any other failure."""
    # Transparent huge pages for PyTorch on Linux. Without them, page faults take a tenth of a CNN's training time.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    for stream in (sys.stdout, sys.stderr):  # The terminal's encoding may lack characters of a class name.
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="tailwise")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except ModuleNotFoundError as error:
        sys.exit(f"Error: this command needs {error.name}, which is not installed. Run `pip install .` in the clone.")
    except (InputError, OSError) as error:
        from tailwise.utils.terminal import escape_control_characters

        print(f"Error: {escape_control_characters(error)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) or error.errno in _INPUT_ERRNOS else 1)
