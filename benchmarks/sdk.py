"""The SDK's own cost: calls gathered against calls in turn, and one call beside another checkout.

BASELINE may name that checkout, such as an earlier release. Both SDKs call the same server.
"""

import asyncio
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from benchmarks.common import Report, argument_parser, label, processor, verify
from benchmarks.http_requests import checkouts, medians, settled_server
from service import AsyncClient, Client
from tests.samples import tensor

TINY, IMAGE, BATCH = (1, 8, 4, 4), (1, 96, 55, 55), (32, 96, 55, 55)
WAYS = ("Client", "AsyncClient", "shared_array", "In process")

# It runs in each checkout, so it uses only public names. For each line it prints a call's time.
_TIMER = """
import asyncio, sys, time, numpy as np
from service import AsyncClient, Client
from service.kernels import lrn

async def main():
    client, awaited, arrays = Client(sys.argv[1]), AsyncClient(sys.argv[1]), {}
    for line in sys.stdin:
        way, shape = line.strip().split(":")
        if line not in arrays:
            make = client.shared_array if way == "shared_array" else np.empty
            arrays = {line: [make(tuple(map(int, shape.split("x"))), "f4") for _ in range(2)]}
            arrays[line][0][...] = np.random.default_rng(0).normal(size=arrays[line][0].shape)
        x, y = arrays[line]
        call = {"AsyncClient": awaited.lrn, "In process": lrn}.get(way, client.lrn)
        times = []
        while len(times) < 3 or sum(times[1:]) < 0.06:
            start = time.perf_counter()
            result = call(x, 5, out=y)
            if way == "AsyncClient":
                await result
            times.append(time.perf_counter() - start)
        np.testing.assert_allclose(y[-1:], lrn(x[-1:], 5, backend="numpy"), 2e-5)
        print(1000 * np.mean(times[1:]), flush=True)
    client.close()
    await awaited.aclose()

asyncio.run(main())
"""


def single(report: Report, url: str) -> None:
    def milliseconds(timer: Any, case: str) -> float:
        print(case, file=timer.stdin, flush=True)
        return float(timer.stdout.readline())

    with ExitStack() as stack:
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        timers = {
            name: stack.enter_context(
                subprocess.Popen([sys.executable, "-c", _TIMER, url], cwd=checkout, **pipes)
            )
            for name, checkout in checkouts().items()
        }
        for way in WAYS:
            for shape in map(label, (TINY, IMAGE, BATCH)):
                case = f"{way}:{shape}"
                found = medians({n: partial(milliseconds, it, case) for n, it in timers.items()}, 9)
                if "Baseline" in found:
                    found["Ratio"] = found["This checkout"] / found["Baseline"]
                report.add("One call: milliseconds", {"Way": way, "Tensor": shape} | found)


def gathered(report: Report, url: str) -> None:
    async def on_a_new_client(x: Any, together: bool) -> float:
        async with AsyncClient(url) as client:
            calls, start = [client.lrn(each[None], 5) for each in x], time.perf_counter()
            results = await asyncio.gather(*calls) if together else [await it for it in calls]
            elapsed = time.perf_counter() - start
        verify(np.concatenate(results), x, 5)
        return 1000 * elapsed

    def in_one_batch(x: Any) -> float:
        with Client(url) as client:
            start = time.perf_counter()
            client.lrn(x, 5)
            return 1000 * (time.perf_counter() - start)

    for count, rounds in ((600, 5), (6000, 3)):
        x = tensor((count, *TINY[1:]))
        measures = {
            "In turn": lambda x=x: asyncio.run(on_a_new_client(x, False)),
            "Gathered": lambda x=x: asyncio.run(on_a_new_client(x, True)),
            "One batch": partial(in_one_batch, x),
        }
        found = medians(measures, rounds)
        ratios = {
            "Gathered / in turn": found["Gathered"] / found["In turn"],
            "In turn / one batch": found["In turn"] / found["One batch"],
        }
        report.add("Many tiny calls: milliseconds", {"Calls": count} | found | ratios)


SECTIONS = {each.__name__: each for each in (single, gathered)}


def main() -> None:
    arguments = argument_parser(__doc__, SECTIONS).parse_args()
    report = Report(processor())
    with settled_server(shared_memory=True) as server:
        for name in arguments.only:
            SECTIONS[name](report, server.url)
    report.save(arguments.json)


if __name__ == "__main__":
    main()
