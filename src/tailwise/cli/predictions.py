"""The `predict` and `export` commands."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import tailwise
from tailwise.cli.options import RunArgument, add_options
from tailwise.config.options import build_config
from tailwise.config.reader import ReaderOptions

DeviceOption = Annotated[str, Option("--device", metavar="DEVICE", help="cpu, cuda, cuda:1 or mps.")]


@add_options(ReaderOptions, excluded=("group", "label_column", "label_separator", "task", "merge", "ignore"))
def predict_labels(
    run: RunArgument,
    paths: Annotated[
        list[Path], Argument(metavar="PATH...", help="Image files, directories of images, or box tables.")
    ],
    out: Annotated[
        Path | None, Option(metavar="FILE.csv|FILE.xlsx", help="Where to write the rows. Default: standard output.")
    ] = None,
    heatmaps: Annotated[
        Path | None, Option(metavar="DIRECTORY", help="Write each image's heat maps, as pictures and as an array.")
    ] = None,
    summary: Annotated[
        Path | None, Option(metavar="FILE.json", help="Write each class's estimated count, and a test for drift.")
    ] = None,
    device: DeviceOption = "cpu",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace --out and --summary, with no backup.")] = False,
    resume: Annotated[bool, Option("--resume", help="Keep the rows that an earlier run wrote to --out.")] = False,
    **options: Any,
) -> None:
    """Label images. Each row has the path, the label or labels, a review mark and every class's probability."""
    from tailwise.cli.prediction_job import PredictionJob

    PredictionJob(
        classifier=tailwise.load(run, device),
        paths=paths,
        options=build_config(ReaderOptions, options),
        output_path=out,
        heatmap_directory=heatmaps,
        summary_path=summary,
        overwrite=overwrite,
        resume=resume,
    ).write_outputs()


def export_model(
    run: RunArgument,
    out: Annotated[Path, Option(metavar="FILE.onnx", help="The file to write.")],
    review: Annotated[bool, Option("--review", help="Add the review mark as a third output.")] = False,
) -> None:
    """Write one ONNX file, with resizing, calibration and the decision rule inside."""
    from tailwise.cli.display import print_lines

    classifier = tailwise.load(run)
    classifier.export(out, review=review)
    outputs = ", ".join(["probabilities", classifier.manifest.get_task().label_field, *["review"] * review])
    print_lines(f"Wrote {out}. Its input is uint8 RGB (batch, height, width, 3), and its outputs are: {outputs}.")
