"""Set up `.venv` with uv, then run the demo or every check: `python3 run.py demo|test`.

This script uses the standard library alone, so any recent Python 3 can start it. uv supplies the interpreter
named in `.python-version`.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
SCRIPTS_DIRECTORY = "Scripts" if os.name == "nt" else "bin"
COMMANDS = {
    "demo": ["tailwise demo"],
    "test": ["ruff check .", "ruff format --check .", "lint-imports", "mypy", "pytest -n auto --maxprocesses 4"],
}


def run_command(*arguments, **environment):
    """Run a command in the repository root, and exit with its status if it fails."""
    if status := subprocess.call([str(argument) for argument in arguments], cwd=ROOT, env=os.environ | environment):
        sys.exit(status)


def find_or_install_uv():
    """Return the path of uv. If it is not on PATH, install it from PyPI into `.uv`."""
    scripts = ROOT / ".uv" / SCRIPTS_DIRECTORY
    if uv := shutil.which("uv") or shutil.which("uv", path=scripts):
        return uv
    run_command(sys.executable, "-m", "venv", scripts.parent)
    run_command(scripts / "python", "-m", "pip", "install", "--quiet", "uv")
    return scripts / "uv"


def install_project(requirement):
    """Install `requirement` in editable mode into `.venv`, which is recreated if it has another Python version."""
    uv, version = find_or_install_uv(), (ROOT / ".python-version").read_text().strip()
    configuration = ROOT / ".venv" / "pyvenv.cfg"
    if not (configuration.exists() and f"= {version}" in configuration.read_text()):
        run_command(uv, "venv", "--quiet", "--clear", "--python", version)
    run_command(uv, "pip", "install", "--quiet", "--python", ROOT / ".venv", "--editable", requirement)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=COMMANDS)
    target = parser.parse_args().target
    print("Installing into .venv", flush=True)
    install_project(".[dev]" if target == "test" else ".")
    # The test models are too small to gain from a second thread, and many tests start a process that imports torch.
    environment = {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""} if target == "test" else {}
    for program, *options in map(str.split, COMMANDS[target]):
        run_command(ROOT / ".venv" / SCRIPTS_DIRECTORY / program, *options, **environment)
