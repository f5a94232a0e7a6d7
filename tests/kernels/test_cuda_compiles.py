"""Checks of the CUDA code that need no GPU."""

from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from service.kernels.cuda.launches import fused_launch, variants_for
from service.kernels.cuda.variants import COMPILE_OPTIONS
from service.kernels.plan import make_plan
from service.machine import usable_cores
from service.spec.data_types import DataType
from service.spec.parameters import Parameters
from tests.kernels.cuda_cases import NCHW, NHWC, Case, all_variants, cases_by_kind, kind

BY_WINDOW = sorted(all_variants(), key=lambda variant: variant.behind + variant.ahead)
VARIANTS = frozenset(BY_WINDOW)
every_file = pytest.mark.parametrize("file", sorted({variant.file for variant in VARIANTS}))


def compile_log(source, architecture, *more_options):
    """Empty if the source compiles to machine code with no warning."""
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    options = [*COMPILE_OPTIONS, "-ftz=true", f"-arch={architecture}", *more_options]
    (status,) = nvrtc.nvrtcCompileProgram(
        program, len(options), [each.encode() for each in options]
    )
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(program)
    return log.decode().strip("\0") or ("" if status == 0 else str(status))


def assert_compiles(variants, *options):
    with ThreadPoolExecutor(usable_cores()) as pool:
        logs = pool.map(lambda variant: compile_log(variant.source(), *options), variants)
        assert {each: log for each, log in zip(variants, logs, strict=True) if log} == {}


@pytest.mark.slow
def test_each_file_compiles_with_the_optimiser():
    assert_compiles(list({each.file: each for each in BY_WINDOW[::-1]}.values()), "sm_90")


@pytest.mark.slow
@every_file
@pytest.mark.parametrize(("architecture", "step"), [("sm_90", 1), ("sm_75", -1)])
def test_every_kind_compiles_with_its_longest_and_shortest_window(file, architecture, step):
    chosen = {kind(each): each for each in BY_WINDOW[::step] if each.file == file}
    # Without the optimiser, machine code takes half the time, and errors are the same.
    assert_compiles(list(chosen.values()), architecture, "-Ofc=max", "-minimal")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("missing = 1;", "undefined"),
        ('asm("nothing;");', "known instruction"),
        ("__shared__ volatile int tile[1 << 20]; tile[threadIdx.x] = 1;", "shared data"),
    ],
)
def test_an_error_would_show(body, words):
    source = f"__global__ void broken() {{ {body} }}"
    assert words in compile_log(source, "sm_90", "-Ofc=max", "-minimal")


def test_an_unknown_data_type_does_not_compile():
    source = BY_WINDOW[0]._replace(data_type=None).source()
    assert "This data type has no Element" in compile_log(source, "sm_90")


@pytest.mark.slow
@settings(max_examples=500)
@given(
    shape=st.tuples(*[st.integers(1, 12) | st.integers(1, 300)] * 4),
    order=st.permutations(range(4)),
    parameters=st.builds(
        Parameters,
        st.integers(1, 18) | st.just(2**32 - 1),
        alpha=st.just(1.0),
        beta=st.sampled_from([0.75, 5000]),
        bias=st.just(1.0),
        cross_channel=st.booleans(),
        even_window=st.sampled_from(["AHEAD", "BEHIND"]),
        cross_channel_region=st.sampled_from(["CHANNELS", "VOLUME"]),
    ),
    flags=st.tuples(st.sampled_from(DataType), st.booleans(), st.booleans()),
)
def test_no_request_needs_a_kernel_outside_the_finite_set(shape, order, parameters, flags):
    data_type, gradient, aligned = flags
    plan = make_plan(parameters, shape, tuple(order), data_type, gradient)
    needed = variants_for(plan, aligned)
    assert needed
    assert set(needed) <= VARIANTS


@pytest.mark.slow
def test_the_sanitizers_cases_reach_every_kind_of_kernel():
    assert set(cases_by_kind()) == set(map(kind, VARIANTS))


@pytest.mark.parametrize(
    ("layer", "region", "order", "gradient", "file"),
    [
        ((96, 55, 55), "channels", NCHW, False, "staged"),
        ((192, 56, 56), "channels", NCHW, False, "strided_axis"),
        ((96, 55, 55), "channels", NCHW, True, "strided_axis"),
        ((63, 56, 56), "channels", NHWC, False, "contiguous_axis"),
        ((250, 27, 27), "channels", NHWC, True, "contiguous_axis"),
        ((16, 150, 250), "spatial", NCHW, False, "planes"),
        ((16, 150, 250), "spatial", NCHW, True, "sliding"),
        ((63, 56, 56), "spatial", NHWC, False, "sliding"),
        ((250, 27, 27), "spatial", NHWC, True, "sliding"),
        ((16, 150, 250), "volume", NCHW, False, "sliding"),
        ((250, 27, 27), "volume", NHWC, False, "sliding"),
    ],
)
def test_ordinary_layers_take_a_fused_kernel(layer, region, order, gradient, file):
    sizes = range(2, 17) if region == "channels" else (2, 3, 5)
    for size, data_type, batch in product(sizes, DataType, (1, 128)):
        plan = Case((batch, *layer), size, region, order, data_type, gradient).plan
        assert [variant.file for variant in variants_for(plan, aligned=True)] == [file]
        assert fused_launch(plan, aligned=False) is not None
