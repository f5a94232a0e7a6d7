"""What PyTorch's two ONNX exporters see in place of the operator."""

from collections.abc import Callable
from typing import Any

import torch
import torch.onnx
from torch import Tensor

from service.kernels.pytorch import composite
from service.spec.parameters import Parameters


def is_running() -> bool:
    # The last test is slow, so the cheap ones go first.
    tracing = torch.compiler.is_compiling() or torch.jit.is_tracing()
    return bool(tracing and torch.onnx.is_in_onnx_export())


def forward(x: Tensor, parameters: Parameters, operator: Callable[..., Tensor]) -> Tensor:
    if x.dtype == torch.float64 or not _fits_the_lrn_node(parameters):
        return composite.forward(x, parameters)
    # ONNX Runtime's LRN takes only four dimensions.
    images = x if x.dim() == 4 else x.flatten(2).unsqueeze(3)
    if torch.jit.is_tracing():
        result = operator(images, *parameters)  # `_legacy_node` translates it
    else:
        result = torch.onnx.ops.symbolic(
            "::LRN", [images], _attributes(parameters), dtype=x.dtype, shape=images.shape
        )
    return result if x.dim() == 4 else result.reshape_as(x)


def _fits_the_lrn_node(parameters: Parameters) -> bool:
    """ONNX Runtime refuses an even size, and an alpha or a beta that is not positive."""
    runs = parameters.local_size % 2 == 1 and parameters.alpha > 0 and parameters.beta > 0
    return runs and parameters.windowed_axes == (1,)


def _attributes(parameters: Parameters) -> dict[str, float]:
    return {
        "size": parameters.local_size,
        "alpha": float(parameters.alpha),
        "beta": float(parameters.beta),
        "bias": float(parameters.bias),
    }


def _legacy_node(graph: Any, x: Any, *constants: Any) -> Any:
    nodes = [each.node() for each in constants]
    scalars = (n.s("value") if n.kindOf("value") == "s" else n.t("value").item() for n in nodes)
    parameters = Parameters(*scalars)
    if not _fits_the_lrn_node(parameters):  # the model was traced before the export began
        raise NotImplementedError("this LRN has no ONNX node; export the model, not its trace")
    size, alpha, beta, bias = parameters[:4]
    return graph.op("LRN", x, size_i=size, alpha_f=alpha, beta_f=beta, bias_f=bias)


torch.onnx.register_custom_op_symbolic("lrn_service::lrn", _legacy_node, 9)
