"""The ways in which implementations read the same size and alpha."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple, get_args

from service.kernels.plan import axis_reach
from service.spec.layouts import Layout
from service.spec.parameters import UINT_MAX, EvenWindow, Parameters

LARGEST_SEARCHED_SIZE = 21
_SUMMED_AXES = {"channels": 1, "spatial": 2, "volume": 3}


class Convention(NamedTuple):
    layout: Layout
    region: str
    window: int
    side: EvenWindow
    reading: str  # of the user's size: "size", "radius", or "trimmed" to an odd window
    divisor: int | None  # of the user's alpha; None if they gave none

    def parameters(self, scale: float, beta: float, bias: float) -> Parameters:
        region = "VOLUME" if self.region == "volume" else "CHANNELS"
        across = self.region != "spatial"
        alpha = float(f"{scale * self.window:.9g}")
        return Parameters(self.window, alpha, beta, bias, across, self.side, region)  # type: ignore[arg-type]

    def reach(self, shape: tuple[int, ...]) -> tuple[tuple[int, int], ...]:
        """Elements behind and ahead on each NCHW axis, as far as the tensor has them."""
        parameters = self.parameters(scale=0, beta=0, bias=0)  # only its window matters
        return tuple(axis_reach(parameters, axis, length) for axis, length in enumerate(shape))

    def describe(self) -> str:
        window = "the whole axis" if self.window > 10**9 else f"window {self.window}"
        notes = {"size": "", "radius": " (size is a radius)", "trimmed": " (even size, less one)"}
        side = "" if self.window % 2 else f", extra element {self.side.lower()}"
        divisor = {None: "", 1: ", alpha undivided"}.get(self.divisor, f", alpha / {self.divisor}")
        return f"{self.layout}, {self.region}, {window}{notes[self.reading]}{side}{divisor}"

    def frameworks(self) -> list[str]:
        """Those that compute this from the user's numbers."""
        size = self.window + (self.reading == "trimmed")
        odd, across = size % 2 == 1, self.region == "channels"
        by_size = self.reading != "radius" and self.divisor in (None, size)
        by_count = self.reading != "radius" and self.divisor in (
            None,
            size ** _SUMMED_AXES[self.region],
        )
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


def conventions(size: int | None, alpha_known: bool) -> Iterator[Convention]:
    """The plainest readings come first."""
    for layout, region in product(("NCHW", "NHWC"), _SUMMED_AXES):
        for window, reading in _windows(size, alpha_known):
            base = window + (reading == "trimmed")
            divisors = dict.fromkeys(
                [base, base ** _SUMMED_AXES[region], 1] if alpha_known else [None]
            )
            sides = get_args(EvenWindow)[: 2 - window % 2]
            for side, divisor in product(sides, divisors):
                yield Convention(layout, region, window, side, reading, divisor)


def _windows(size: int | None, alpha_known: bool) -> Iterator[tuple[int, str]]:
    for each in [size] if size else range(1, LARGEST_SEARCHED_SIZE + 1):
        yield each, "size"
        if each % 2 == 0 and (size or alpha_known):
            yield each - 1, "trimmed"
    if not size:
        yield UINT_MAX, "size"
    elif 2 * size + 1 <= UINT_MAX:
        yield 2 * size + 1, "radius"
