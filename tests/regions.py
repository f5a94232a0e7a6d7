"""Shared memory made by hand, with none of the SDK's code, for tests and benchmarks."""

import base64
import mmap
import secrets
from contextlib import contextmanager
from pathlib import Path

import numpy as np

FOLDER = Path("/dev/shm")


def new_name():
    return f"lrn-test-{secrets.token_hex(8)}"


@contextmanager
def shared_file(size):
    """Yields the file's path, and its bytes as an array."""
    path = FOLDER / new_name()
    try:
        with path.open("w+b") as file:
            file.truncate(size)
            memory = np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8)
        yield path, memory
    finally:
        path.unlink(missing_ok=True)


def register(server, name, kind="system", headers=None, **body):
    path = f"/v2/{kind}sharedmemory/region/{name}/register"
    return server.http.post(path, json=body, headers=headers)


class Region:
    """Bytes on the host or on the GPU, read and written by whole copies."""

    def __init__(self, name, memory, body):
        self.name, self.memory, self.body = name, memory, body

    def read(self):
        return self.memory.copy() if isinstance(self.memory, np.ndarray) else self.memory.get()

    def write(self, offset, array):
        data = np.frombuffer(array.tobytes(), np.uint8)
        if isinstance(self.memory, np.ndarray):
            self.memory[offset : offset + len(data)] = data
        else:
            self.memory[offset : offset + len(data)].set(data)
            self.memory.device.synchronize()
        return self.at(offset)

    def at(self, offset):
        return {"region": self.name, "offset": offset}

    def array(self, offset, like, strides=None):
        return np.ndarray(like.shape, like.dtype, self.read(), offset, strides)


@contextmanager
def registered(server, size, kind="system"):
    name = new_name()
    with shared_file(size) if kind == "system" else _gpu_memory(size) as (source, memory):
        body = {"key": source.name} if kind == "system" else source
        response = register(server, name, kind, byte_size=size, **body)
        assert (response.status_code, response.content) == (200, b""), response.text
        try:
            yield Region(name, memory, body | {"byte_size": size})
        finally:
            server.http.post(f"/v2/{kind}sharedmemory/region/{name}/unregister")


@contextmanager
def _gpu_memory(size):
    import cupy

    with cupy.cuda.using_allocator(None):  # a handle names a whole allocation, so no pool
        memory = cupy.zeros(size, np.uint8)
    memory.device.synchronize()
    handle = base64.b64encode(cupy.cuda.runtime.ipcGetMemHandle(memory.data.ptr)).decode()
    yield {"raw_handle": {"b64": handle}, "device_id": 0}, memory
