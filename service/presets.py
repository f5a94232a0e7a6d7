"""Translates other frameworks' LRN arguments into this operator's.

Each function takes a framework's own names and defaults, and returns keyword arguments:
`lrn(x, **presets.pytorch(5, k=2))`.
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict, cast

from .errors import InvalidDescriptorError, safe_repr
from .spec.layouts import Layout, parse_layout_with_depth
from .spec.parameters import (
    UINT_MAX,
    CrossChannelRegion,
    EvenWindow,
    checked,
    finite_float32,
    fitted_to_layout,
    from_arguments,
    one_of,
    scalar,
    whole_number,
    window_size,
)

__all__ = ["caffe", "cudnn", "onednn", "onnx", "openvino", "pytorch", "tensorflow"]


# Each type lists only the keys that its presets set, so a caller can pass other keywords as well.
class Arguments(TypedDict):
    local_size: int
    alpha: float
    beta: float
    bias: float


class PyTorchArguments(Arguments):
    even_window: EvenWindow


class TensorFlowArguments(Arguments):
    layout: Layout


class RegionArguments(Arguments, total=False):
    cross_channel: bool
    cross_channel_region: CrossChannelRegion
    missing_axis_factor: int


def onnx(size: int, alpha: float = 0.0001, beta: float = 0.75, bias: float = 1.0) -> Arguments:
    """ONNX's LRN. For example, `lrn(x, **presets.onnx(5, bias=2))`."""
    return _arguments(checked("size", window_size, size), alpha, beta, bias)


def pytorch(
    size: int, alpha: float = 0.0001, beta: float = 0.75, k: float = 1.0
) -> PyTorchArguments:
    """torch.nn.functional.local_response_norm. For example, `lrn(x, **presets.pytorch(4, k=2))`."""
    size, k = checked("size", window_size, size), checked("k", finite_float32, k)
    return {**_arguments(size, alpha, beta, k), "even_window": "AHEAD" if size % 2 else "BEHIND"}


