"""What every Tailwise server shares: the socket, uvicorn, and the checks that keep other web sites out."""

import ipaddress
import signal
import socket
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI
from starlette.datastructures import URL, Headers
from starlette.responses import JSONResponse
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tailwise import __version__
from tailwise.utils.errors import InputError

_BACKLOG = 2048
_KEEP_ALIVE_SECONDS = 75
"""Longer than that of common clients and proxies, so that the server never closes a connection that they reuse."""
_SECURITY_HEADERS = [
    (b"content-security-policy", b"default-src 'self'; img-src 'self' data: blob:; frame-ancestors 'none'"),
    (b"x-content-type-options", b"nosniff"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"referrer-policy", b"same-origin"),
]


def create_app(title: str, static_directory: Path, *, is_local: bool = True, **options: Any) -> FastAPI:
    """Return an app that serves `static_directory` at /static and the common stylesheet at /shared/page.css.

    With `is_local`, it answers only requests that name a loopback host and come from its own pages or from no page.
    FastAPI's documentation pages are off, because they load scripts from a CDN, and so is its telemetry.
    """
    telemetry: Any = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)
    app = FastAPI(title=title, version=__version__, docs_url=None, redoc_url=None, telemetry=telemetry, **options)
    app.mount("/static", StaticFiles(directory=static_directory))
    app.mount("/shared", StaticFiles(directory=Path(__file__).with_name("shared")))
    app.add_middleware(SecurityMiddleware, is_local=is_local)
    return app


class SecurityMiddleware:
    """Adds security headers. With `is_local`, refuses DNS rebinding and cross-site requests."""

    def __init__(self, app: ASGIApp, is_local: bool) -> None:
        self._app, self._is_local = app, is_local

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_SECURITY_HEADERS]
            await send(message)

        problem = scope["type"] == "http" and self._is_local and _find_foreign_header(Headers(scope=scope))
        app = JSONResponse({"detail": problem}, 403) if problem else self._app
        await app(scope, receive, send_with_headers)


def is_loopback_host(host: str) -> bool:
    """Return whether `host` is localhost or a loopback address. No name is resolved."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def listen_on(host: str, port: int) -> socket.socket:
    """Return a listening socket. Port 0 selects a free one."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, OverflowError, TypeError) as error:
        raise InputError(f"Cannot listen on host {host!r}, port {port}: {error}.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # Else a body can wait 40 ms behind its headers.
    return listener


def get_url(listener: socket.socket) -> str:
    """Return the address of a listening socket."""
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def run_server(app: ASGIApp, listener: socket.socket) -> None:
    """Serve until SIGTERM or SIGINT, finish the requests in progress, and return."""
    config = uvicorn.Config(
        app, log_level="error", access_log=False, ws="none", backlog=_BACKLOG, timeout_keep_alive=_KEEP_ALIVE_SECONDS
    )
    server = uvicorn.Server(config)
    # uvicorn raises the signal again after its shutdown, which by default would kill the process.
    handlers = {number: signal.signal(number, server.handle_exit) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        server.run([listener])
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _find_foreign_header(headers: Headers) -> str | None:
    """Return a message if the Host is not a loopback one, or the Origin is not that Host."""
    host, origin = headers.get("host", "localhost"), headers.get("origin")
    try:
        is_local_host = is_loopback_host(URL(f"//{host}").hostname or "")
    except ValueError:
        is_local_host = False
    if not is_local_host:
        return f"The Host header must be localhost or a loopback address, got {host!r}."
    if origin not in (None, f"http://{host}"):
        return f"Requests from other web sites are refused, got the Origin {origin!r}."
    return None
