"""The results stay right when PyTorch drops a private name that the package uses."""

import importlib
import pkgutil
import re
from pathlib import Path

import pytest

import service
from service import kernels, presets
from tests.torch_layer.helpers import STRONG, Calling, on_each_device, quiet_pytorch, tensor, torch
from tests.torch_layer.test_layer import OURS, THEIRS, TRANSFORMS

from service.kernels import pytorch_internals  # isort: skip (after the skip for a missing PyTorch)

pytestmark = quiet_pytorch

STREAM = "torch._C:_cuda_getCurrentRawStream"
NAMES = set(re.findall(r'"(torch[\w.]*:\w+)"', Path(pytorch_internals.__file__).read_text())) - {
    STREAM
}


@pytest.fixture
def remove():
    """PyTorch needs these names itself, so each is gone only while we look for it."""

    def reload_without(name):
        module, _, attribute = name.partition(":")
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(pkgutil.resolve_name(module), attribute)
            with pytest.warns(UserWarning, match=f"slower way.* {name}$") as caught:
                importlib.reload(pytorch_internals)
        assert len(caught) == 1

    yield reload_without
    importlib.reload(pytorch_internals)


@on_each_device
@pytest.mark.parametrize("name", sorted(NAMES))
def test_a_missing_name_gives_one_warning_and_right_results(remove, name, device):
    from torch.fx.experimental.proxy_tensor import make_fx

    def in_process(x):
        return kernels.lrn(x, **presets.pytorch(4, **STRONG) | {"layout": "NCHW"[: x.dim()]})

    remove(name)
    x = tensor((2, 3, 6, 2), device)
    for function in (OURS, in_process):
        for transform in TRANSFORMS.values():
            torch.testing.assert_close(transform(function, x), transform(THEIRS, x))
        for mode in ("real", "fake"):
            traced = make_fx(Calling(function), tracing_mode=mode)(x)
            torch.testing.assert_close(traced(2 * x), THEIRS(2 * x))


@pytest.mark.gpu
def test_the_public_way_finds_the_same_stream(monkeypatch):
    private = pytorch_internals.stream_getter()
    monkeypatch.delattr(torch._C, STREAM.partition(":")[2])
    with pytest.warns(UserWarning, match=STREAM):
        public = pytorch_internals.stream_getter()
    monkeypatch.undo()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert public(0) == private(0) != 0


def test_no_other_module_reads_a_private_name():
    private = re.compile(r"\b(torch|forward_ad|Tensor)(\.\w+)*\._[a-zA-Z]")
    files = Path(service.__file__).parent.rglob("*.py")
    found = [each.name for each in files if private.search(each.read_text(encoding="utf-8"))]
    assert found == ["pytorch_internals.py"]
