"""cuDNN's LRN through ctypes, from the copy that PyTorch loads. Works on CUDA PyTorch tensors."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

_ONE, _ZERO = ctypes.c_float(1), ctypes.c_float(0)
_DATA_TYPES = {torch.float32: 0, torch.float16: 2}


class CudnnLrn:
    """One layer, for tensors with the sizes and strides of `like`."""

    def __init__(self, like: Any, size: int, alpha: float, beta: float, bias: float) -> None:
        self._library = ctypes.CDLL(f"libcudnn.so.{torch.backends.cudnn.version() // 10000}")
        self._handle = self._create("cudnnCreate")
        self._layer = self._create("cudnnCreateLRNDescriptor")
        self._tensor = self._create("cudnnCreateTensorDescriptor")
        self._call(
            "cudnnSetLRNDescriptor", self._layer, size, *map(ctypes.c_double, (alpha, beta, bias))
        )
        geometry = (_DATA_TYPES[like.dtype], *like.shape, *like.stride())
        self._call("cudnnSetTensor4dDescriptorEx", self._tensor, *geometry)

    def forward(self, x: Any, y: Any) -> Any:
        return self._run("cudnnLRNCrossChannelForward", [x], y)

    def backward(self, x: Any, y: Any, g: Any, result: Any) -> Any:
        return self._run("cudnnLRNCrossChannelBackward", [y, g, x], result)

    def on_current_stream(self, work: Callable[[], Any]) -> Any:
        """Move cuDNN to PyTorch's current stream, which a CUDA graph records, and do the work."""
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        self._call("cudnnSetStream", self._handle, stream)
        return work()

    def close(self) -> None:
        self._call("cudnnDestroyTensorDescriptor", self._tensor)
        self._call("cudnnDestroyLRNDescriptor", self._layer)
        self._call("cudnnDestroy", self._handle)

    def _run(self, name: str, inputs: list[Any], out: Any) -> Any:
        sources = [part for each in inputs for part in self._operand(each)]
        scaled = (ctypes.byref(_ONE), *sources, ctypes.byref(_ZERO), *self._operand(out))
        self._call(name, self._handle, self._layer, 0, *scaled)
        return out

    def _operand(self, tensor: Any) -> tuple[ctypes.c_void_p, ctypes.c_void_p]:
        return self._tensor, ctypes.c_void_p(tensor.data_ptr())

    def _create(self, name: str) -> ctypes.c_void_p:
        handle = ctypes.c_void_p()
        self._call(name, ctypes.byref(handle))
        return handle

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise RuntimeError(f"{name} returned {status}")


class CudnnLayer(torch.nn.Module):
    """The same as a layer of a model, for dense inputs."""

    def __init__(self, size: int, alpha: float, beta: float, bias: float) -> None:
        super().__init__()
        self._arguments = (size, alpha, beta, bias)
        self._by_geometry: dict[Any, CudnnLrn] = {}

    def forward(self, x: Any) -> Any:
        geometry = (x.dtype, x.shape, x.stride())
        if geometry not in self._by_geometry:
            self._by_geometry[geometry] = CudnnLrn(x, *self._arguments)
        layer = self._by_geometry[geometry]
        if x.requires_grad:
            return _Differentiable.apply(x, layer)
        return layer.forward(x, torch.empty_like(x))


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Any, layer: CudnnLrn) -> Any:
        y = layer.forward(x, torch.empty_like(x))
        context.layer = layer
        context.save_for_backward(x, y)
        return y

    @staticmethod
    def backward(context: Any, g: Any) -> tuple[Any, None]:
        x, y = context.saved_tensors
        if g.stride() != x.stride():
            g = torch.empty_like(x).copy_(g)
        return context.layer.backward(x, y, g, torch.empty_like(x)), None
