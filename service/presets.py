"""Other frameworks' LRN arguments, under their own names and defaults, as this operator's.

Each function returns keyword arguments: `lrn(x, **presets.pytorch(5, k=2))`.
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from .errors import InvalidDescriptorError, safe_repr
from .spec.parameters import (
    UINT_MAX,
    Options,
    checked,
    finite_float32,
    from_arguments,
    one_of,
    scalar,
    whole_number,
    window_size,
)

__all__ = ["caffe", "cudnn", "onednn", "onnx", "openvino", "pytorch", "tensorflow"]


class Arguments(Options):
    local_size: int


def onnx(size: int, alpha: float = 0.0001, beta: float = 0.75, bias: float = 1.0) -> Arguments:
    """ONNX's LRN."""
    return _arguments(checked("size", window_size, size), alpha, beta, bias)


def pytorch(size: int, alpha: float = 0.0001, beta: float = 0.75, k: float = 1.0) -> Arguments:
    """torch.nn.functional.local_response_norm."""
    size = checked("size", window_size, size)
    return _arguments(size, alpha, beta, k, even_window="AHEAD" if size % 2 else "BEHIND")


def tensorflow(
    depth_radius: int = 5, bias: float = 1.0, alpha: float = 1.0, beta: float = 0.5
) -> Arguments:
    """tf.nn.local_response_normalization, whose arrays are NHWC."""
    size = 2 * checked("depth_radius", whole_number, depth_radius, 0, UINT_MAX // 2) + 1
    return _arguments(size, alpha, beta, bias, alpha_factor=size, layout="NHWC")


def caffe(
    local_size: int = 5,
    alpha: float = 1.0,
    beta: float = 0.75,
    k: float = 1.0,
    norm_region: str = "ACROSS_CHANNELS",
) -> Arguments:
    """Caffe's LRN layer. Within a channel Caffe ignores k, and so does this."""
    size = checked("local_size", window_size, local_size)
    regions = Literal["ACROSS_CHANNELS", "WITHIN_CHANNEL"]
    region = checked("norm_region", one_of(regions), norm_region)
    if size % 2 == 0:
        raise InvalidDescriptorError(f"local_size: Caffe takes only odd sizes, found {size}")
    if region == "WITHIN_CHANNEL":
        return _centred(size, alpha, beta, 1.0, (2, 3))
    return _centred(size, alpha, beta, k, (1,))


def cudnn(n: int = 5, alpha: float = 0.0001, beta: float = 0.75, k: float = 2.0) -> Arguments:
    """cudnnSetLRNDescriptor's lrnN, lrnAlpha, lrnBeta and lrnK, within cuDNN's limits."""
    arguments = _arguments(checked("n", whole_number, n, 1, 16), alpha, beta, k)
    for name, value, least in (("k", k, 1e-5), ("beta", beta, 0.01)):
        if value < least:
            raise InvalidDescriptorError(f"{name}: cuDNN takes at least {least}, found {value}")
    return arguments


def onednn(
    local_size: int, alpha: float, beta: float, k: float, algorithm: str = "lrn_across_channels"
) -> Arguments:
    """oneDNN's LRN primitive; the other algorithm is lrn_within_channel."""
    algorithms = Literal["LRN_ACROSS_CHANNELS", "LRN_WITHIN_CHANNEL"]
    within = checked("algorithm", one_of(algorithms, "DNNL_"), algorithm) == "LRN_WITHIN_CHANNEL"
    size = checked("local_size", window_size, local_size)
    return _centred(size, alpha, beta, k, (2, 3) if within else (1,))


def openvino(
    axes: Sequence[int], alpha: float = 1.0, beta: float = 0.5, bias: float = 1.0, size: int = 5
) -> Arguments:
    """OpenVINO's LRN-1, with its Python defaults, for axes [1], [2, 3] and [1, 2, 3].

    An even size follows OpenVINO's code, which sums size - 1 elements. Its specification says
    size + 1.

    Its CPU plugin differs: that cuts bias to a whole number, and takes [1, 2, 3] for [2, 3].
    """
    numbers = checked("axes", _axes, axes)
    return _centred(checked("size", window_size, size), alpha, beta, bias, numbers)


def from_name(name: Any, arguments: Mapping[str, Any]) -> Arguments:
    """Call a preset whose name and arguments came from a command line or a request.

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
    result: Arguments = preset(**given)
    return result


_REGIONS: dict[tuple[int, ...], dict[str, Any]] = {
    (1,): {},
    (2, 3): {"cross_channel": False},
    (1, 2, 3): {"cross_channel_region": "VOLUME"},
}


def _axes(axes: Any) -> tuple[int, ...]:
    listed = axes if hasattr(axes, "__iter__") else [axes]
    numbers = tuple(sorted(whole_number(axis, -4, 3) % 4 for axis in listed))
    if numbers not in _REGIONS:
        raise ValueError(
            f"this operator sums over [1], [2, 3] or [1, 2, 3], found {safe_repr(axes)}; "
            "transpose the array so that the axes are one of those"
        )
    return numbers


def _centred(size: int, alpha: float, beta: float, bias: float, axes: tuple[int, ...]) -> Arguments:
    """An even size loses an element, yet alpha is divided by the whole size on every axis."""
    window = size - 1 + size % 2
    return _arguments(window, alpha, beta, bias, window / size ** len(axes), **_REGIONS[axes])


def _arguments(
    size: int, alpha: float, beta: float, bias: float, alpha_factor: float = 1, **options: Any
) -> Arguments:
    alpha = checked("alpha", finite_float32, alpha) * alpha_factor
    arguments: Any = {"alpha": alpha, "beta": beta, "bias": bias, **options}
    from_arguments(size, arguments)
    result: Arguments = {"local_size": size, **arguments}  # type: ignore[typeddict-item]
    return result
