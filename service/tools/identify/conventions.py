"""The different ways in which implementations interpret the same size and alpha."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple, get_args

from service.kernels.plan import axis_reach
from service.spec.layouts import Layout
from service.spec.parameters import UINT_MAX, CrossChannelRegion, EvenWindow, Parameters

MAX_SEARCHED_SIZE = 21
# The layouts that are tried for an array of each rank, when the user names none.
USUAL_LAYOUTS = {1: ("C",), 2: ("NC", "CW"), 3: ("CHW", "HWC", "NCW"), 4: ("NCHW", "NHWC")}
_SUMMED_AXES = {"channels": 1, "spatial": 2, "volume": 3}
_READINGS = {
    "size": "",
    "radius": " (size is a radius)",
    "trimmed": " (even size, less one)",
    "extended": " (even size, plus one)",
}


class Convention(NamedTuple):
    layout: Layout
    region: str
    window: int
    side: EvenWindow
    reading: str  # how the user's size became the window: a key of _READINGS
    divisor: int | None  # what the user's alpha is divided by; None if they gave no alpha

    def parameters(self, scale: float, beta: float, bias: float) -> Parameters:
        region: CrossChannelRegion = "VOLUME" if self.region == "volume" else "CHANNELS"
        across = self.region != "spatial"
        alpha = float(f"{scale * self.window:.9g}")
        return Parameters(self.window, alpha, beta, bias, across, self.side, region)

    def reach(self, shape: tuple[int, ...]) -> tuple[tuple[int, int], ...]:
        """Return how far the window reaches behind and ahead on each NCHW axis of this shape."""
        parameters = self.parameters(scale=0, beta=0, bias=0)  # only its window matters
        return tuple(axis_reach(parameters, axis, length) for axis, length in enumerate(shape))

    def describe(self) -> str:
        window = "the whole axis" if self.window > 10**9 else f"window {self.window}"
        side = "" if self.window % 2 else f", extra element {self.side.lower()}"
        divisor = {None: "", 1: ", alpha undivided"}.get(self.divisor, f", alpha / {self.divisor}")
        return f"{self.layout}, {self.region}, {window}{_READINGS[self.reading]}{side}{divisor}"

    def frameworks(self) -> list[str]:
        """Name the frameworks that compute this from the user's numbers."""
        size = _nominal_size(self.window, self.reading)
        odd, across = size % 2 == 1, self.region == "channels"
        if self.reading == "extended":
            divisors = {"Chainer on a CPU": 1, "ncnn": size} if across else {}
            return [name for name, each in divisors.items() if self.divisor in (None, each)]
        is_radius, count = self.reading == "radius", size ** _SUMMED_AXES[self.region]
        by_size = not is_radius and self.divisor in (None, size)
        by_count = not is_radius and self.divisor in (None, count)
        whole = self.reading == "size"
        ahead = whole and self.side == "AHEAD"
        centred = self.window % 2 == 1
        matches = {
            "DirectML": ahead and by_size and self.region != "volume",
            "ONNX": ahead and by_size and across,
            "cuDNN": ahead and by_size and across and size <= 16,
            "PyTorch": whole and by_size and across and (odd or self.side == "BEHIND"),
            "Caffe": odd and by_count and self.region != "volume",
            "oneDNN": centred and by_count and self.region != "volume",
            "OpenVINO": centred and by_count,
            "TensorFlow": odd and across and self.layout == "NHWC" and self.divisor in (None, 1),
        }
        return [name for name, match in matches.items() if match]


def conventions(
    size: int | None, alpha_known: bool, layouts: Sequence[Layout]
) -> Iterator[Convention]:
    """Yield every convention that fits what the user knows, the simplest first."""
    for layout, region in product(layouts, _SUMMED_AXES):
        for window, reading in _windows(size, alpha_known):
            base = _nominal_size(window, reading)
            divisors = dict.fromkeys([base, base ** _SUMMED_AXES[region], 1])
            sides = get_args(EvenWindow)[: 2 - window % 2]
            for side, divisor in product(sides, divisors if alpha_known else [None]):
                yield Convention(layout, region, window, side, reading, divisor)


def _nominal_size(window: int, reading: str) -> int:
    """Return the size before it was made odd. Frameworks divide alpha by this one."""
    return window + {"trimmed": 1, "extended": -1}.get(reading, 0)


def _windows(size: int | None, alpha_known: bool) -> Iterator[tuple[int, str]]:
    sizes = [size] if size else range(1, MAX_SEARCHED_SIZE + 1)
    yield from ((each, "size") for each in sizes)
    if size or alpha_known:  # otherwise these would only repeat the odd windows above
        for each in (each for each in sizes if each % 2 == 0):
            yield each - 1, "trimmed"
            yield each + 1, "extended"
    if not size:
        yield UINT_MAX, "size"
    elif 2 * size + 1 <= UINT_MAX:
        yield 2 * size + 1, "radius"
