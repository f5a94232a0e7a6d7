"""A body of raw tensors, one after the other: which lengths it may have, and where each starts."""

from collections.abc import Mapping
from itertools import accumulate, product

from ..errors import InvalidTensorError
from ..spec.tensor_descriptor import TensorDescriptor

Tensors = Mapping[str, TensorDescriptor]


def longest(tensors: Tensors) -> int:
    return sum(tensor.accepted_lengths[-1] for tensor in tensors.values())


def realigning_bytes(tensors: Tensors) -> int:
    """The memory for repacking the second tensor, if the first one's padding may misalign it."""
    first, *others = tensors.values()
    unaligned = others and first.length % first.dtype.itemsize
    return 2 * first.packed_bytes if unaligned else 0


def offsets(tensors: Tensors, length: int) -> tuple[int, ...]:
    """Return where each tensor starts in a body of `length` bytes, or raise if that is wrong."""
    if len(tensors) == 1 and length in next(iter(tensors.values())).accepted_lengths:
        return (0,)
    fitting = [lengths for lengths in _length_combinations(tensors) if sum(lengths) == length]
    if not fitting:
        raise wrong_length(tensors, length)
    if len(fitting) > 1:
        splits = " or ".join(" + ".join(map(str, lengths)) for lengths in fitting)
        raise InvalidTensorError(
            f"{' and '.join(tensors)}: {length} bytes could be {splits}; pad both or neither"
        )
    return (0, *accumulate(fitting[0][:-1]))


def wrong_length(tensors: Tensors, found: int | str) -> InvalidTensorError:
    expected = " or ".join(map(str, sorted(set(map(sum, _length_combinations(tensors))))))
    first = next(iter(tensors.values()))
    return InvalidTensorError(
        f"{' and '.join(tensors)}: expected {expected} bytes for {first.data_type} "
        f"{list(first.sizes)}, found {found}"
    )


def _length_combinations(tensors: Tensors) -> list[tuple[int, ...]]:
    return list(product(*(tensor.accepted_lengths for tensor in tensors.values())))
