import pytest


@pytest.fixture(autouse=True)
def numpy_for_auto(monkeypatch):
    """These tests are about PyTorch. With Numba, most of their time would go into compiling."""
    pytest.importorskip("torch")
    for module in ("in_process", "pytorch.direct"):
        monkeypatch.setattr(f"service.kernels.{module}.CPU_BACKENDS", ("numpy",))


@pytest.fixture(autouse=True)
def small_and_exact():
    torch = pytest.importorskip("torch")
    torch.set_num_threads(1)  # on these small tensors, more threads only wait for each other
    # On a GPU, TF32 would round a last-bit difference between two layers into a large one.
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield
