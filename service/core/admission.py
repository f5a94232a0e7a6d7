"""Admission control: a request runs only while it holds a reservation for all its memory.

A request releases its reservation before it queues for a larger one, so requests cannot deadlock.
Everything here runs on the event loop.
"""

import asyncio
import itertools
from bisect import insort
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

from service.errors import LimitExceededError, OverloadedError

_MAX_QUICK_BYTES = 4 << 20


class Lane(IntEnum):
    QUICK = 0  # for small requests that have fully arrived, so no slow client can block it
    SMALL = 1
    LARGE = 2


class _Waiter(NamedTuple):
    arrival: int
    size: int
    reservation: "Reservation"
    admitted: asyncio.Future[None]


class Admission:
    """Three lanes, each first come, first served, and each with a share of the budget.

    A lane may borrow the free shares of the larger lanes, but not while one of those has a request
    waiting. It never takes a smaller lane's share. So no lane can starve another.
    """

    def __init__(
        self, budget: int, queue_size: int, timeout: float, on_change: Callable[[], None]
    ) -> None:
        self.budget, self.timeout = budget, timeout
        self.largest = budget - budget // 16
        self.largest_quick = min(budget // 64, _MAX_QUICK_BYTES)
        self._shares = (budget // 64, budget // 16 - budget // 64, self.largest)
        self._queue_size, self._on_change = queue_size, on_change
        self._used = [0] * len(Lane)
        self.used = 0  # by all lanes
        self._queues: list[list[_Waiter]] = [[] for _ in Lane]
        self.arrivals = itertools.count()

    @property
    def waiting(self) -> int:
        return sum(map(len, self._queues))

    def lane_for(self, size: int, uploaded: bool) -> Lane:
        """Return the lane for a request of `size` bytes, or raise if it could never fit."""
        if size > self.largest:
            raise LimitExceededError(
                f"the request needs {size} bytes of memory, and one may have {self.largest} "
                "(15/16 of a worker's part of LRN_MEMORY_BUDGET_BYTES); send a smaller batch"
            )
        if size > self.budget // 64:
            return Lane.LARGE
        return Lane.QUICK if uploaded and size <= self.largest_quick else Lane.SMALL

    def try_resize(self, reservation: "Reservation", size: int, lane: Lane) -> bool:
        """Resize now, if the memory is free and no earlier request is waiting for it."""
        queue = self._queues[lane]
        its_turn = not queue or reservation.arrival < queue[0].arrival
        if not (its_turn and self._fits(reservation, size, lane)):
            if size > reservation.size:
                return False
            lane = reservation.lane  # a reservation may always shrink within its own lane
        self._assign(reservation, size, lane)
        self._admit_waiters()
        return True

    def release(self, reservation: "Reservation") -> None:
        self._assign(reservation, 0, reservation.lane)
        self._admit_waiters()

    async def wait(self, reservation: "Reservation", size: int, lane: Lane, seconds: float) -> None:
        queue = self._queues[lane]
        if len(queue) >= self._queue_size:
            raise OverloadedError("the memory budget is in use and the queue is full")
        admitted = asyncio.get_running_loop().create_future()
        waiter = _Waiter(reservation.arrival, size, reservation, admitted)
        insort(queue, waiter)
        self._on_change()
        try:
            await asyncio.wait([admitted], timeout=seconds)
        finally:
            if not admitted.done():
                queue.remove(waiter)
                self._admit_waiters()
        if not admitted.done():
            raise OverloadedError(f"the memory budget stayed in use for {self.timeout:g} s")

    def _fits(self, reservation: "Reservation", size: int, lane: Lane) -> bool:
        if self.used + size <= self._shares[lane]:  # a shortcut for the usual case
            return True
        used = self._used.copy()
        used[reservation.lane] -= reservation.size
        used[lane] += size
        if used[lane] > self._shares[lane] and any(self._queues[lane + 1 :]):
            return False
        return all(sum(used[each:]) <= sum(self._shares[each:]) for each in range(lane + 1))

    def _assign(self, reservation: "Reservation", size: int, lane: Lane) -> None:
        self._used[reservation.lane] -= reservation.size
        self._used[lane] += size
        self.used += size - reservation.size
        reservation.size, reservation.lane = size, lane

    def _admit_waiters(self) -> None:
        for lane in reversed(Lane) if any(self._queues) else ():
            queue = self._queues[lane]
            while queue and self._fits(queue[0].reservation, queue[0].size, lane):
                waiter = queue.pop(0)
                self._assign(waiter.reservation, waiter.size, lane)
                waiter.admitted.set_result(None)
        self._on_change()


class Reservation:
    """One request's part of the budget, empty at first. Its place in a queue is set on arrival."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self.arrival = next(admission.arrivals)
        self.size, self.lane = 0, Lane.QUICK
        self.waited = 0.0

    def try_resize(self, size: int, uploaded: bool = False) -> bool:
        return self._admission.try_resize(self, size, self._admission.lane_for(size, uploaded))

    async def wait_for(self, size: int, uploaded: bool = False) -> None:
        """Release what is held, and queue for `size`. One timeout covers all a request's waits."""
        self.release()
        if self.try_resize(size, uploaded):
            return
        admission, clock = self._admission, asyncio.get_running_loop().time
        lane, start = admission.lane_for(size, uploaded), clock()
        try:
            await admission.wait(self, size, lane, admission.timeout - self.waited)
        finally:
            self.waited += clock() - start

    def release(self) -> None:
        if self.size:
            self._admission.release(self)
