"""The `serve` command."""

from typing import Annotated

from typer import Option

import tailwise
from tailwise.cli.options import RunArgument
from tailwise.cli.predictions import DeviceOption
from tailwise.utils.errors import InputError

_TOKEN_HELP = "The bearer token that clients must send. Prefer the variable TAILWISE_TOKEN, which `ps` does not show."


def serve_classifier(
    run: RunArgument,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Any other than a loopback address needs a token.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="0 selects a free port.")] = 8000,
    token: Annotated[str | None, Option(metavar="TEXT", envvar="TAILWISE_TOKEN", help=_TOKEN_HELP)] = None,
    device: DeviceOption = "cpu",
) -> None:
    """Answer POST /predict over HTTP, with a page to try images on, metrics, and a test for drift."""
    from tailwise.server.common import get_url, is_loopback_host, listen_on, run_server
    from tailwise.server.prediction_app import create_prediction_app

    if token is not None and not (token.isascii() and token.isprintable() and token.split() == [token]):
        raise InputError("--token or TAILWISE_TOKEN must be ASCII text, not empty and without spaces.")
    if not token and not is_loopback_host(host):
        raise InputError(
            f"--host {host!r} can be reached from other machines, so it needs a token. Set TAILWISE_TOKEN to a long "
            "random text, and send it in the header `Authorization: Bearer TOKEN`."
        )
    app = create_prediction_app(tailwise.load(run, device), token)
    with listen_on(host, port) as listener:
        print(f"Serving at {get_url(listener)}", flush=True)
        run_server(app, listener)
