import pytest


@pytest.fixture(autouse=True)
def exact_convolutions():
    """On a GPU, TF32 would round a last-bit difference between two layers into a large one."""
    cudnn = pytest.importorskip("torch").backends.cudnn
    with cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield
