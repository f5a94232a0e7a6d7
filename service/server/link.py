"""One request's hold on its connection, for what ASGI cannot say or makes slow."""

import asyncio
import time
from typing import TYPE_CHECKING, Any

from starlette.types import Message, Send
from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

if TYPE_CHECKING:
    from service.server.connection import Connection

EXTENSION = "lrn.link"
_PROGRESS_SECONDS = 0.1


class _Joining:
    """Stands in for a transport, and holds the first write back until the second."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self.close = transport, transport.close
        self._head: bytes | None = None

    def write(self, data: bytes) -> None:
        if self._head is None:
            self._head = data
        else:
            self._transport.write(self._head + data)


class Link:
    def __init__(self, connection: "Connection", cycle: RequestResponseCycle) -> None:
        self.connection, self._cycle = connection, cycle
        self._target: memoryview | None = None
        self._filled = 0
        self._report_at = 0.0

    @property
    def can_receive(self) -> bool:
        """Whether ASGI's receive would return at once."""
        return self._cycle.message_event.is_set()

    @property
    def can_send(self) -> bool:
        return not self._cycle.flow.write_paused

    def divert(self, target: memoryview) -> None:
        """Copy the body straight into `target`, which saves two copies and a wake-up a piece."""
        self._target, self._filled = target, 0
        self._report_at = time.monotonic() + _PROGRESS_SECONDS

    def end_diversion(self) -> int:
        self._target = None
        return self._filled

    def absorb(self, body: bytes) -> bytes:
        """Returns what the target had no room for."""
        if self._target is None:
            return body
        count = min(len(body), len(self._target) - self._filled)
        self._target[self._filled : self._filled + count] = memoryview(body)[:count]
        self._filled += count
        if self._filled == len(self._target) or time.monotonic() > self._report_at:
            self._cycle.message_event.set()
        return body[count:]

    async def send_together(self, send: Send, head: Message, body: Message) -> None:
        """With one write, since a system call costs more than a small LRN."""
        cycle: Any = self._cycle
        transport = cycle.transport
        cycle.transport = _Joining(transport)
        try:
            await send(head)
            await send(body)
        finally:
            cycle.transport = transport
