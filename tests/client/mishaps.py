"""A caller to whom everything happens. Usage: python -m tests.client.mishaps URL SEED CALLS

Threads, tasks and forked children share its clients. Each call has its own data, and may be
cancelled, timed out, or interrupted once or twice. It prints a line of counts for each process that
survives, and a line that starts with FAULT for each broken promise. It uses only public names.
"""

import asyncio
import gc
import json
import os
import signal
import sys
import threading
import time
import traceback
from collections import Counter, deque
from contextlib import contextmanager

import numpy as np

from service import AsyncClient, Client, errors
from tests import oracle
from tests.samples import STRONG
from tests.servers import sockets_of

MAX_TENSOR_BYTES = 1 << 15
# The server computes the first on its event loop and the second in a thread. The third is split.
SHAPES = [(1, 8, 4, 4)] * 5 + [(1, 8, 20, 20)] * 4 + [(5, 8, 20, 20)]
WAYS = ["by value", "into out", "in place", "by reference", "by reference"]
CHILDREN, THREADS, TASKS = 2, 2, 3
CALLERS = (1 + CHILDREN) * (1 + THREADS + TASKS)


def say(line):
    os.write(1, f"{line}\n".encode())


def is_right(result, x):
    try:
        oracle.check(result, x, 3, **STRONG)
    except AssertionError:
        return False
    return True


class Caller:
    """One thread's or task's calls, and the outputs that it keeps watching."""

    def __init__(self, seed):
        self.random, self.counts = np.random.default_rng(seed), Counter()
        self.watched = deque()

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def delay(self):
        """How long until a mishap, in a third of the calls."""
        return 10 ** self.random.uniform(-4.5, -1.5) if self.random.random() < 1 / 3 else None

    @contextmanager
    def call(self, way, shape, memory):
        """Yields a call's arguments and a list for its result. Then judges what became of them."""
        data = self.random.standard_normal(shape, np.float32)
        x, out = (data.copy(), np.zeros_like(data)) if memory is None else memory
        x[...] = data
        out = {"by value": None, "in place": x}.get(way, out)
        results = []
        try:
            yield dict(x=x, local_size=3, out=out, **STRONG), results
        except (KeyboardInterrupt, TimeoutError, errors.ConnectionFailedError) as error:
            self.counts[type(error).__name__] += 1
            if "may still be written" in str(error):
                self.counts["arrays in doubt"] += 1
                out = None
            # Ctrl-C can land just after a call's last step, and the result is whole then.
            finished = isinstance(error, KeyboardInterrupt) and out is x and is_right(x, data)
            if not (finished or np.array_equal(x, data)):
                say(f"FAULT: a failed call changed its input, {way}")
        else:
            self.counts[f"right {way}"] += 1
            if not is_right(results[0], data):
                say(f"FAULT: a wrong result, {way}")
        self.counts["calls"] += 1
        if out is not None:
            self.watched.append((out, out.copy()))
        self.check_outputs(keep=8)

    def check_outputs(self, keep=0):
        while len(self.watched) > keep:
            if not np.array_equal(*self.watched.popleft(), equal_nan=True):
                say("FAULT: an output changed after its call had ended")

    def block(self, calls, patient, hasty, alarm=None):
        for _ in range(calls):
            way, shape, delay = self.pick(WAYS), self.pick(SHAPES), self.delay()
            client = hasty if delay and not alarm else patient
            try:
                memory = client.shared_array((2, *shape)) if way == "by reference" else None
            except errors.ConnectionFailedError:
                way, memory = "into out", None
            with self.call(way, shape, memory) as (arguments, results):
                if alarm:
                    results.append(alarm.during(delay, client.lrn, arguments))
                else:
                    results.append(client.lrn(**arguments))

    async def wait(self, calls, client):
        for _ in range(calls):
            way, shape, memory = self.pick(WAYS), self.pick(SHAPES), None
            try:
                if way == "by reference":
                    memory = await asyncio.wait_for(client.shared_array((2, *shape)), self.delay())
            except (TimeoutError, errors.ConnectionFailedError):
                way = "into out"
            with self.call(way, shape, memory) as (arguments, results):
                results.append(await asyncio.wait_for(client.lrn(**arguments), self.delay()))


