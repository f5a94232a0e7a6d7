"""The operator's scalar parameters and their rules, for descriptors and Python calls alike."""

import math
import struct
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from numbers import Real
from typing import Any, Literal, NamedTuple, TypedDict, TypeVar, get_args

import numpy as np

from service.errors import InvalidDescriptorError, shown

UINT_MAX = 2**32 - 1

EvenWindow = Literal["AHEAD", "BEHIND"]
Region = Literal["CHANNELS", "VOLUME"]
Layout = Literal["NCHW", "NHWC"]

T = TypeVar("T")


class Options(TypedDict, total=False):
    """The keyword arguments that every `lrn` and `lrn_grad` takes beside `local_size`."""

    alpha: float
    beta: float
    bias: float
    cross_channel: bool
    even_window: EvenWindow
    cross_channel_region: Region
    layout: Layout


class Parameters(NamedTuple):
    """Checked parameters, with DirectML's meaning."""

    local_size: int
    alpha: float = 0.0001
    beta: float = 0.75
    bias: float = 1.0
    cross_channel: bool = True
    even_window: EvenWindow = "AHEAD"
    cross_channel_region: Region = "CHANNELS"


SCALAR_NAMES = tuple(name.title().replace("_", "") for name in Parameters._fields)


def scalar_fields(parameters: Parameters) -> dict[str, Any]:
    """The parameters under their names in a descriptor."""
    return dict(zip(SCALAR_NAMES, parameters, strict=True))


def to_float32(value: float) -> float:
    rounded: float = struct.unpack("<f", struct.pack("<f", value))[0]
    return rounded


def whole_number(value: Any, lowest: int, highest: int) -> int:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if is_number and lowest <= value <= highest and value == int(value):
        return int(value)
    raise ValueError(f"expected a whole number from {lowest} to {highest}, found {shown(value)}")


def window_size(value: Any) -> int:
    return whole_number(value, 1, UINT_MAX)


def finite_float32(value: Any) -> float:
    if isinstance(value, Real) and not isinstance(value, bool):
        try:
            if math.isfinite(to_float32(float(value))):
                return float(value)
        except OverflowError:
            pass
    hint = ""
    if isinstance(value, str):
        hint = "; write it with a decimal point" if "," in value else "; write it as a number"
    raise ValueError(f"expected a number that is finite in float32, found {shown(value)}{hint}")


def truth(value: Any) -> bool:
    if isinstance(value, Real | np.bool_) and value in (0, 1):
        return bool(value)
    raise ValueError(f"expected true, false, 1 or 0, found {shown(value)}")


def one_of(choices: Any, prefix: str = "") -> Callable[[Any], Any]:
    """A rule for the names of a Literal, in any letter case and with or without `prefix`."""
    names = get_args(choices)

    def rule(value: Any) -> str:
        name = value.upper().removeprefix(prefix) if isinstance(value, str) else None
        if name is None or name not in names:
            raise ValueError(f"expected {' or '.join(names)}, found {shown(value)}")
        return name

    return rule


def check_region(cross_channel: bool, region: Region) -> None:
    if region == "VOLUME" and not cross_channel:
        raise ValueError("CrossChannelRegion VOLUME needs CrossChannel true, found false")


def checked(name: str, rule: Callable[..., T], *values: Any) -> T:
    """Apply a rule, and name the argument if it fails."""
    try:
        return rule(*values)
    except ValueError as error:
        raise InvalidDescriptorError(f"{name}: {error}") from None


OPTION_RULES: dict[str, Callable[[Any], Any]] = {
    "alpha": finite_float32,
    "beta": finite_float32,
    "bias": finite_float32,
    "cross_channel": truth,
    "even_window": one_of(EvenWindow),
    "cross_channel_region": one_of(Region),
    "layout": one_of(Layout),
}


def from_arguments(local_size: int, options: Mapping[str, Any]) -> tuple[Parameters, Layout]:
    """Check the arguments of a Python call."""
    values = {}
    for name, value in options.items():
        if name not in OPTION_RULES:
            nearest = get_close_matches(name.lower(), OPTION_RULES, 1, 0)[0]
            raise TypeError(f"unexpected argument {name!r}; the nearest known one is {nearest!r}")
        values[name] = checked(name, OPTION_RULES[name], value)
    layout = values.pop("layout", "NCHW")
    parameters = Parameters(checked("local_size", window_size, local_size), **values)
    region = parameters.cross_channel_region
    checked("cross_channel_region", check_region, parameters.cross_channel, region)
    return parameters, layout
