"""uvicorn's HTTP/1.1 protocol, with the limits and deadlines that it lacks.

Every use of uvicorn's internals is in this file. The parser is fed one request at a time, and the
socket is read in small pieces unless a request has a buffer to fill. So bytes that the app has not
asked for yet stay in the operating system's buffers, and not in ours.
"""

import asyncio
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from service.core.metrics import Outcome
from service.core.request_log import RequestLog
from service.errors import (
    LimitExceededError,
    LrnError,
    MalformedRequestError,
    OverloadedError,
    UploadTimeoutError,
)
from service.server.connections.limits import ConnectionLimits
from service.web.connection import CONNECTION_EXTENSION, SHORT_BODY_BYTES, Connection
from service.web.peers import user_of_socket
from service.web.problems import error_response, is_v2_path, title

if sys.platform == "linux":
    from fcntl import ioctl
    from termios import TIOCOUTQ

MAX_HEADER_BYTES = 128 << 10
MAX_HEADER_FIELDS = 1000  # parsing more would hold up the event loop

_SMALL_READ_BYTES = 32 << 10
_FIELD_BYTES = 128  # the memory that the Python objects of one parsed header take
_PROGRESS_SECONDS = 0.1
_LONG_HEADER_PAUSE_SECONDS = 0.25
_LINGER_SECONDS = 2
_NO_TARGET = memoryview(b"")
_read_buffer = memoryview(bytearray(256 << 10))  # safe to share: each read is copied out at once


class BufferedHttpProtocol(asyncio.BufferedProtocol):
    """Forwards every call to an `HttpConnection`.

    uvloop lets a protocol choose its read buffer only if it is not an `asyncio.Protocol`, which
    uvicorn's class is.
    """

    def __init__(self, limits: ConnectionLimits, log: RequestLog, **uvicorn_arguments: Any) -> None:
        connection = HttpConnection(limits, log, **uvicorn_arguments)
        for base in (asyncio.BaseProtocol, asyncio.BufferedProtocol):
            for name in vars(base):
                if not name.startswith("_"):
                    setattr(self, name, getattr(connection, name))


