"""Check that a run directory predicts the same labels on another kind of processor.

python benchmarks/other_cpu.py RUN IMAGES COMMAND...

COMMAND starts the other processor's Python: through ssh, or an emulator. It must see RUN and IMAGES at the same paths.
"""

import csv
import io
import subprocess
import sys


def run_prediction(python, run_directory, images):
    command = [*python, "-m", "tailwise", "predict", run_directory, images]
    output = subprocess.run(command, stdout=subprocess.PIPE, encoding="utf-8", check=True).stdout
    return list(csv.DictReader(io.StringIO(output)))


if __name__ == "__main__":
    run_directory, images, *remote_python = sys.argv[1:]
    pairs = list(
        zip(
            run_prediction([sys.executable], run_directory, images),
            run_prediction(remote_python, run_directory, images),
            strict=True,
        )
    )
    equal_count = sum(local["label"] == remote["label"] for local, remote in pairs)
    max_difference = max(
        abs(float(local[key]) - float(remote[key])) for local, remote in pairs for key in local if key[:2] == "p_"
    )
    print(f"{equal_count} of {len(pairs)} labels are the same; a probability differs by at most {max_difference:.2g}")
