"""The checks that scripts/check-image runs inside an image, with the image's Python and user."""

import errno
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from service import Client
from tests.oracle import check
from tests.samples import STRONG, tensor


def confinement():
    assert os.getuid() != 0
    try:
        Path("/var/tmp/probe").touch()  # anyone may write here, unless the root is read-only
    except OSError as error:
        refusal = error.errno
    else:
        refusal = None
    assert refusal == errno.EROFS, "the root is not read-only"
    (Path.home() / "probe").touch()
    print(f"user {os.getuid()} cannot write to the root, and can to {Path.home()}")


def post():
    with Client(f"http://127.0.0.1:{os.environ['LRN_PORT']}", retries=0) as client:
        for dtype in (np.float32, np.float16):
            x = tensor((2, 96, 55, 55), dtype)
            check(client.lrn(x, 5, **STRONG), x, 5, **STRONG)
        assert client.last_backend == os.environ["LRN_BACKEND"]
    print(f"POST /lrn matches the oracle in FLOAT32 and FLOAT16, on {client.last_backend}")


def numba_cache():
    files = list(Path(os.environ["NUMBA_CACHE_DIR"]).rglob("*.nbc"))
    assert files, "Numba cached nothing"
    print(f"the cache mount holds {len(files)} compiled kernels")


class CompiledError(Exception):
    """Raised where CuPy would hand its machine code to the GPU."""


class AbsentModule:
    def load(self, binary):
        raise CompiledError(binary)

    def _set_mapping(self, mapping):
        pass


def compile_cuda():
    """Through CuPy's own search for NVRTC and headers, with only its calls to the GPU replaced."""
    from cupy._core.core import compile_with_cache
    from cupy.cuda import compiler, nvrtc

    from service.kernels.cuda import variants
    from service.spec.data_types import DataType

    compiler._get_arch = lambda: "90"
    compiler._get_arch_for_options_for_nvrtc = lambda _: ("-arch=sm_90", "cubin")
    compiler.function = SimpleNamespace(Module=AbsentModule)
    base = variants.Variant(DataType.FLOAT16, gradient=False, behind=2, ahead=2)
    one_of_each_file = [
        *variants.staged(base),
        *variants.sliding(base, (True, True, True)),
        variants.strided_axis(base, packed=True, length=96),
        variants.contiguous_axis(base, ragged=True),
        variants.planes(base, ragged=True, narrow=True),
        variants.general(DataType.FLOAT16, gradient=True, float64=True, squares=True),
    ]
    sources = {each.file: each.source() for each in one_of_each_file}
    sources["cuda_fp16.h"] = """
        #include <cuda_fp16.h>
        #include <cupy/carray.cuh> // what CuPy's copy kernels start with
        extern "C" __global__ void twice(__half* x) { *x = __hadd(*x, *x); }
    """
    for name, source in sources.items():
        binary = b""
        try:
            compile_with_cache(source, variants.COMPILE_OPTIONS)
        except CompiledError as compiled:
            (binary,) = compiled.args
        assert binary.startswith(b"\x7fELF"), f"{name} gave no machine code"
    assert len(list(Path(os.environ["CUPY_CACHE_DIR"]).glob("*.cubin"))) == len(sources)
    version = ".".join(map(str, nvrtc.getVersion()))
    print(f"NVRTC {version} compiles and caches {', '.join(sources)} for sm_90")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