class HttpConnection(HttpToolsProtocol):
    """One client's connection."""

    def __init__(self, limits: ConnectionLimits, log: RequestLog, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self._limits, self._settings, self._log = limits, limits.settings, log
        self._in_headers = self._reading_into_target = False
        # Once set, these two stay true until the app has finished its reply.
        self._answering = self._has_whole_request = False
        self._timer: asyncio.TimerHandle | None = None
        self._unparsed = b""
        self._framing_bytes = 0  # header, chunk-size or trailer bytes since the last body byte
        self._header_bytes = 0
        self._body_left = 0  # what remains of a Content-Length body, which bypasses the parser
        # The buffer that the app passed to `divert`, how much of it is filled, and when to wake it.
        self._target, self._filled, self._report_at = _NO_TARGET, 0, 0.0

    # The socket

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._has_uvloop_tls = self.scheme == "https" and sys.platform != "win32"
        self._limits.make_room(len(self.connections))
        self._limits.track(self, 0)
        self._set_timer(self._settings.header_timeout_seconds, self._headers_expired)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._has_uvloop_tls:
            # uvloop's TLS layer refers back to us. Break the cycle, to free its large buffers now.
            self.transport.set_protocol(asyncio.BufferedProtocol())
        self._unset_keepalive_if_required()
        self._cancel_timer()
        self._limits.forget(self)
        # The scope refers back to us too, so drop what we hold without waiting for the collector.
        self.lost, self._unparsed, self.headers, self.url = True, b"", [], b""
        self._answering = self._has_whole_request = False
        self.scope = self.cycle = None  # type: ignore[assignment]

    def get_buffer(self, _hint: int) -> memoryview:
        room = self._target[self._filled :]
        self._reading_into_target = bool(room and self._body_left)
        if room:
            return room[: self._body_left] if self._body_left else _read_buffer
        return _read_buffer[: max(1 << 10, _SMALL_READ_BYTES - len(self._unparsed))]

    def buffer_updated(self, count: int) -> None:
        if self.lost:
            return
        before = self._framing_bytes
        if self._reading_into_target:
            self.body_bytes += count
            self._advance_target(count)
            self._advance_body(count)
        else:
            self._unparsed += _read_buffer[:count]
            self._parse()
        self._count_against_limits()
        if self._in_headers and before < _SMALL_READ_BYTES <= self._framing_bytes:
            self._pause_long_headers()

    def _pause_long_headers(self) -> None:
        """Pause a connection with long headers, so that a flood of them delays no new client."""
        if not self.lost:
            self.flow.pause_reading()
            seconds = min(_LONG_HEADER_PAUSE_SECONDS, self._settings.header_timeout_seconds / 4)
            self.loop.call_later(seconds, self._resume_reading)

    def _resume_reading(self) -> None:
        if not self.transport.is_closing():
            self.flow.resume_reading()

    def _parse(self) -> None:
        """Parse to the end of this request. A pipelined one is parsed only after the reply."""
        self._unset_keepalive_if_required()
        data, start = self._unparsed, 0
        while start < len(data) and not (self.lost or self._has_whole_request):
            if self._body_left:
                end = min(start + self._body_left, len(data))
                self.on_body(data[start:end])
                self._advance_body(end - start)
            else:
                end = _next_blank_line(data, start)
                self._feed(data[start:end])
            start = end
        self._unparsed = b"" if self.lost else data[start:]
        if self._unparsed:
            self.flow.pause_reading()
        elif self._timer is None and not self._answering:
            self._set_timer(self._settings.header_timeout_seconds, self._headers_expired)

    def _feed(self, data: bytes) -> None:
        self._framing_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade:
            self._ignore_upgrade()
        except httptools.HttpParserError:
            self._refuse(MalformedRequestError("the request is not valid HTTP/1.1"))
        if self._framing_bytes > MAX_HEADER_BYTES:
            self._refuse(LimitExceededError(f"headers: expected at most {MAX_HEADER_BYTES} bytes"))

    def _ignore_upgrade(self) -> None:
        """Parse the headers again without `Upgrade`, because it makes the parser drop the body.

        Java's client sends `Upgrade: h2c` by default.
        """
        method = self.parser.get_method()
        if method == b"CONNECT":
            self._refuse(MalformedRequestError("method: this server is not a proxy"))
        elif self._framing_bytes <= MAX_HEADER_BYTES:
            kept = [b"%s: %s\r\n" % field for field in self.headers if field[0] != b"upgrade"]
            self.parser, self._framing_bytes = httptools.HttpRequestParser(self), 0
            self._feed(b"".join([b"%s %s HTTP/1.1\r\n" % (method, self.url), *kept, b"\r\n"]))

    def _advance_body(self, count: int) -> None:
        self._body_left -= count
        if not self._body_left:
            self.parser = httptools.HttpRequestParser(self)  # the old one still awaits the body
            self.on_message_complete()

    # The parser's callbacks

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._in_headers, self._header_bytes, self.body_bytes = True, 0, 0

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._in_headers:  # ignore trailers, or they would count as headers
            return
        if len(self.headers) == MAX_HEADER_FIELDS:
            error = LimitExceededError(f"headers: expected at most {MAX_HEADER_FIELDS} fields")
            self._refuse(error)
            raise error  # this stops the parser
        super().on_header(name, value)
        self._header_bytes += _FIELD_BYTES

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade() or self._framing_bytes > MAX_HEADER_BYTES:
            return  # `_feed` deals with both
        crowded = len(self.connections) > self._limits.max_connections
        if crowded and self.parser.get_method() == b"POST":  # health probes still get through
            self._refuse(OverloadedError("every connection is busy (LRN_MAX_CONNECTIONS)"))
            return
        self._header_bytes += self._framing_bytes
        self._in_headers, self._framing_bytes = False, 0
        self._cancel_timer()
        extension: dict[object, Connection] = {"connection": self}
        self.scope["extensions"] = {CONNECTION_EXTENSION: extension}  # type: ignore[dict-item]
        super().on_headers_complete()
        self._answering = True
        if self.scope["method"] != "HEAD":  # a reply to HEAD has no body to wait for
            self.cycle.transport = _HeadWithBody(self.transport)  # type: ignore[assignment]
        self._body_left = int(dict(self.headers).get(b"content-length", 0))

    def on_body(self, body: bytes) -> None:
        self._framing_bytes = 0
        self.body_bytes += len(body)
        if count := min(len(body), len(self._target) - self._filled):
            self._target[self._filled : self._filled + count] = memoryview(body)[:count]
            self._advance_target(count)
        if count < len(body):
            super().on_body(body[count:])

    def on_message_complete(self) -> None:
        if not self._in_headers and self._framing_bytes <= MAX_HEADER_BYTES:
            self._framing_bytes, self._has_whole_request = 0, self._answering
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self._answering = self._has_whole_request = False
        super().on_response_complete()
        self._finish_tls_close()
        if self.lost:
            return
        self._limits.forget(self)  # tracking it again below makes it the last to be evicted
        self._header_bytes = self.body_bytes = 0
        if self._unparsed and not self.transport.is_closing():
            self._parse()
        if self.transport.get_write_buffer_size() and not (self.lost or self._answering):
            self._watch_flush()
        self._count_against_limits()

    # What the app uses. The `Connection` protocol describes it.

    lost = False
    refused = False
    body_bytes = 0

    @cached_property
    def peer_user(self) -> int | None:
        return None if self.lost else user_of_socket(self.transport.get_extra_info("socket"))

    @property
    def can_receive(self) -> bool:
        return self.lost or self.cycle.message_event.is_set()

    @property
    def can_send(self) -> bool:
        return not self.flow.write_paused

    def unsent_bytes(self) -> int:
        if self.lost:
            return 0
        count = self.transport.get_write_buffer_size()
        if sys.platform == "linux":
            with suppress(OSError, TypeError, ValueError):  # the socket has just been closed
                queued = ioctl(self.transport.get_extra_info("socket"), TIOCOUTQ, bytes(4))
                count += int.from_bytes(queued, sys.byteorder)
        return count

    def divert(self, target: memoryview) -> None:
        self._target, self._filled = target, 0
        self._report_at = time.monotonic() + _PROGRESS_SECONDS

    def end_diversion(self) -> int:
        filled, self._target, self._filled = self._filled, _NO_TARGET, 0
        return filled

    def _advance_target(self, count: int) -> None:
        """Wake the app when its buffer is full, and now and then so that it can check the rate."""
        self._filled += count
        if self._filled == len(self._target) or time.monotonic() > self._report_at:
            self.cycle.message_event.set()

    def hang_up(self) -> None:
        self._abandon_request()
        if self.parser is None:  # already closed
            return
        if self.transport.get_write_buffer_size() or self.transport.is_closing():
            self.transport.abort()
        else:
            self.transport.close()
            self._finish_tls_close()

    def shutdown(self) -> None:
        super().shutdown()
        self._finish_tls_close()

    def _finish_tls_close(self) -> None:
        """Finish closing a TLS connection as soon as everything is sent, as plain TCP would.

        The event loop would wait for the client's close_notify, which an idle client never sends.
        Shutting the socket's reading side ends that wait, and unlike `abort` it drops no data.
        """
        if not (self._has_uvloop_tls and self.transport.is_closing()):
            return
        if self.transport.get_write_buffer_size():
            self.loop.call_later(_PROGRESS_SECONDS, self._finish_tls_close)
        elif underlying := self.transport.get_extra_info("socket"):
            with suppress(OSError), underlying.dup() as copy:  # uvloop's socket lacks `shutdown`
                copy.shutdown(socket.SHUT_RD)
            self._watch_flush()  # encrypted bytes may still wait, in a buffer that we cannot see

    # Limits and deadlines

    def _count_against_limits(self) -> None:
        """Tell the limits how many bytes this connection holds.

        A request is exempt from eviction once it has fully arrived or has sent more than
        SHORT_BODY_BYTES of its body, because admission then accounts for its memory.
        """
        if self.lost:
            return
        held = len(self._unparsed) + self._header_bytes + self._framing_bytes
        under_way = self._has_whole_request or self.body_bytes > SHORT_BODY_BYTES
        if self._answering and under_way and held <= _SMALL_READ_BYTES and not self._unparsed:
            self._limits.forget(self)
        else:
            held += min(self.body_bytes, SHORT_BODY_BYTES) + self.transport.get_write_buffer_size()
            self._limits.track(self, held)

    def evict(self) -> None:
        if self._in_headers or self._answering:
            self._refuse(OverloadedError("the connection was closed to make room for newer ones"))
        self.hang_up()
        self.connections.discard(self)
        # Free the parser's partial header now, as many may be evicted before any `connection_lost`.
        self.parser = httptools.HttpRequestParser(self)

    def _set_timer(self, seconds: float, action: Callable[[], None]) -> None:
        self._cancel_timer()
        self._timer = self.loop.call_later(seconds, action)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _headers_expired(self) -> None:
        if self._in_headers:
            seconds = self._settings.header_timeout_seconds
            self._refuse(UploadTimeoutError(f"the headers took over {seconds:g} s"))
        else:
            self.hang_up()

    def _watch_flush(self) -> None:
        """Hang up on a client that stops reading the end of a finished reply."""
        expired = partial(self._flush_expired, self.unsent_bytes())
        self._set_timer(self._settings.download_timeout_seconds, expired)

    def _flush_expired(self, unsent_before: int) -> None:
        self._timer = None
        waiting = self.transport.get_write_buffer_size() or self.transport.is_closing()
        if self._in_headers or (waiting and self.unsent_bytes() == unsent_before):
            self.hang_up()
        elif waiting:
            self._watch_flush()

    def _abandon_request(self) -> None:
        self.lost = True
        if self.cycle is not None:
            self.cycle.disconnected = True
            self.cycle.message_event.set()

    def _refuse(self, error: LrnError) -> None:
        """Send an error without the app. Delay the close, so the client gets no TCP reset."""
        if self.lost or self.transport.is_closing():
            return
        if not (self._answering and self.cycle.response_started):
            self._write_refusal(error)
        self._abandon_request()
        if self.transport.can_write_eof() and not self.transport.is_closing():
            with suppress(OSError):  # asyncio's own loop raises it if the client has gone
                self.transport.write_eof()
        self._set_timer(_LINGER_SECONDS, self.hang_up)

    def _write_refusal(self, error: LrnError) -> None:
        """Write the error in the app's format, using whatever part of the request has arrived."""
        url, headers = (
            (self.url, self.headers) if self._in_headers or self._answering else (b"", [])
        )
        request_id = self._log.request_id(dict(headers))
        path = url.partition(b"?")[0].decode("latin-1")
        more = {"x-request-id": request_id, "connection": "close"}
        response = error_response(error, is_v2_path(path), more)
        status, fields = response.status_code, self.server_state.default_headers
        lines = [f"HTTP/1.1 {status} {title(status)}".encode()]
        lines += [b"%s: %s" % field for field in (*fields, *response.raw_headers)]
        self.refused = True
        self._log.record(Outcome(request_id, None, "other", status, error.code))
        self.transport.write(b"\r\n".join([*lines, b"", bytes(response.body)]))


class _HeadWithBody:
    """A transport for one reply, which sends its head together with the start of its body.

    uvicorn writes them separately. That costs a second packet, and wakes the client twice.
    """

    _head: bytes | None = None  # empty once it has been sent

    def __init__(self, transport: asyncio.Transport) -> None:
        self._write = transport.write
        self.close, self.is_closing = transport.close, transport.is_closing

    def write(self, data: bytes) -> None:
        if self._head is None and not data.startswith(b"HTTP/1.1 100"):
            self._head = data
            return
        if head := self._head:
            self._head = b""
            if len(data) <= SHORT_BODY_BYTES:
                data = head + data
            else:
                self._write(head)
        self._write(data)


def _next_blank_line(data: bytes, start: int) -> int:
    """Return the next offset at which a request's headers or its chunked body could end."""
    if start < 3 and (found := data.find(b"\n", start, 3)) >= 0:
        return found + 1  # the blank line may have begun in the last read
    start = max(0, start - 2)
    first = data.find(b"\r", start)  # searching for a single byte is much faster
    found = first if first < 0 else data.find(b"\r\n\r\n", first)
    return len(data) if found < 0 else found + 4
