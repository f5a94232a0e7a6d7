"""Lets PyTorch's two ONNX exporters write the operator in the portable form.

The `LRN` node is avoided, since ONNX Runtime and OpenVINO both compute it wrongly in places.
The dynamo exporter traces `composite`. The older exporter records our operator, which this module
translates. If it traced `composite`, it would compute Pad's sizes with extra nodes, and some
runtimes refuse that.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.onnx

from service.kernels import portable
from service.spec.parameters import Parameters

_ONNX_TYPES = {torch.float32: 1, torch.float16: 10, torch.bfloat16: 16}


def needs_composite(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether an exporter is tracing this call, and has no translation for its operator."""
    # The last test is slow, so the cheap ones go first.
    untranslated = torch.compiler.is_compiling() or (torch.jit.is_tracing() and len(tensors) == 2)
    return bool(untranslated and torch.onnx.is_in_onnx_export())


def _translate(graph: Any, x: Any, *constants: Any) -> Any:
    nodes = [each.node() for each in constants]
    scalars = (n.s("value") if n.kindOf("value") == "s" else n.t("value").item() for n in nodes)
    parameters = Parameters(*scalars)
    sizes, dtype = x.type().varyingSizes(), x.type().dtype()
    if sizes is None or dtype is None:
        raise NotImplementedError("the trace hides an LRN's rank or type; export the model itself")
    # The exporter may give the example's height and width as if they were fixed.
    sizes[2:] = [None] * len(sizes[2:])
    wide_type = torch.promote_types(dtype, torch.float32)
    builder = _GraphBuilder(graph, sizes, wide_type)
    if dtype == wide_type:
        return builder.lrn(x, parameters)
    y = builder.lrn(builder.apply("Cast", x, to=_ONNX_TYPES[wide_type]), parameters)
    return builder.apply("Cast", y, to=_ONNX_TYPES[dtype])


class _GraphBuilder(portable.OnnxBuilder):
    def __init__(self, graph: Any, sizes: Sequence[int | None], dtype: torch.dtype) -> None:
        super().__init__(sizes, graph.opset)
        self._graph, self._dtype = graph, dtype

    def apply(self, op_type: str, *inputs: Any, **attributes: Any) -> Any:
        # The exporter reads an attribute's type from the end of its name.
        typed = {
            name + ("_s" if isinstance(value, str) else "_i"): value
            for name, value in attributes.items()
        }
        return self._graph.op(op_type, *inputs, **typed)

    def number(self, value: float) -> Any:
        return self._graph.op("Constant", value_t=torch.tensor(value, dtype=self._dtype))

    def integers(self, *values: int) -> Any:
        return self._graph.op("Constant", value_t=torch.tensor(values, dtype=torch.int64))


torch.onnx.register_custom_op_symbolic("lrn_service::lrn", _translate, 7)
