"""Checks of the CUDA code that need no GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from service.kernels.cuda.launches import fused_launch
from service.kernels.cuda.variants import COMPILE_OPTIONS, all_variants
from service.kernels.plan import make_plan
from service.machine import usable_cores
from service.spec.data_types import DIRECTML_TYPES
from service.spec.parameters import Parameters

VARIANTS = frozenset(all_variants())


def compile_log(source, architecture):
    """Empty if the source compiles to machine code with no warning."""
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    options = [*COMPILE_OPTIONS, "-ftz=true", f"-arch={architecture}"]
    (status,) = nvrtc.nvrtcCompileProgram(
        program, len(options), [each.encode() for each in options]
    )
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(program)
    return log.decode().strip("\0") or ("" if status == 0 else str(status))


@pytest.mark.parametrize("file", sorted({variant.file for variant in VARIANTS}))
def test_every_variant_compiles(file):
    jobs = [(variant, "sm_90") for variant in VARIANTS if variant.file == file]
    jobs += [(variant, "sm_75") for variant, _ in jobs if variant.behind == variant.ahead == 2]
    with ThreadPoolExecutor(usable_cores()) as pool:
        logs = pool.map(lambda job: compile_log(job[0].source(), job[1]), jobs)
        assert {job: log for job, log in zip(jobs, logs, strict=True) if log} == {}


def test_a_compile_error_would_show():
    assert "undefined" in compile_log("__global__ void broken() { missing = 1; }", "sm_90")


@settings(max_examples=1000)
@given(
    shape=st.tuples(*[st.integers(1, 12) | st.integers(1, 300)] * 4),
    order=st.permutations(range(4)),
    parameters=st.builds(
        Parameters,
        st.integers(1, 14) | st.just(2**32 - 1),
        alpha=st.just(1.0),
        beta=st.sampled_from([0.75, 5000]),
        bias=st.just(1.0),
        cross_channel=st.booleans(),
        even_window=st.sampled_from(["AHEAD", "BEHIND"]),
        cross_channel_region=st.sampled_from(["CHANNELS", "VOLUME"]),
    ),
    flags=st.tuples(st.sampled_from(DIRECTML_TYPES), st.booleans(), st.booleans()),
)
def test_no_request_needs_a_kernel_outside_the_finite_set(shape, order, parameters, flags):
    data_type, gradient, aligned = flags
    launch = fused_launch(make_plan(parameters, shape, tuple(order), data_type, gradient), aligned)
    assert launch is None or launch.variant in VARIANTS
