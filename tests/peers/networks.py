"""A small network with an LRN, as an ONNX model and as PyTorch's, and its exact result.

It is Conv, ReLU, LRN and Conv, with random weights. On pixels of 0 to 255 its activations reach
the high hundreds, as AlexNet's do, so their squares do not fit float16.
"""

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests import oracle

CHANNELS = 24
SHAPE = (1, 3, 12, 10)

_random = np.random.default_rng(0)
# Every weight is a float16 number, so a model of either type has the same exact result.
FIRST = _random.normal(0, 0.35, (CHANNELS, 3, 3, 3)).astype("f2").astype("f4")
LAST = _random.normal(0, 0.2, (6, CHANNELS, 1, 1)).astype("f2").astype("f4")


def pixels(shape=SHAPE, dtype="f4"):
    return np.random.default_rng(1).integers(0, 256, shape).astype(dtype)


class Network(NamedTuple):
    size: int = 5
    alpha: float = 1e-4
    beta: float = 0.75
    bias: float = 1.0
    dtype: str = "f4"
    opset: int = 17
    shape: tuple = SHAPE  # a name in place of a number makes that axis dynamic

    def input(self):
        """Pixels that fit the model. A dynamic axis gets a size that no exporter has seen."""
        sizes = zip(SHAPE, self.shape, strict=True)
        return pixels([usual + 2 if isinstance(it, str) else it for usual, it in sizes], self.dtype)

    def activations(self):
        """The values that reach the LRN."""
        return np.maximum(_convolved(self.input().astype("f8"), FIRST), 0)

    def exact(self, even_window="AHEAD"):
        """The output for `input`, computed in float64."""
        scalars = {"alpha": self.alpha, "beta": self.beta, "bias": self.bias}
        normalized = oracle.lrn(self.activations(), self.size, even_window=even_window, **scalars)
        return _convolved(normalized, LAST)

    def save(self, path):
        """Write the model with an `LRN` node."""
        scalars = {"alpha": self.alpha, "beta": self.beta, "bias": self.bias}
        nodes = [
            helper.make_node("Conv", ["x", "first"], ["c"], "conv1", **_convolution(3)),
            helper.make_node("Relu", ["c"], ["r"], "relu"),
            helper.make_node("LRN", ["r"], ["n"], "norm", size=self.size, **scalars),
            helper.make_node("Conv", ["n", "last"], ["y"], "conv2", **_convolution(1)),
        ]
        data_type = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        batch, _, *plane = self.shape
        graph = helper.make_graph(
            nodes,
            "network",
            [helper.make_tensor_value_info("x", data_type, self.shape)],
            [helper.make_tensor_value_info("y", data_type, (batch, len(LAST), *plane))],
            [
                numpy_helper.from_array(FIRST.astype(self.dtype), "first"),
                numpy_helper.from_array(LAST.astype(self.dtype), "last"),
            ],
        )
        opsets = [helper.make_opsetid("", self.opset)]
        ir_version = max(4, helper.find_min_ir_version_for(opsets))
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=ir_version), path)

    def save_quantized(self, path):
        """Write the model with an `LRN` node, quantized to eight bits by ONNX Runtime."""
        from onnxruntime.quantization import quantize_static

        self.save(path)
        batches = iter([{"x": self.input()}])
        reader = SimpleNamespace(get_next=lambda: next(batches, None))
        quantize_static(path, path, reader)

    def export(self, path, dynamo, replace=True):
        """Write the model with one of PyTorch's exporters, with our layer or with PyTorch's."""
        import torch
        from torch import nn

        import service.torch

        model = nn.Sequential(
            nn.Conv2d(3, CHANNELS, 3, padding=1, bias=False),
            nn.ReLU(),
            nn.LocalResponseNorm(self.size, self.alpha, self.beta, self.bias),
            nn.Conv2d(CHANNELS, len(LAST), 1, bias=False),
        )
        model.load_state_dict({"0.weight": torch.tensor(FIRST), "3.weight": torch.tensor(LAST)})
        if replace:
            service.torch.replace(model)
        dynamic = {axis: it for axis, it in enumerate(self.shape) if isinstance(it, str)}
        # torch.export would fix a dynamic batch at 1, if its example had only one image.
        x = torch.tensor(pixels((2 if 0 in dynamic else 1, *SHAPE[1:]), self.dtype))
        if dynamo:
            options = {"dynamic_shapes": (dynamic,), "external_data": False, "verbose": False}
            options["opset_version"] = max(self.opset, 18)  # the oldest that this exporter writes
        else:
            options = {"dynamic_axes": {"x": dynamic}, "opset_version": self.opset}
        model.to(x.dtype).eval()
        torch.onnx.export(model, (x,), path, input_names=["x"], dynamo=dynamo, **options)


def _convolution(size):
    """All of a Conv's attributes, since some converters do not know their defaults."""
    steps = {"strides": [1, 1], "dilations": [1, 1], "group": 1}
    return {"kernel_shape": [size, size], "pads": [size // 2] * 4, **steps}


def _convolved(x, weights):
    size = weights.shape[-1]
    padded = np.pad(x, [(0, 0), (0, 0), (size // 2,) * 2, (size // 2,) * 2])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (size, size), axis=(2, 3))
    return np.einsum("nchwij,ocij->nohw", windows, weights.astype("f8"))
