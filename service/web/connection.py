"""What `lrn serve` lets the app do with a connection. Other ASGI servers offer none of this."""

from typing import Protocol

CONNECTION_EXTENSION = "lrn.connection"  # the ASGI extension that holds the `Connection`
SHORT_BODY_BYTES = 64 << 10  # a body up to this long is read before its request is admitted


class Connection(Protocol):
    lost: bool
    refused: bool  # whether the connection itself has sent an error, and logged the request
    body_bytes: int  # how much of this request's body has arrived

    @property
    def peer_user(self) -> int | None:
        """The local user at the other end, or None if that cannot be told."""

    @property
    def can_receive(self) -> bool:
        """Whether ASGI's `receive` would return at once."""

    @property
    def can_send(self) -> bool:
        """Whether ASGI's `send` would return at once."""

    def unsent_bytes(self) -> int:
        """Count the bytes that the client has yet to take. On Linux, the kernel's queue counts."""

    def divert(self, target: memoryview) -> None:
        """Read the body straight into `target`. `receive` returns now and then as it fills."""

    def end_diversion(self) -> int:
        """Stop reading into the target, and return how many bytes went into it."""

    def hang_up(self) -> None:
        """Close now, even if the client has not read everything."""
