"""A kernel launch whose arguments are packed in advance, except for its tensors and its stream.

Passing the arguments through CuPy each time would cost more than the driver's own work.
"""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from service.kernels.cuda import driver

# A CUlaunchConfig starts with the grid, the block and the bytes of dynamic shared memory.
_SHAPE = struct.Struct("7I4x")
# It ends with the stream and an empty list of attributes. We put the three addresses after that.
_CHANGING = struct.Struct("Q16x3Q")
_ADDRESSES_AT = range(_SHAPE.size + 24, _SHAPE.size + _CHANGING.size, 8)


class _Packed(NamedTuple):
    config: Any
    arguments: Any  # pointers to each of the kernel's arguments
    context: Any  # where the driver reports the thread's current context


class PreparedLaunch:
    """Launches `function` on (x, g, out, *constants). Any thread may call it, on any stream."""

    def __init__(
        self,
        function: Any,
        device: int,
        grid: Sequence[int],
        threads: int,
        constants: Sequence[bytes],
    ) -> None:
        self._function, self._handle = function, ctypes.c_void_p(function.ptr)
        self._device, self._context = device, driver.primary_context(device)
        self._shape = _SHAPE.pack(*(*grid, 1, 1)[:3], threads, 1, 1, 0)
        self._constants = [ctypes.create_string_buffer(each) for each in constants]
        self._get_context = driver.library().cuCtxGetCurrent
        self._launch = driver.library().cuLaunchKernelEx
        # The driver reads these buffers without the GIL, so each concurrent call needs its own.
        self._idle: list[_Packed] = []

    def __call__(self, x: int, g: int, out: int, stream: int) -> None:
        try:
            packed = self._idle.pop()
        except IndexError:
            packed = self._pack()
        config, arguments, context = packed
        _CHANGING.pack_into(config, _SHAPE.size, stream, x, g, out)
        self._get_context(context)
        if context[0] == self._context:
            status = self._launch(config, self._handle, arguments, None)
        else:  # another GPU is current, or none is, as in a new thread
            with driver.on_device(self._device):
                status = self._launch(config, self._handle, arguments, None)
        self._idle.append(packed)
        if status:
            raise driver.DriverError(status)

    def _pack(self) -> _Packed:
        config = ctypes.create_string_buffer(self._shape, _SHAPE.size + _CHANGING.size)
        pointers = [ctypes.addressof(config) + offset for offset in _ADDRESSES_AT]
        pointers += map(ctypes.addressof, self._constants)
        arguments = (ctypes.c_void_p * len(pointers))(*pointers)
        return _Packed(config, arguments, (ctypes.c_void_p * 1)())
