"""The Numba back end: picks the kernels for a plan, and shares their work among threads."""

import os
import platform
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor

from llvmlite.binding import get_host_cpu_features

from service.errors import BackendUnavailableError
from service.kernels.backend import Backend
from service.kernels.numba.passes import Pass, passes_for
from service.kernels.plan import Plan
from service.kernels.threads import MAX_THREADS, thread_count
from service.spec.arrays import Array


class NumbaBackend(Backend):
    name = "numba"
    device = "cpu"

    def __init__(self) -> None:
        if platform.machine() in ("x86_64", "AMD64") and not get_host_cpu_features().get("f16c"):
            raise BackendUnavailableError("this processor lacks the F16C instructions")
        self._start_pool()
        if hasattr(os, "register_at_fork"):  # a forked child has the pool, but not its threads
            os.register_at_fork(after_in_child=self._start_pool)

    def _start_pool(self) -> None:
        # Numba's own parallel mode aborts the process when two threads enter it at once.
        self._pool = ThreadPoolExecutor(MAX_THREADS, "lrn-numba")

    def kernel_key(self, plan: Plan) -> Hashable:
        """Equal for two plans exactly when they run the same compiled code."""
        return tuple(each.kernel.name for each in passes_for(plan))

    def is_warm(self, plan: Plan) -> bool:
        return all(each.kernel.is_ready for each in passes_for(plan))

    def load(self, plan: Plan) -> bool:
        """Warm the plan from the disk cache, and never compile. Returns whether it is warm."""
        return all(each.kernel.load() for each in passes_for(plan))

    def compile(self, plan: Plan) -> None:
        """Warm the plan. What the disk cache lacks is compiled, and saved there."""
        for each in passes_for(plan):
            each.kernel.compile()

    def scratch_bytes(self, plan: Plan) -> int:
        return max(each.scratch_bytes * self._threads_for(each) for each in passes_for(plan))

    def run(self, plan: Plan, inputs: Sequence[Array], out: Array) -> None:
        passes = passes_for(plan)
        for each in passes:
            each.kernel.compile()
        for each in passes:
            if self._run_pass(each, (*inputs, out)):
                break

    def _threads_for(self, work: Pass) -> int:
        return min(thread_count(), work.useful_threads) if work.useful_threads > 1 else 1

    def _run_pass(self, work: Pass, operands: Sequence[Array]) -> bool:
        """Returns False if some result needs the next pass."""
        threads = self._threads_for(work)
        others = [self._pool.submit(work.run, operands, at, threads) for at in range(1, threads)]
        try:
            done = work.run(operands, 0, threads)
        finally:
            results = [other.result() for other in others]
        return done and all(results)
