"""What the app may ask of a connection under `lrn serve`. Under other servers it does without."""

from typing import Protocol

CONNECTION_EXTENSION = "lrn.connection"  # the ASGI extension that holds the `Connection`
SHORT_BODY_BYTES = 64 << 10  # a body up to this long is read before its request is admitted


class Connection(Protocol):
    lost: bool
    refused: bool  # whether the connection has answered and counted the request itself
    body_bytes: int  # received so far, of this request

    @property
    def can_receive(self) -> bool:
        """Whether ASGI's `receive` would return at once."""

    @property
    def can_send(self) -> bool:
        """Whether ASGI's `send` would return at once."""

    def unsent_bytes(self) -> int:
        """Count the bytes that the client has not yet taken, with those in Linux's own buffer."""

    def divert(self, target: memoryview) -> None:
        """Read the body from the socket straight into `target`. `receive` returns on progress."""

    def end_diversion(self) -> int:
        """Stop that, and return how many bytes went into the target."""

    def hang_up(self) -> None:
        """Close now, even on a client that does not read."""
