"""uvicorn's HTTP/1.1 protocol, with the deadlines and bounds that it lacks below the app."""

import asyncio
from typing import Any, ClassVar

import httptools
import orjson
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from service.errors import LimitExceededError, LrnError, MalformedRequestError, UploadTimeoutError
from service.server.link import EXTENSION, Link
from service.server.problems import problem, title
from service.wire import PROBLEM

MAX_HEADER_BYTES = 128 << 10


class Connection(HttpToolsProtocol):
    header_timeout: ClassVar[float]
    download_timeout: ClassVar[float]

    lost = False
    _timer: asyncio.TimerHandle | None = None
    _framing_bytes = 0  # received since the last byte of a body
    _in_headers = False
    _link: Link | None = None
    _head_without_upgrade: bytes | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_headers()

    def connection_lost(self, exc: Exception | None) -> None:
        self.lost = True
        self._link = None  # it refers back to us
        self._cancel_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._framing_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self._refuse(MalformedRequestError("the request is not valid HTTP/1.1"))
        except httptools.HttpParserUpgrade as upgrade:
            self._ignore_upgrade(data[upgrade.args[0] :])
        if self._framing_bytes > MAX_HEADER_BYTES and not self._answering():
            self._refuse(LimitExceededError(f"headers: expected at most {MAX_HEADER_BYTES} bytes"))
        elif self._framing_bytes > 8 * MAX_HEADER_BYTES:  # endless trailers or chunk extensions
            self.transport.abort()
        elif self._timer is None and not self._answering():
            self._await_headers()

    def _ignore_upgrade(self, rest: bytes) -> None:
        """The parser drops the body after `Upgrade: h2c`, which Java's client sends by default."""
        head, self._head_without_upgrade = self._head_without_upgrade, None
        if head is None:
            self._refuse(MalformedRequestError("the request is not valid HTTP/1.1"))
            return
        self.parser = httptools.HttpRequestParser(self)
        self._framing_bytes = 0
        self.flow.pause_reading()
        self.loop.call_soon(self._feed_again, head + rest)

    def _feed_again(self, data: bytes) -> None:
        if not self.lost:
            self.flow.resume_reading()
            self.data_received(data)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._in_headers = True

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            if (method := self.parser.get_method()) != b"CONNECT":
                kept = [b"%s: %s\r\n" % field for field in self.headers if field[0] != b"upgrade"]
                start = b"%s %s HTTP/1.1\r\n" % (method, self.url)
                self._head_without_upgrade = b"".join([start, *kept, b"\r\n"])
            return
        self._in_headers = False
        self._framing_bytes = 0
        self._cancel_timer()
        super().on_headers_complete()
        self._link = Link(self, self.cycle)
        self.scope["extensions"] = {EXTENSION: {"link": self._link}}

    def on_body(self, body: bytes) -> None:
        self._framing_bytes = 0
        if self._link is None or (body := self._link.absorb(body)):
            super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._in_headers:
            super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if not self.lost and self.transport.get_write_buffer_size() and not self._answering():
            self._cancel_timer()
            self._timer = self.loop.call_later(self.download_timeout, self._flush_expired)

    def _answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _await_headers(self) -> None:
        self._timer = self.loop.call_later(self.header_timeout, self._headers_expired)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _headers_expired(self) -> None:
        if self._in_headers:
            self._refuse(UploadTimeoutError(f"the headers took over {self.header_timeout:g} s"))
        else:
            self.transport.abort()

    def _flush_expired(self) -> None:
        self._timer = None
        if self.transport.get_write_buffer_size() or self._in_headers:
            self.transport.abort()

    def _refuse(self, error: LrnError) -> None:
        if self.transport.is_closing():
            return
        if not (self._answering() and self.cycle.response_started):
            body = orjson.dumps(problem(error))
            head = (
                f"HTTP/1.1 {error.status} {title(error.status)}\r\n"
                f"content-type: {PROBLEM}\r\n"
                f"content-length: {len(body)}\r\nconnection: close\r\n\r\n"
            )
            self.transport.write(head.encode() + body)
        self.hang_up()

    def hang_up(self) -> None:
        """Close now, even on a peer that does not read."""
        self.lost = True
        if self.cycle is not None:
            self.cycle.disconnected = True
        if self.parser is None:  # already closed
            return
        if self.transport.get_write_buffer_size():
            self.transport.abort()
        else:
            self.transport.close()


def with_deadlines(header_timeout: float, download_timeout: float) -> type[Connection]:
    deadlines: dict[str, Any] = {
        "header_timeout": header_timeout,
        "download_timeout": download_timeout,
    }
    return type("Connection", (Connection,), deadlines)
