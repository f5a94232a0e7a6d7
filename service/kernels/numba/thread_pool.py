"""A pool of threads that share a call's work, and never write after that call has ended.

Numba's parallel mode aborts the process when two threads enter it at once. The pools of
concurrent.futures refuse work once the main thread has ended, and Ctrl-C can break their locks.
"""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue


class _Share:
    """Work that is done at most once, by the first thread to reach it."""

    def __init__(self, work: Callable[[], bool]) -> None:
        self._work: Callable[[], bool] | None = work
        # Re-entrant, so that a caller who was interrupted while holding it can still cancel.
        self._lock = threading.RLock()
        self.outcome: bool | Exception = False

    def run_if_free(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                if self._work:
                    self.outcome = self._work()
            except Exception as error:
                self.outcome = error
            finally:
                self._work = None
                self._lock.release()

    def finish(self) -> None:
        """Wait for the work if it has started, and otherwise cancel it."""
        with self._lock:
            self._work = None


class _Helpers:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._offered: SimpleQueue[_Share] = SimpleQueue()
        self._count = 0

    def offer(self, shares: Sequence[_Share]) -> None:
        with suppress(RuntimeError):  # no thread can start, so the caller does more itself
            while self._count < len(shares):
                threading.Thread(target=self._help, name="lrn-numba", daemon=True).start()
                self._count += 1
        for share in shares[: self._count]:
            self._offered.put(share)

    def _help(self) -> None:
        while True:
            self._offered.get().run_if_free()


_helpers = _Helpers()
if hasattr(os, "register_at_fork"):  # a forked child has none of its parent's threads
    os.register_at_fork(after_in_child=_helpers.reset)


def run_all(works: Sequence[Callable[[], bool]]) -> bool:
    """Run the functions in parallel, and return whether they all returned True.

    The caller does every share that no helper has taken, so it never waits for a busy pool.
    """
    shares = [_Share(work) for work in works]
    interruption: BaseException | None = None
    while True:
        try:
            if interruption is None:
                _helpers.offer(shares[:0:-1])
                for share in shares:
                    share.run_if_free()
            for share in shares:
                share.finish()
            break
        except BaseException as error:  # hold back Ctrl-C until every helper has stopped writing
            interruption = error
    for outcome in (interruption, *(share.outcome for share in shares)):
        if isinstance(outcome, BaseException):
            raise outcome
    return all(share.outcome for share in shares)
