"""The Numba back end: picks the kernels for a plan, and shares their work among threads."""

from collections.abc import Hashable, Sequence
from functools import partial

from service.kernels.backend import Backend
from service.kernels.numba.cache import writable_folder
from service.kernels.numba.child import compile_in_child
from service.kernels.numba.passes import Pass, passes_for
from service.kernels.numba.thread_pool import run_all
from service.kernels.numpy_backend import NumpyBackend
from service.kernels.plan import Plan
from service.kernels.threads import thread_count
from service.spec.arrays import Array


class NumbaBackend(Backend):
    name = "numba"

    def kernel_key(self, plan: Plan) -> Hashable:
        return tuple(each.kernel.name for each in passes_for(plan))

    def is_warm(self, plan: Plan) -> bool:
        return all(each.kernel.is_ready for each in passes_for(plan))

    def compile(self, plan: Plan, background: bool) -> None:
        if not all(each.kernel.load() for each in passes_for(plan)) and writable_folder():
            compile_in_child(plan, background)
        for each in passes_for(plan):
            each.kernel.compile()

    def scratch_bytes(self, plan: Plan) -> int:
        if not passes_for(plan):
            return NumpyBackend().scratch_bytes(plan)
        return max(each.scratch_bytes * _threads_for(each) for each in passes_for(plan))

    def run(self, plan: Plan, inputs: Sequence[Array], out: Array) -> None:
        passes = passes_for(plan)
        if not passes:
            NumpyBackend().run(plan, inputs, out)
        for each in passes:
            # The repair pass is the slower one to compile, and most data never needs it. A server
            # has called `compile` for both passes, so that no request waits here.
            each.kernel.compile()
            if _run_pass(each, (*inputs, out)):
                break


def _threads_for(work: Pass) -> int:
    return min(thread_count(), work.useful_threads)


def _run_pass(work: Pass, operands: Sequence[Array]) -> bool:
    """Returns False if some result needs the next pass."""
    if work.useful_threads == 1 or (threads := _threads_for(work)) == 1:
        return work.run(operands, 0, 1)
    return run_all([partial(work.run, operands, at, threads) for at in range(threads)])
