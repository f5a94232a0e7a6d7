"""One call of the SDK: its operands, how they split along N, and its progress."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_args

from service.client.calls import Encoding, Part, images_per_part
from service.client.shared import SharedArrays
from service.errors import InvalidDescriptorError, safe_repr
from service.spec import arrays
from service.spec.arrays import Array
from service.spec.parameters import from_arguments

Progress = Callable[[int, int], object]

# A smaller batch is just sent, and halved if it is refused.
_ASK_FOR_LIMITS_BYTES = 1 << 20


class Batch:
    def __init__(
        self,
        inputs: Sequence[Array],
        local_size: int,
        encoding: Encoding,
        out: Array | None,
        progress: Progress | None,
        options: Mapping[str, Any],
        shared: SharedArrays,
    ) -> None:
        if encoding not in get_args(Encoding):
            raise InvalidDescriptorError(
                f"encoding: expected binary or base64, found {safe_repr(encoding)}"
            )
        self._parameters, layout = from_arguments(local_size, options)
        self._operands = arrays.operands(inputs, out, layout, arrays.host_view)
        places = list(map(shared.place_of, self._operands))
        self._encoding: Encoding = "base64" if any(places) else encoding  # only JSON names regions
        self._shared, self._all_shared, self._progress = shared, all(places), progress
        self._images, self._done = len(self._operands[0]), 0
        self._reporting = threading.Lock()
        self.result = (
            arrays.returned_like(inputs[0], self._operands[-1], layout) if out is None else out
        )

    @property
    def may_need_splitting(self) -> bool:
        return self._images > 1 and self._operands[0].nbytes > _ASK_FOR_LIMITS_BYTES

    def spans(self, limits: Mapping[str, int], concurrency: int) -> list[range]:
        if self._all_shared:  # they take none of the body, nor of the server's memory
            limits = {name: limits[name] for name in limits if name == "max_tensor_bytes"}
        step = images_per_part(self._operands, self._encoding, limits, concurrency)
        return [range(self._images)[start : start + step] for start in range(0, self._images, step)]

    def part(self, span: range) -> Part:
        operands = [array[span.start : span.stop] for array in self._operands]
        by_json = self._encoding == "base64"
        places = [self._shared.place_of(array) if by_json else None for array in operands]
        return Part(self._parameters, operands, self._encoding, places)

    def report(self, span: range) -> None:
        with self._reporting:
            self._done += len(span)
            if self._progress:
                self._progress(self._done, self._images)


def halves(span: range) -> tuple[range, range]:
    return span[: len(span) // 2], span[len(span) // 2 :]
