"""What a prepared launch hands to the driver, seen by a stand-in for the driver."""

import ctypes
from types import SimpleNamespace

import pytest

from service.kernels.cuda import driver
from service.kernels.cuda.prepared import PreparedLaunch


class LaunchConfig(ctypes.Structure):
    """CUlaunchConfig of cuda.h."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


class FakeDriver:
    """A GPU's context is 100 plus its number."""

    def __init__(self):
        self.contexts, self.launches, self.status = [None], [], 0
        self.meanwhile = []  # other callers, which get their turn as a launch begins

    def cuCtxGetCurrent(self, result):
        result[0] = self.contexts[-1]

    def cuCtxPushCurrent_v2(self, context):
        self.contexts.append(context.value)

    def cuCtxPopCurrent_v2(self, _):
        self.contexts.pop()

    def cuGetErrorName(self, status, name):
        name._obj.value = b"CUDA_ERROR_ILLEGAL_ADDRESS"

    def cuLaunchKernelEx(self, config, function, arguments, extra):
        while self.meanwhile:
            self.meanwhile.pop()()
        config = LaunchConfig.from_buffer(config)
        assert (config.shared_bytes, config.attribute_count, extra) == (0, 0, None)
        assert (function.value, [*config.grid], [*config.block]) == (9, [7, 5, 1], [128, 1, 1])
        assert ctypes.string_at(arguments[3], 4) == b"a\0b\0"
        addresses = [ctypes.c_uint64.from_address(each).value for each in arguments[:3]]
        self.launches.append((self.contexts[-1], *addresses, config.stream))
        return self.status


@pytest.fixture
def fake(monkeypatch):
    fake = FakeDriver()
    monkeypatch.setattr(driver, "library", lambda: fake)
    monkeypatch.setattr(driver, "primary_context", lambda device: 100 + device)
    return fake


@pytest.fixture
def launch(fake):
    return PreparedLaunch(SimpleNamespace(ptr=9), 1, (7, 5), 128, [b"a\0b\0"])


@pytest.mark.parametrize("current", [None, 100, 101])
def test_it_runs_on_its_own_gpu_and_leaves_the_threads_as_it_was(fake, launch, current):
    fake.contexts = [current]
    launch(2**63, 2, 3, 2**40)
    assert fake.launches == [(101, 2**63, 2, 3, 2**40)]
    assert fake.contexts == [current]


def test_calls_at_the_same_time_keep_their_own_arguments(fake, launch):
    for _ in range(2):
        fake.meanwhile.append(lambda: launch(5, 6, 7, 8))
        launch(1, 2, 3, 4)
    assert fake.launches == [(101, 5, 6, 7, 8), (101, 1, 2, 3, 4)] * 2


def test_a_failed_launch_raises(fake, launch):
    fake.status = 700
    with pytest.raises(driver.DriverError, match="700: CUDA_ERROR_ILLEGAL_ADDRESS"):
        launch(1, 2, 3, 4)
    assert fake.contexts == [None]
