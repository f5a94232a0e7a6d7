"""Checks one call's tensors, splits them along N into requests, and reports progress."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_args

import numpy as np

from ..errors import InvalidDescriptorError, InvalidTensorError, safe_repr
from ..spec import arrays
from ..spec.arrays import INPUT_NAMES, Array
from ..spec.parameters import from_arguments_cached
from .messages import Encoding, Part
from .shared import SdkRegion, SharedArrays

Progress = Callable[[int, int], object]

_ENCODINGS = get_args(Encoding)
# A smaller batch is sent without asking for the server's limits, and halved if it is refused.
_ASK_FOR_LIMITS_BYTES = 1 << 20
_LARGEST_PART_BYTES = 64 << 20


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
        if encoding not in _ENCODINGS:
            raise InvalidDescriptorError(
                f"encoding: expected binary or base64, found {safe_repr(encoding)}"
            )
        self._parameters, layout = from_arguments_cached(local_size, options)
        *given, self._out = arrays.operands(inputs, out, layout, arrays.host_view)
        self._result = (
            arrays.to_callers_format(inputs[0], self._out, layout) if out is None else out
        )
        names = (*INPUT_NAMES[: len(given)], "out")
        self._regions = [
            _usable_region(name, array, shared)
            for name, array in zip(names, (*given, self._out), strict=True)
        ]
        self._operands = [*given, self._out]
        if out is not None and any(map(self._overlaps_out, given, self._regions)):
            # The result goes to a new array first, so that a failed call leaves its input alone.
            self._operands[-1], self._regions[-1] = arrays.empty_like(self._out), None
        self.output_region = self._regions[-1]
        self._encoding, self._progress = encoding, progress
        self._images, self._done = len(self._out), 0
        self._reporting = threading.Lock()

    def _overlaps_out(self, array: Array, region: SdkRegion | None) -> bool:
        if region or self._regions[-1]:  # a region is mapped once, so comparing addresses is enough
            return np.may_share_memory(array, self._out)
        return arrays.may_overlap(array, self._out)

    @property
    def may_need_splitting(self) -> bool:
        return self._images > 1 and self._out.nbytes > _ASK_FOR_LIMITS_BYTES

    def spans(self, limits: Mapping[str, float], concurrency: int) -> list[range]:
        """Split the batch into the range of images for each request."""
        step = self._images_per_part(limits, concurrency) if limits else self._images
        return [range(self._images)[start : start + step] for start in range(0, self._images, step)]

    def _images_per_part(self, limits: Mapping[str, float], concurrency: int) -> int:
        """Keep the batch whole if it fits. If not, size parts so that `concurrency` of them fit."""
        by_size, by_memory = limits.get("max_tensor_bytes", math.inf), math.inf
        if not all(self._regions):  # shared tensors count toward no limit on bodies or memory
            inputs = len(self._operands) - 1
            as_text = self._encoding == "base64" or any(self._regions)
            body_per_byte = 4 / 3 * inputs if as_text else inputs
            memory_per_byte = 2.5 * body_per_byte if as_text else inputs + 1
            # The margins cover the server's rounding of buffers, its scratch and the descriptor.
            by_memory = 0.85 * limits.get("max_request_memory_bytes", math.inf) / memory_per_byte
            body = limits.get("max_body_bytes", math.inf) - (1024 if as_text else 0)
            by_size = min(by_size, body / body_per_byte)
        if self._out.nbytes <= min(by_size, by_memory):
            return self._images
        part_bytes = min(by_size, by_memory / concurrency, _LARGEST_PART_BYTES)
        return max(1, int(part_bytes * self._images // self._out.nbytes))

    def part(self, span: range) -> Part:
        operands = [array[span.start : span.stop] for array in self._operands]
        regions = [each if each and each.is_shared else None for each in self._regions]
        return Part(self._parameters, operands, self._encoding, regions)

    def report(self, span: range) -> None:
        """Report the progress of a split batch. `finish` reports one that was sent whole."""
        if self._progress and len(span) < self._images:
            with self._reporting:
                self._done += len(span)
                self._progress(self._done, self._images)

    def finish(self) -> Array:
        """The result, once every part has been answered."""
        if self._progress and not self._done:
            self._progress(self._images, self._images)
        if self._operands[-1] is not self._out:
            self._out[...] = self._operands[-1]
        return self._result


def _usable_region(name: str, array: Array, shared: SharedArrays) -> SdkRegion | None:
    """The array's region, if it has one and a descriptor can express its strides."""
    if (region := shared.region_of(array)) is None:
        return None
    if region.in_doubt:
        raise InvalidTensorError(
            f"{name}: an unanswered call may still write this shared array; make a new one"
        )
    steps = [step for step, size in zip(array.strides, array.shape, strict=True) if size > 1]
    if not array.dtype.isnative or any(step < 0 or step % array.itemsize for step in steps):
        return None
    return region
