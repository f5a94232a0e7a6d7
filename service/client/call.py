"""A call and its attempts: whether it has ended, and who may still write its output."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx

from . import failures, internals
from .endpoint import Http
from .messages import Message


class CallEndedError(Exception):
    """Stops a thread or task whose call has ended. It never reaches the user."""


class Call:
    """One use of a client's method. It takes no lock, since Ctrl-C could leave that held."""

    def __init__(self, retries: int, timeout: httpx.Timeout) -> None:
        self.retries, self.timeout = retries, timeout
        self.ended = False
        self.writers: set[Message] = set()  # the replies that a worker is storing right now
        self.unanswered: set[Message] = set()  # requests whose output the server may be writing
        self.connections: set[Any] = set()  # a blocking client's threads are waiting on these

    def check(self) -> None:
        if self.ended:
            raise CallEndedError

    def admit(self, message: Message, group: set[Message]) -> None:
        """Add a message to `writers` or to `unanswered`, unless the call has ended."""
        # Add first and check second. Then either we see `ended`, or `_end` sees us and waits.
        group.add(message)
        if self.ended:
            group.discard(message)
            raise CallEndedError

    @contextmanager
    def writing(self, writer: Message) -> Iterator[None]:
        self.admit(writer, self.writers)
        try:
            yield
        finally:
            self.writers.discard(writer)


class Attempt:
    """One attempt at a message. A client's `_transfer` sends it and hands it the reply."""

    def __init__(self, call: Call, message: Message, url: httpx.URL | str) -> None:
        self.call, self.message, self._url = call, message, url
        self.response: httpx.Response | None = None

    def request(self, http: Http, content: Any) -> httpx.Request:
        method, headers = self.message.method, self.message.headers
        return http.build_request(
            method, self._url, headers=headers, content=content, timeout=self.call.timeout
        )

    def __iter__(self) -> Iterator[bytes]:
        """Yield the request's body. httpx iterates over it again after a redirect."""
        if self.message.output_region:
            self.call.admit(self.message, self.call.unanswered)
        for piece in self.message.body():
            if not self.message.output_region:
                self.call.check()
            yield piece

    def begin(self, response: httpx.Response) -> bool:
        """Read the reply's status and headers. Returns whether its body should go to `feed`."""
        self.response = response
        if failures.proves_work_stopped(response):
            self.call.unanswered.discard(self.message)
        if response.status_code == 200:
            self.message.begin(response)
            internals.enlarge_reads(response)
        return response.status_code == 200

    def feed(self, piece: bytes) -> None:
        with self.call.writing(self.message):
            self.message.feed(piece)

    def close(self) -> None:
        """Let go of the caller's arrays, since httpx leaves this object in a reference cycle."""
        del self.message
