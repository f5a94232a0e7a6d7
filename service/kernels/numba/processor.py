"""Detects the features of Numba's target processor: the host, unless NUMBA_CPU_NAME is set."""

import numba
from llvmlite import binding

_PROBE = """
define void @probe(<32 x half>* %halves, <32 x float>* %floats) {
  %narrow = load <32 x half>, <32 x half>* %halves
  %wide = fpext <32 x half> %narrow to <32 x float>
  store <32 x float> %wide, <32 x float>* %floats
  ret void
}
"""


def _features() -> str:
    if numba.config.CPU_FEATURES is not None:
        return str(numba.config.CPU_FEATURES)
    try:
        found = binding.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot tell on some systems
        return ""
    if not numba.config.ENABLE_AVX:
        found.update({name: False for name in found if name.startswith("avx")})
    return str(found.flatten())


def _probe_assembly(triple: str, name: str, features: str) -> str:
    """Compile a small function, because only LLVM knows which features a CPU name implies."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(triple).create_target_machine(name, features)
    return str(machine.emit_assembly(binding.parse_assembly(_PROBE)))


TARGET = (
    binding.get_process_triple(),
    numba.config.CPU_NAME or binding.get_host_cpu_name(),
    _features(),
)
_ASSEMBLY = _probe_assembly(*TARGET)
# With no instruction to convert float16, LLVM calls a function that Numba lacks, and aborts.
CONVERTS_FLOAT16 = "hfsf2" not in _ASSEMBLY and "h2f" not in _ASSEMBLY
IS_AVX512 = "zmm" in _ASSEMBLY  # registers of 16 floats
IS_AVX_256 = "ymm" in _ASSEMBLY and not IS_AVX512  # AVX or AVX2, with registers of 8 floats
HAS_AVX = IS_AVX_256 or IS_AVX512
