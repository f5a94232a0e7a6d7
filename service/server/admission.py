"""Admission by bytes. A request holds a reservation for all the memory that it will need."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from service.errors import LimitExceededError, OverloadedError

# Buffers of the socket and the parser, and the pieces that a conversion has in hand.
_BASE_BYTES = 32 << 10
_MAX_WORKING_BYTES = 1 << 20


def with_overhead(size: int) -> int:
    return size + _BASE_BYTES + min(size, _MAX_WORKING_BYTES)


@dataclass(eq=False)
class _Waiter:
    reservation: "Reservation"
    size: int
    admitted: asyncio.Future[None]


class Admission:
    """Two lanes, each first come, first served. For use on the event loop only.

    Large requests never take the last sixteenth of the budget, so small ones keep flowing. While a
    large one waits, small ones get only that sixteenth, so it does not starve.
    """

    def __init__(
        self, budget: int, queue_size: int, timeout: float, on_grant: Callable[[int], None]
    ) -> None:
        self.budget = budget
        self.small_share = budget // 16
        self.largest = budget - self.small_share
        self._largest_small = budget // 64
        self._queue_size, self._timeout, self._on_grant = queue_size, timeout, on_grant
        # Both are indexed by whether the lane is the large one.
        self._used = [0, 0]
        self._queues: tuple[deque[_Waiter], ...] = (deque(), deque())

    @property
    def used(self) -> int:
        return sum(self._used)

    @property
    def waiting(self) -> int:
        return len(self._queues[False]) + len(self._queues[True])

    async def grow(self, reservation: "Reservation", size: int) -> None:
        if size > self.largest:
            raise LimitExceededError(
                f"the request needs {size} bytes of memory, and one may have {self.largest} "
                "(15/16 of LRN_MEMORY_BUDGET_BYTES); send a smaller batch"
            )
        queue = self._queues[size > self._largest_small]
        # One that already holds much goes first: nobody gains by its waiting.
        urgent = reservation.is_large
        if (urgent or not queue) and self._fits(reservation, size):
            self._set(reservation, size)
            return
        if len(queue) >= self._queue_size and not urgent:
            raise OverloadedError("the memory budget is in use and the queue is full")
        loop = asyncio.get_running_loop()
        waiter = _Waiter(reservation, size, loop.create_future())
        (queue.appendleft if urgent else queue.append)(waiter)
        try:
            await asyncio.wait([waiter.admitted], timeout=self._timeout)
        finally:
            if not waiter.admitted.done():
                queue.remove(waiter)
                self._admit_waiters()
        if not waiter.admitted.done():
            raise OverloadedError(f"the memory budget stayed in use for {self._timeout:g} s")

    def shrink(self, reservation: "Reservation", size: int) -> None:
        self._set(reservation, size)
        if self.waiting:
            self._admit_waiters()

    def _fits(self, reservation: "Reservation", size: int) -> bool:
        small, large = self._used
        if reservation.is_large:
            large -= reservation.size
        else:
            small -= reservation.size
        if small + large + size > self.budget:
            return False
        if size > self._largest_small:
            return large + size <= self.largest
        return not self._queues[True] or small + size <= self.small_share

    def _set(self, reservation: "Reservation", size: int) -> None:
        grew = size > reservation.size
        self._used[reservation.is_large] -= reservation.size
        reservation.size, reservation.is_large = size, size > self._largest_small
        self._used[reservation.is_large] += size
        if grew:
            self._on_grant(self.budget - self.used)

    def _admit_waiters(self) -> None:
        for queue in (self._queues[True], self._queues[False]):
            while queue and self._fits(queue[0].reservation, queue[0].size):
                waiter = queue.popleft()
                self._set(waiter.reservation, waiter.size)
                waiter.admitted.set_result(None)


class Reservation:
    """One request's share of the budget. It starts empty, and is resized as the need is known."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self.size = 0
        self.is_large = False

    async def resize(self, size: int) -> None:
        size = with_overhead(size)
        if size > self.size:
            await self._admission.grow(self, size)
        else:
            self._admission.shrink(self, size)

    def release(self) -> None:
        if self.size:
            self._admission.shrink(self, 0)