class Alarm:
    """Interrupts the main thread, but only inside a call.

    It presses Ctrl-C once, or twice within 200 µs, or raises from the handler of its own signal.
    """

    def __init__(self, caller):
        self.caller, self.armed, self.plan, self.gap = caller, False, None, 0
        signal.signal(signal.SIGALRM, self.ring)
        signal.signal(signal.SIGINT, self.interrupt)

    def interrupt(self, *_):
        if self.armed:
            raise KeyboardInterrupt

    def ring(self, *_):
        plan = self.plan if self.armed else None
        if plan == "first of two":
            self.plan = "second of two"
            signal.setitimer(signal.ITIMER_REAL, self.gap)
        elif plan == "second of two":
            self.caller.counts["pairs of interrupts"] += 1
        if plan == "another signal":
            self.interrupt()
        elif plan:
            signal.raise_signal(signal.SIGINT)

    def during(self, delay, function, arguments):
        self.plan = self.caller.pick(["once", "first of two", "first of two", "another signal"])
        self.gap = self.caller.random.uniform(1e-6, 2e-4)
        try:
            signal.setitimer(signal.ITIMER_REAL, delay or 0)
            self.armed = bool(delay)
            return function(**arguments)
        finally:
            self.armed = False
            signal.setitimer(signal.ITIMER_REAL, 0)


def forked(work):
    if pid := os.fork():
        return pid
    try:
        work()
    except BaseException:
        say(f"FAULT: {traceback.format_exc()}")
    os._exit(0)


def process(seed, calls, patient, hasty, awaited, meanwhile=None):
    """Call from the main thread, from other threads and from tasks, all at once."""
    main, *others = callers = [Caller([*seed, number]) for number in range(1 + THREADS + TASKS)]

    async def tasks():
        async with awaited:
            await asyncio.gather(*(each.wait(calls, awaited) for each in others[THREADS:]))

    threads = [threading.Thread(target=lambda: asyncio.run(tasks()))]
    threads += [
        threading.Thread(target=each.block, args=[calls, patient, hasty])
        for each in others[:THREADS]
    ]
    for thread in threads:
        thread.start()
    children = meanwhile() if meanwhile else []
    main.block(calls, patient, hasty, Alarm(main))
    for thread in threads:
        thread.join()
    for child in children:
        os.waitpid(child, 0)
    patient.close()
    hasty.close()
    time.sleep(0.2)
    for each in callers:
        each.check_outputs()
    say(json.dumps(sum((each.counts for each in callers), Counter())))


def check_nothing_is_left():
    deadline = time.monotonic() + 10
    while True:
        gc.collect()
        sockets = sockets_of(kind="tcp")
        if not (left := sockets + threading.enumerate()[1:]):
            return
        if time.monotonic() > deadline:
            say(f"FAULT: left behind: {left}")
            return
        time.sleep(0.1)


def main(url, seed, calls):
    threading.excepthook = lambda it: say(f"FAULT: {traceback.format_exception(it.exc_value)}")
    clients = Client(url), Client(url, timeout=0.02, retries=1), AsyncClient(url)
    Caller(seed).block(20, clients[0], clients[0])  # so that the children inherit connections
    each = -(-calls // CALLERS)

    def fork_children():
        random = np.random.default_rng(seed)
        children = [
            forked(lambda n=n: process((seed, n + 1), each, *clients)) for n in range(CHILDREN)
        ]
        for number in range(victims := 2 + calls // 2000):
            victim = forked(lambda n=number: process((seed, n + 100), each, *clients))
            time.sleep(random.uniform(0.1, 0.5))
            os.kill(victim, signal.SIGKILL)
            children.append(victim)
        say(json.dumps({"callers killed": victims}))
        return children

    process((seed, 0), each, *clients, fork_children)
    check_nothing_is_left()


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
