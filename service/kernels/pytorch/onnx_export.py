"""Lets PyTorch's two ONNX exporters write the operator as plain ONNX operators.

The `LRN` node is avoided, since ONNX Runtime and OpenVINO both compute it wrongly in places.
While an exporter traces a model, it sees `composite`. Only a model that `torch.jit.trace` recorded
earlier still holds our operator, and that is translated here.
"""

from functools import reduce
from typing import Any

import torch
import torch.onnx

from service.spec.parameters import Parameters


def is_running() -> bool:
    # The last test is slow, so the cheap ones go first.
    tracing = torch.compiler.is_compiling() or torch.jit.is_tracing()
    return bool(tracing and torch.onnx.is_in_onnx_export())


def _translate(graph: Any, x: Any, *constants: Any) -> Any:
    """Square, pad, add shifted slices, and divide."""
    nodes = [each.node() for each in constants]
    scalars = (n.s("value") if n.kindOf("value") == "s" else n.t("value").item() for n in nodes)
    parameters = Parameters(*scalars)
    rank, dtype = x.type().dim(), x.type().dtype()
    if rank is None or dtype is None:
        raise NotImplementedError("the trace hides an LRN's rank or type; export the model itself")
    wide_type = torch.promote_types(dtype, torch.float32)

    def constant(value: Any, dtype: torch.dtype = wide_type) -> Any:
        return graph.op("Constant", value_t=torch.tensor(value, dtype=dtype))

    def with_integers(name: str, since: int, source: Any, **lists: list[int]) -> Any:
        """These were attributes before the opset `since`, and are inputs from then on."""
        if graph.opset < since:
            return graph.op(name, source, **{f"{key}_i": each for key, each in lists.items()})
        return graph.op(name, source, *(constant(each, torch.int64) for each in lists.values()))

    wide = x if dtype == wide_type else graph.op("Cast", x, to_i=_ONNX_TYPES[wide_type])
    sums = graph.op("Mul", wide, wide)
    for axis in parameters.windowed_axes:
        length = x.type().varyingSizes()[axis] or parameters.local_size
        pads = [0] * (2 * rank)
        pads[axis], pads[rank + axis] = (min(reach, length - 1) for reach in parameters.reach)
        padded, halo = with_integers("Pad", 11, sums, pads=pads), sum(pads)
        shifted = (
            with_integers("Slice", 10, padded, starts=[at], ends=[at - halo or 2**62], axes=[axis])
            for at in range(halo + 1)
        )
        sums = reduce(lambda total, each: graph.op("Add", total, each), shifted)
    scaled = graph.op("Mul", sums, constant(parameters.alpha / parameters.local_size))
    denominator = graph.op("Add", scaled, constant(parameters.bias))
    y = graph.op("Div", wide, graph.op("Pow", denominator, constant(parameters.beta)))
    return y if dtype == wide_type else graph.op("Cast", y, to_i=_ONNX_TYPES[dtype])


_ONNX_TYPES = {torch.float32: 1, torch.float16: 10, torch.bfloat16: 16}

torch.onnx.register_custom_op_symbolic("lrn_service::lrn", _translate, 9)
