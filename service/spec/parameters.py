"""The operator's scalar parameters and their rules, for descriptors and Python calls alike."""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from numbers import Real
from typing import Any, Literal, NamedTuple, TypedDict, TypeVar, get_args

import numpy as np

from ..errors import InvalidDescriptorError, safe_repr
from .hints import hint
from .layouts import NCHW, Layout, parse_layout_with_depth

UINT_MAX = 2**32 - 1
FLOAT32_OVERFLOW = 2.0**128 - 2.0**103  # the least number that float32 rounds to infinity

EvenWindow = Literal["AHEAD", "BEHIND"]
CrossChannelRegion = Literal["CHANNELS", "VOLUME"]

T = TypeVar("T")

_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
_BOOLEANS = {"true": True, "false": False}


class Options(TypedDict, total=False):
    """The keyword arguments that every `lrn` and `lrn_grad` takes beside `local_size`."""

    alpha: float
    beta: float
    bias: float
    cross_channel: bool
    even_window: EvenWindow
    cross_channel_region: CrossChannelRegion
    layout: Layout
    missing_axis_factor: int  # `presets.onednn` sets this, and `fitted_to_layout` applies it


class Parameters(NamedTuple):
    """Checked parameters, with DirectML's meaning."""

    local_size: int
    alpha: float = 0.0001
    beta: float = 0.75
    bias: float = 1.0
    cross_channel: bool = True
    even_window: EvenWindow = "AHEAD"
    cross_channel_region: CrossChannelRegion = "CHANNELS"

    @property
    def reach(self) -> tuple[int, int]:
        """How many elements a whole window has behind its centre, and how many ahead."""
        short, long = (self.local_size - 1) // 2, self.local_size // 2
        return (long, short) if self.even_window == "BEHIND" else (short, long)

    @property
    def windowed_axes(self) -> tuple[int, ...]:
        """Which of N, C, H and W the region spans."""
        if not self.cross_channel:
            return (2, 3)
        return (1, 2, 3) if self.cross_channel_region == "VOLUME" else (1,)


SCALAR_NAMES = tuple(name.title().replace("_", "") for name in Parameters._fields)


def scalar_fields(parameters: Parameters) -> dict[str, Any]:
    """The parameters under their names in a descriptor."""
    return dict(zip(SCALAR_NAMES, parameters, strict=True))


def to_float32(value: float) -> float:
    return float(np.float32(value))


def scalar(text: str) -> Any:
    """Convert text that spells a number or a boolean. Return any other text unchanged."""
    if _NUMBER.fullmatch(text):
        return int(text) if text.isdigit() and len(text) < 100 else float(text)
    return _BOOLEANS.get(text.lower(), text)


def whole_number(value: Any, lowest: int, highest: int) -> int:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if is_number and lowest <= value <= highest and value == int(value):
        return int(value)
    raise ValueError(
        f"expected a whole number from {lowest} to {highest}, found {safe_repr(value)}"
    )


def window_size(value: Any) -> int:
    return whole_number(value, 1, UINT_MAX)


def finite_float32(value: Any) -> float:
    if isinstance(value, Real) and not isinstance(value, bool):
        try:
            if abs(float(value)) < FLOAT32_OVERFLOW:
                return float(value)
        except OverflowError:
            pass
    hint = ""
    if isinstance(value, str):
        hint = "; write it with a decimal point" if "," in value else "; write it as a number"
    raise ValueError(f"expected a number that is finite in float32, found {safe_repr(value)}{hint}")


def parse_bool(value: Any) -> bool:
    if isinstance(value, (Real, np.bool_)) and value in (0, 1):
        return bool(value)
    raise ValueError(f"expected true, false, 1 or 0, found {safe_repr(value)}")


def one_of(choices: Any, prefix: str = "") -> Callable[[Any], Any]:
    """Make a rule that accepts a Literal's names, in any letter case, with or without `prefix`."""
    names = get_args(choices)

    def rule(value: Any) -> str:
        name = value.upper().removeprefix(prefix) if isinstance(value, str) else None
        if name is None or name not in names:
            raise ValueError(f"expected {' or '.join(names)}, found {safe_repr(value)}")
        return name

    return rule


def check_region(cross_channel: bool, region: CrossChannelRegion) -> None:
    if region == "VOLUME" and not cross_channel:
        raise ValueError("CrossChannelRegion VOLUME needs CrossChannel true, found false")


def checked(name: str, rule: Callable[..., T], *values: Any) -> T:
    """Call `rule(*values)`, and turn its ValueError into an error that names the argument."""
    try:
        return rule(*values)
    except ValueError as error:
        raise InvalidDescriptorError(f"{name}: {error}") from None


OPTION_RULES: dict[str, Callable[[Any], Any]] = {
    "alpha": finite_float32,
    "beta": finite_float32,
    "bias": finite_float32,
    "cross_channel": parse_bool,
    "even_window": one_of(EvenWindow),
    "cross_channel_region": one_of(CrossChannelRegion),
    "layout": parse_layout_with_depth,
}
_ARGUMENTS = ("local_size", *OPTION_RULES)


def fitted_to_layout(options: Mapping[str, Any]) -> Mapping[str, Any]:
    """Multiply alpha by `missing_axis_factor` once for each of H and W that the layout lacks.

    oneDNN divides by the size once for each spatial axis, and its preset cannot see the array.
    """
    if "missing_axis_factor" not in options:
        return options
    fitted = dict(options)
    factor = checked("missing_axis_factor", window_size, fitted.pop("missing_axis_factor"))
    layout = checked("layout", parse_layout_with_depth, fitted.get("layout", NCHW))
    alpha = checked("alpha", finite_float32, fitted.get("alpha", Parameters(1).alpha))
    fitted["alpha"] = alpha * factor ** (("H" not in layout) + ("W" not in layout))
    return fitted


def from_arguments(local_size: int, options: Mapping[str, Any]) -> tuple[Parameters, Layout]:
    """Check the arguments of a Python call."""
    values = {}
    for name, value in fitted_to_layout(options).items():
        if name not in OPTION_RULES:
            raise TypeError(f"unexpected argument {name!r}; {hint(name, _ARGUMENTS)}")
        values[name] = checked(name, OPTION_RULES[name], value)
    layout = values.pop("layout", NCHW)
    parameters = Parameters(checked("local_size", window_size, local_size), **values)
    region = parameters.cross_channel_region
    checked("cross_channel_region", check_region, parameters.cross_channel, region)
    if "D" in layout and parameters.windowed_axes != (1,):
        raise InvalidDescriptorError(
            f"layout: a D is allowed only where the region is across channels, found {layout}"
        )
    return parameters, layout


def from_arguments_cached(local_size: int, options: Mapping[str, Any]) -> tuple[Parameters, Layout]:
    """Check arguments as `from_arguments` does, with a cache that keeps small calls fast."""
    try:
        return _arguments_cache(local_size, **options)
    except TypeError:  # a value may be unhashable, and the uncached check gives a clearer error
        pass
    return from_arguments(local_size, options)


@lru_cache(maxsize=512, typed=True)  # True equals 1, but must not pass as a size
def _arguments_cache(local_size: int, /, **options: Any) -> tuple[Parameters, Layout]:
    return from_arguments(local_size, options)