def tensorflow(
    depth_radius: int = 5,
    bias: float = 1.0,
    alpha: float = 1.0,
    beta: float = 0.5,
    *,
    layout: Layout = "NHWC",
) -> TensorFlowArguments:
    """tf.nn.local_response_normalization, whose arrays are NHWC unless `layout` says otherwise.

    For example, `lrn(image, **presets.tensorflow(2, layout="HWC"))`.
    """
    size = 2 * checked("depth_radius", whole_number, depth_radius, 0, UINT_MAX // 2) + 1
    layout = checked("layout", parse_layout_with_depth, layout)
    return {**_arguments(size, alpha, beta, bias, alpha_factor=size), "layout": layout}


def caffe(
    local_size: int = 5,
    alpha: float = 1.0,
    beta: float = 0.75,
    k: float = 1.0,
    norm_region: str = "ACROSS_CHANNELS",
) -> RegionArguments:
    """Caffe's LRN layer. Within a channel Caffe ignores k, and so does this.

    For example, `lrn(x, **presets.caffe(3, alpha=5e-5, norm_region="WITHIN_CHANNEL"))`.
    """
    size = checked("local_size", window_size, local_size)
    regions = Literal["ACROSS_CHANNELS", "WITHIN_CHANNEL"]
    region = checked("norm_region", one_of(regions), norm_region)
    if size % 2 == 0:
        raise InvalidDescriptorError(f"local_size: Caffe takes only odd sizes, found {size}")
    if region == "WITHIN_CHANNEL":
        return _with_odd_window(size, alpha, beta, 1.0, (2, 3))
    return _with_odd_window(size, alpha, beta, checked("k", finite_float32, k), (1,))


def cudnn(n: int = 5, alpha: float = 0.0001, beta: float = 0.75, k: float = 2.0) -> Arguments:
    """cudnnSetLRNDescriptor's lrnN, lrnAlpha, lrnBeta and lrnK, within cuDNN's limits.

    For example, `lrn(x, **presets.cudnn(5, k=1))`.
    """
    n, k = checked("n", whole_number, n, 1, 16), checked("k", finite_float32, k)
    arguments = _arguments(n, alpha, beta, k)
    for name, value, least in (("k", k, 1e-5), ("beta", beta, 0.01)):
        if value < least:
            raise InvalidDescriptorError(f"{name}: cuDNN takes at least {least}, found {value}")
    return arguments


def onednn(
    local_size: int, alpha: float, beta: float, k: float, algorithm: str = "lrn_across_channels"
) -> RegionArguments:
    """oneDNN's LRN primitive. The other algorithm is lrn_within_channel.

    For example, `lrn(x, **presets.onednn(5, 1e-4, 0.75, 1))`.
    """
    algorithms = Literal["LRN_ACROSS_CHANNELS", "LRN_WITHIN_CHANNEL"]
    within = checked("algorithm", one_of(algorithms, "DNNL_"), algorithm) == "LRN_WITHIN_CHANNEL"
    size, k = checked("local_size", window_size, local_size), checked("k", finite_float32, k)
    if within:
        return {**_with_odd_window(size, alpha, beta, k, (2, 3)), "missing_axis_factor": size}
    return _with_odd_window(size, alpha, beta, k, (1,))


def openvino(
    axes: Sequence[int], alpha: float = 1.0, beta: float = 0.5, bias: float = 1.0, size: int = 5
) -> RegionArguments:
    """OpenVINO's LRN-1, with its Python defaults, for axes [1], [2, 3] and [1, 2, 3].

    For example, `lrn(x, **presets.openvino([2, 3], size=3))`.

    An even size follows OpenVINO's code, which sums size - 1 elements. Its specification says
    size + 1.

    OpenVINO's CPU plugin differs: it truncates bias to an integer, and treats [1, 2, 3] as [2, 3].
    """
    numbers = checked("axes", _axes, axes)
    return _with_odd_window(checked("size", window_size, size), alpha, beta, bias, numbers)


def from_name(name: Any, arguments: Mapping[str, Any], layout: Any = None) -> dict[str, Any]:
    """Call a preset whose name and arguments came from a command line or a request.

    `layout` is the array's layout, if the caller gave one separately. The result holds only the
    operator's parameters and a layout.

    Raises TypeError if there is no such preset, or if it does not take those arguments.
    """
    if not isinstance(name, str) or name.lower() not in __all__:
        raise TypeError(f"expected one of {', '.join(__all__)}, found {safe_repr(name)}")
    preset = globals()[name.lower()]
    signature = inspect.signature(preset)
    takes = f"{name.lower()} takes {', '.join(signature.parameters)}"
    if unknown := [key for key in arguments if key not in signature.parameters]:
        raise TypeError(f"{takes}, found {safe_repr(unknown[0])}")
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise TypeError(f"{takes}: {error}") from None
    given = dict(arguments)
    if isinstance(given.get("axes"), str):  # a list in text, such as 2,3 or [2, 3]
        given["axes"] = [scalar(each.strip()) for each in given["axes"].strip("[]").split(",")]
    return dict(fitted_to_layout(preset(**given) | ({} if layout is None else {"layout": layout})))


_AXES = ((1,), (2, 3), (1, 2, 3))


def _axes(axes: Any) -> tuple[int, ...]:
    listed = axes if hasattr(axes, "__iter__") else [axes]
    numbers = tuple(sorted(whole_number(axis, -4, 3) % 4 for axis in listed))
    if numbers not in _AXES:
        raise ValueError(
            f"this operator sums over [1], [2, 3] or [1, 2, 3], found {safe_repr(axes)}; "
            "transpose the array so that the axes are one of those"
        )
    return numbers


def _with_odd_window(
    size: int, alpha: float, beta: float, bias: float, axes: tuple[int, ...]
) -> RegionArguments:
    """Translate for a framework that makes even sizes odd, and divides by size on each axis."""
    window = size - 1 + size % 2
    arguments = cast(
        RegionArguments, _arguments(window, alpha, beta, bias, window / size ** len(axes))
    )
    if axes == (2, 3):
        arguments["cross_channel"] = False
    if axes == (1, 2, 3):
        arguments["cross_channel_region"] = "VOLUME"
    return arguments


def _arguments(
    size: int, alpha: float, beta: float, bias: float, alpha_factor: float = 1
) -> Arguments:
    alpha = checked("alpha", finite_float32, alpha) * alpha_factor
    from_arguments(size, {"alpha": alpha, "beta": beta, "bias": bias})  # refuses what is not finite
    return {"local_size": size, "alpha": alpha, "beta": beta, "bias": bias}
