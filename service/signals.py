"""Defers signals during steps that must not be interrupted."""

import os
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

# The signals by which a user or the system asks a process to end. No system has all of them.
TERMINATION_SIGNALS = tuple(
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGBREAK")
    if hasattr(signal, name)
)


@contextmanager
def signals_deferred(
    numbers: Iterable[int] = (signal.SIGINT,), only_if: Callable[[], bool] = lambda: True
) -> Iterator[None]:
    """Hold these signals back until the block ends, and then deliver each one that came.

    A signal that comes while `only_if()` is false is delivered at once. Python runs signal
    handlers only in the main thread, so this does nothing in other threads.
    """
    handlers: dict[int, Any] = {number: signal.getsignal(number) for number in numbers}
    received: dict[int, FrameType | None] = {}
    deferring_process: int | None = os.getpid()

    def hold(number: int, frame: FrameType | None) -> None:
        # This handler can outlive the block: in a child that another thread forks, or if an
        # exception interrupts the restoring of the old handlers.
        if os.getpid() == deferring_process and only_if():
            received[number] = frame
        else:
            deliver(number, frame)

    def deliver(number: int, frame: FrameType | None) -> None:
        # Call a Python handler directly. If the signal were raised again, an event loop would see
        # it twice.
        if callable(handlers[number]):
            handlers[number](number, frame)
        else:
            signal.signal(number, handlers[number])
            signal.raise_signal(number)

    def deliver_received() -> None:
        # Deliver every signal, even if a handler raises. An ExitStack would leave that exception
        # in a reference cycle, and with it the caller's arrays.
        if received:
            try:
                deliver(*received.popitem())
            finally:
                deliver_received()

    replaced = []
    try:
        with suppress(ValueError):  # this is not the main thread
            for number, handler in handlers.items():
                # None means that C code set the handler, so Python could not restore it.
                if handler not in (None, signal.SIG_IGN):
                    signal.signal(number, hold)
                    replaced.append(number)
        yield
    finally:
        deferring_process = None
        try:
            for number in replaced:
                signal.signal(number, handlers[number])
        finally:
            deliver_received()
