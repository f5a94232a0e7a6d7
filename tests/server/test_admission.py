"""The rules of admission and of buffer reuse, without sockets."""

import asyncio
import gc

import pytest

from service import errors
from service.server.admission import Admission, Reservation
from service.server.buffers import BufferPool, pageable

MB = 1 << 20


def admission(queue_size=4, timeout=5):
    return Admission(1600 * MB, queue_size, timeout, lambda free: None)


async def ask(gate, megabytes, reservation=None):
    reservation = reservation or Reservation(gate)
    task = asyncio.create_task(reservation.resize(megabytes * MB))
    await settle()
    return reservation, task


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


def in_loop(test):
    return lambda: asyncio.run(test())


@in_loop
async def test_large_requests_are_served_in_order_and_small_ones_pass_them():
    gate = admission()
    first, _ = await ask(gate, 1000)
    _, second = await ask(gate, 1000)
    _, third = await ask(gate, 100)
    _, small = await ask(gate, 1)
    assert (second.done(), third.done(), small.done()) == (False, False, True)
    first.release()
    await settle()
    assert (second.done(), third.done(), gate.waiting) == (True, True, 0)


@in_loop
async def test_small_requests_cannot_starve_a_large_one():
    gate = admission()
    smalls = [(await ask(gate, 20))[0] for _ in range(20)]
    _, large = await ask(gate, 1490)
    _, late = await ask(gate, 20)
    assert (large.done(), late.done()) == (False, False)
    for each in smalls:
        each.release()
    await settle()
    assert (large.done(), late.done()) == (True, True)


@in_loop
async def test_a_request_that_holds_much_grows_ahead_of_the_queue():
    gate = admission()
    holder, _ = await ask(gate, 700)
    _, queued = await ask(gate, 1000)
    _, growth = await ask(gate, 1400, holder)
    assert (growth.done(), queued.done()) == (True, False)


@in_loop
async def test_refusals_and_cancellation_leave_nothing_behind():
    gate = admission(queue_size=1, timeout=0.05)
    with pytest.raises(errors.LimitExceededError):
        await Reservation(gate).resize(1500 * MB)
    holder, _ = await ask(gate, 1000)
    _, queued = await ask(gate, 1000)
    with pytest.raises(errors.OverloadedError, match="queue is full"):
        await Reservation(gate).resize(1000 * MB)
    with pytest.raises(errors.OverloadedError, match="stayed in use"):
        await queued
    (await ask(gate, 1000))[1].cancel()
    await settle()
    holder.release()
    assert (gate.used, gate.waiting) == (0, 0)


def test_a_buffer_is_not_reused_while_any_view_of_it_lives():
    pool = BufferPool()
    buffer = pool.take(MB, pageable)
    address, held = buffer.ctypes.data, memoryview(buffer[10:].view("f2"))[:4]
    del buffer
    gc.collect()
    assert pool.reuse(MB, pageable) is None
    del held
    assert pool.reuse(MB - 5, pageable).ctypes.data == address
    assert pool.idle_bytes == MB
    pool.trim(MB - 1)
    assert pool.idle_bytes == 0
