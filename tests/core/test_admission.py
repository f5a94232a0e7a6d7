"""The rules of admission and of buffer reuse, without sockets."""

import asyncio
import gc
import mmap
import random
import weakref
from collections import Counter

import pytest

from service import errors
from service.core.admission import Admission, Reservation
from service.core.buffers import BufferPool, drop_pages, pageable

MB = 1 << 20


def admission(queue_size=4, timeout=5):
    return Admission(1600 * MB, queue_size, timeout, lambda: None)


async def ask(gate, megabytes, reservation=None, uploaded=False):
    reservation = reservation or Reservation(gate)
    task = asyncio.create_task(reservation.wait_for(int(megabytes * MB), uploaded))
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
async def test_a_request_that_has_arrived_passes_slow_uploads_of_any_size():
    gate = admission(queue_size=1000)
    for megabytes in (*[20] * 5, 700, 700, 700, *[0.5] * 400):
        await ask(gate, megabytes)
    assert gate.waiting > 300
    assert (await ask(gate, 0.5, uploaded=True))[1].done()


@in_loop
async def test_a_request_that_must_wait_again_holds_nothing_and_keeps_its_place():
    gate = admission()
    first, _ = await ask(gate, 700)
    second, _ = await ask(gate, 700)
    _, later = await ask(gate, 1000)
    assert not first.try_resize(1400 * MB)
    _, growth = await ask(gate, 1400, first)
    assert gate.used == 700 * MB
    second.release()
    await settle()
    assert (growth.done(), later.done()) == (True, False)


@in_loop
async def test_all_of_a_requests_waits_share_one_timeout():
    gate = admission(timeout=1000)
    await ask(gate, 1000)
    tired = Reservation(gate)
    tired.waited = 1000
    with pytest.raises(errors.OverloadedError, match="stayed in use for 1000 s"):
        await asyncio.wait_for(tired.wait_for(1000 * MB), 60)


@pytest.mark.parametrize("seed", range(20))
def test_any_mix_of_clients_stays_in_budget_and_none_starves(seed):
    """Clients send without pause. Time is counted in turns of the event loop."""
    rng, budget, hold = random.Random(seed), 1600 * MB, 8
    live, served, turn = set(), Counter(), 0

    def check():
        assert gate.used == sum(each.size for each in live) <= budget

    gate = Admission(budget, 10**6, 10**6, check)
    limits = [rng.choice([MB, budget // 64, budget // 4, gate.largest]) for _ in range(30)]

    async def one_request(reservation, limit, arrived):
        for _ in range(rng.randint(1, 3)):  # JSON learns its true size in steps
            size, asked_at = rng.randint(1, limit), turn
            if not reservation.try_resize(size, arrived):
                await reservation.wait_for(size, arrived)
            assert reservation.size == size
            # At worst it waits for one whole request of every client. A short one waits for none.
            assert turn - asked_at <= (0 if arrived else len(limits) * 3 * (hold + 3))
            for _ in range(rng.randint(0, hold)):
                await asyncio.sleep(0)

    async def client(number, limit):
        while min(served[each] for each in range(len(limits))) < 3:
            live.add(reservation := Reservation(gate))
            try:
                await one_request(reservation, limit, arrived=limit == MB and number % 2 == 0)
                served[number] += 1
            except asyncio.CancelledError as reason:
                if reason.args != ("the client left",):
                    raise
            finally:
                reservation.release()
                live.remove(reservation)
            await asyncio.sleep(0)

    async def run():
        nonlocal turn
        clients = [asyncio.create_task(client(*each)) for each in enumerate(limits)]
        while not all(each.done() for each in clients):
            turn += 1
            assert turn < 5000, f"a deadlock or starvation: {served}"
            await asyncio.sleep(0)
            for each in filter(asyncio.Task.done, clients):
                each.result()
            if turn % 40 == 0 and (waiting := [each for each in clients if each._fut_waiter]):
                rng.choice(waiting).cancel("the client left")
        assert (gate.used, gate.waiting) == (0, 0)

    asyncio.run(run())


@in_loop
async def test_refusals_and_cancellation_leave_nothing_behind():
    gate = admission(queue_size=1, timeout=0.05)
    with pytest.raises(errors.LimitExceededError):
        await Reservation(gate).wait_for(1501 * MB)
    holder, _ = await ask(gate, 1000)
    _, queued = await ask(gate, 1000)
    with pytest.raises(errors.OverloadedError, match="queue is full"):
        await Reservation(gate).wait_for(1000 * MB)
    with pytest.raises(errors.OverloadedError, match="stayed in use"):
        await queued
    (await ask(gate, 1000))[1].cancel()
    await settle()
    holder.release()
    assert (gate.used, gate.waiting) == (0, 0)


def test_a_buffer_is_not_reused_while_any_view_of_it_lives():
    pool = BufferPool(lambda chore: chore())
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


def test_trimming_leaves_the_freeing_to_another_thread_but_before_any_new_block():
    chores, blocks = [], []

    def allocator(size):
        assert not any(each() for each in blocks)
        blocks.append(weakref.ref(block := pageable(size)))
        return block

    pool = BufferPool(chores.append)
    for free in (lambda: chores.pop()(), lambda: pool.take(2 * MB, allocator)):
        pool.take(MB, allocator)
        block = blocks[-1]
        pool.trim(0)
        assert block() is not None
        free()
        assert block() is None


@pytest.mark.skipif(not hasattr(mmap, "MADV_DONTNEED"), reason="needs madvise")
def test_a_parked_buffer_gives_its_memory_back():
    buffer = BufferPool(print).take(MB, pageable)
    buffer[:] = 1
    drop_pages(buffer)
    assert not buffer.any()
