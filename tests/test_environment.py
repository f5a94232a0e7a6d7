"""What the README's two commands install."""

import ctypes
from types import SimpleNamespace

import pytest

from scripts import environment


@pytest.mark.parametrize(
    ("version", "capabilities", "extras"),
    [
        (13000, [(9, 0)], ["cuda13"]),
        (13000, [(7, 5)], ["cuda13"]),
        (13000, [(7, 0)], ["cuda12"]),
        (13000, [(9, 0), (6, 1)], ["cuda12"]),
        (12080, [(9, 0)], ["cuda12"]),
        (11080, [(7, 0)], []),
    ],
)
def test_the_cuda_extra_suits_the_driver_and_every_gpu(monkeypatch, version, capabilities, extras):
    def store(pointer, value):
        pointer._obj.value = value
        return 0

    driver = SimpleNamespace(
        cuInit=lambda _: 0,
        cuDriverGetVersion=lambda out: store(out, version),
        cuDeviceGetCount=lambda out: store(out, len(capabilities)),
        cuDeviceGetAttribute=lambda out, name, gpu: store(out, capabilities[gpu][name - 75]),
    )
    monkeypatch.setattr(ctypes, "CDLL", lambda _: driver)
    assert environment.cuda_extras() == extras
