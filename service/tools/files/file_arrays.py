"""Arrays that are backed by files, and the functions that read and write them.

A file is mapped only so that NumPy can make views of it. Elements are copied with ordinary reads
and writes, because touching a mapped page kills the process if the file has shrunk, and because
scattered page faults are slow.
"""

import math
import mmap
import os
import weakref
from collections.abc import Iterator
from io import BufferedIOBase, BufferedRandom, BufferedReader, FileIO
from typing import Any, BinaryIO, Self

import numpy as np

from service.errors import InvalidTensorError
from service.spec.arrays import Array

_CALL_BYTES = 4096  # the cost of one system call, counted in bytes copied
_MAX_BUFFER_BYTES = 16 << 20  # for a buffer that also holds the gaps between elements
_PIECE_ELEMENTS = 1 << 17


def file_changed_error(name: object) -> InvalidTensorError:
    return InvalidTensorError(f"{name}: the file changed while it was being read")


class MappedFile(mmap.mmap):
    """The memory of an array in a file. Use this module's functions on it, and do not index it."""

    name: object
    file: BufferedIOBase

    def __new__(cls, file: BinaryIO, name: object) -> Self:
        try:
            self = super().__new__(cls, file.fileno(), 0, access=mmap.ACCESS_READ)
        except ValueError:  # it has become empty
            raise file_changed_error(name) from None
        self.name = name
        # Keep the I/O buffer tiny, because every short read after a seek fills all of it.
        raw = FileIO(os.dup(file.fileno()), "r+" if file.writable() else "r")
        self.file = (BufferedRandom if file.writable() else BufferedReader)(raw, 64)
        weakref.finalize(self, self.file.close)
        return self

    def head(self, length: int) -> bytes:
        """Read the first `length` bytes, or the whole file if it is shorter."""
        return bytes(read(np.ndarray(min(length, len(self)), np.uint8, self)).tobytes())


def read(source: Array, dtype: Any = None) -> Array:
    """Copy an array into memory, keeping the memory order of its axes."""
    if not (memory := _mapping(source)) or not source.size:
        return np.array(source, dtype)
    copy, offsets, runs = _transfer_buffer(source, memory)
    _read_runs(memory, offsets, runs)
    return copy.astype(dtype or source.dtype, copy=False)


def write(destination: Array, source: Array) -> None:
    """Copy into an array that is backed by a file."""
    memory = _mapping(destination)
    assert memory
    copy, offsets, runs = _transfer_buffer(destination, memory)
    if runs.nbytes > copy.nbytes:
        _read_runs(memory, offsets, runs)  # the gaps may hold results already
    copy[...] = source
    for offset, run in zip(offsets, runs, strict=True):
        memory.file.seek(offset)
        memory.file.write(run)
    memory.file.flush()


def pieces(array: Array) -> Iterator[Array]:
    """Yield every element, in flat float64 copies of a bounded size."""
    if array.size <= _PIECE_ELEMENTS:
        with np.errstate(invalid="ignore"):  # converting a signalling NaN would warn
            piece = read(array, np.float64)
        yield piece.ravel("K")
        return
    slowest = max(range(array.ndim), key=lambda axis: (array.shape[axis] > 1, array.strides[axis]))
    for half in np.array_split(array, 2, slowest):
        yield from pieces(half)


def close(array: Array) -> None:
    """Close the file that holds the array, if any. No view of it may be used afterwards."""
    if memory := _mapping(array):
        memory.file.close()
        memory.close()


def _transfer_buffer(view: Array, memory: MappedFile) -> tuple[Array, list[int], Array]:
    """Allocate a buffer for copying `view` to or from its file, with one system call for each run.

    A run is a range of bytes that covers the axes with the smallest strides. It includes the gaps
    between elements if that is cheaper than making more calls. Returns the buffer shaped like
    `view`, each run's offset in the file, and the same buffer with one row for each run.
    """
    shape, strides = view.shape, list(view.strides)
    axes = sorted(range(view.ndim), key=strides.__getitem__)
    choices = []
    for split in range(view.ndim + 1):
        length = view.itemsize + sum((shape[axis] - 1) * strides[axis] for axis in axes[:split])
        count = math.prod(shape[axis] for axis in axes[split:])
        if count * length <= max(view.nbytes, _MAX_BUFFER_BYTES):
            choices.append((count * (length + _CALL_BYTES), length, split))
    _, length, split = min(choices)
    offsets = np.array([view.ctypes.data - np.frombuffer(memory, np.uint8).ctypes.data])
    for axis in axes[split:]:
        starts = np.arange(shape[axis]) * strides[axis]
        strides[axis] = length * len(offsets)
        offsets = np.add.outer(starts, offsets).ravel()
    data = np.empty((len(offsets), length), np.uint8)
    return np.ndarray(shape, view.dtype, data, 0, strides), offsets.tolist(), data


def _read_runs(memory: MappedFile, offsets: list[int], runs: Array) -> None:
    for offset, run in zip(offsets, runs, strict=True):
        memory.file.seek(offset)
        if memory.file.readinto(run) < len(run):
            raise file_changed_error(memory.name)


def _mapping(array: Any) -> MappedFile | None:
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, MappedFile) else None
