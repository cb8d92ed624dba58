"""Reading multipart uploads into memory, within limits on their size, their total size and their duration."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from fastapi import HTTPException, Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import ClientDisconnect

MAX_REQUEST_BYTES = 64 * 2**20
MAX_BUFFERED_BYTES = 512 * 2**20
"""Of all requests in progress."""
MAX_PART_COUNT = 1000
UPLOAD_TIMEOUT_SECONDS = 60


@dataclass
class Upload:
    """One part of a multipart body."""

    name: bytes = b""
    filename: str | None = None
    content: bytearray = field(default_factory=bytearray)


def create_overload_error(limit: str) -> HTTPException:
    """Return the 503 error for a server at its `limit`."""
    return HTTPException(503, f"The server is at its limit of {limit}. Try again.", {"Retry-After": "1"})


class UploadReader:
    """Reads request bodies, and counts the bytes of those in progress."""

    def __init__(self) -> None:
        self.buffered_bytes = 0

    @asynccontextmanager
    async def read_files(self, request: Request) -> AsyncIterator[list[Upload]]:
        """Yield the parts named `file`. Their bytes count towards `MAX_BUFFERED_BYTES` until the block exits."""
        byte_count = 0
        try:
            self._check_size(length := int(request.headers.get("content-length", 0)), length)
            collector = _PartCollector(request.headers.get("content-type", ""))
            async with asyncio.timeout(UPLOAD_TIMEOUT_SECONDS):
                async for chunk in request.stream():
                    self._check_size(byte_count + len(chunk), len(chunk))
                    byte_count += len(chunk)
                    self.buffered_bytes += len(chunk)
                    collector.write_chunk(chunk)
            yield collector.get_files()
        except TimeoutError as error:
            raise HTTPException(408, f"The upload took more than {UPLOAD_TIMEOUT_SECONDS} s.") from error
        except (FormParserError, ClientDisconnect) as error:
            raise HTTPException(400, f"The multipart body is invalid: {str(error) or 'it is cut off'}.") from error
        finally:
            self.buffered_bytes -= byte_count

    def _check_size(self, request_bytes: int, added_bytes: int) -> None:
        if request_bytes > MAX_REQUEST_BYTES:
            raise HTTPException(413, f"The request is past the limit of {MAX_REQUEST_BYTES >> 20} MB.")
        if self.buffered_bytes + added_bytes > MAX_BUFFERED_BYTES:
            raise create_overload_error(f"{MAX_BUFFERED_BYTES >> 20} MB of uploads")


class _PartCollector:
    """Collects parts as bytes. Starlette's form parser would decode one without a filename as text."""

    def __init__(self, content_type: str) -> None:
        media_type, parameters = parse_options_header(content_type)
        if media_type.lower() != b"multipart/form-data" or not parameters.get(b"boundary"):
            raise HTTPException(415, f"Content-Type must be multipart/form-data with a boundary, got {content_type!r}.")
        # The callbacks do not refer to `self`: a reference cycle would keep the uploads until a garbage collection.
        parts, header_name, header_value, ends = list[Upload](), bytearray(), bytearray(), list[bool]()

        def begin_part() -> None:
            if len(parts) == MAX_PART_COUNT:
                raise HTTPException(413, f"The request is past the limit of {MAX_PART_COUNT:,} parts.")
            parts.append(Upload())

        def end_header() -> None:
            if header_name.lower() == b"content-disposition":
                options = parse_options_header(bytes(header_value))[1]
                parts[-1].name = options.get(b"name", b"")
                parts[-1].filename = options.get(b"filename", b"").decode(errors="replace") or None
            header_name.clear()
            header_value.clear()

        callbacks: Any = {
            "on_part_begin": begin_part,
            "on_header_field": lambda data, start, end: header_name.extend(data[start:end]),
            "on_header_value": lambda data, start, end: header_value.extend(data[start:end]),
            "on_header_end": end_header,
            "on_part_data": lambda data, start, end: parts[-1].content.extend(data[start:end]),
            "on_end": lambda: ends.append(True),
        }
        self._parts, self._ends = parts, ends
        self.write_chunk = MultipartParser(parameters[b"boundary"], callbacks).write

    def get_files(self) -> list[Upload]:
        if not self._ends:
            raise FormParserError("it has no closing boundary")
        if not (files := [part for part in self._parts if part.name == b"file"]):
            raise HTTPException(400, "The request has no part named `file`.")
        return files
