"""Apply the operator or its gradient to a file, in process or on a server.

The output is a .npy file, or raw bytes if the input is. Files of any length go through a block at
a time. With --url, LRN_API_KEY is sent if it is set.
Example: lrn run in.npy -o out.npy --preset pytorch size=5 k=2
"""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, get_args

import numpy as np

from service import kernels
from service.analysis import blocks
from service.cli import operation
from service.cli.files import written_atomically
from service.cli.tensor_files import is_archive
from service.cli.terminal import UsageError, progress_bar
from service.client import Client
from service.errors import InvalidTensorError
from service.kernels.registry import BackendName
from service.spec.arrays import Array
from service.spec.layouts import as_nchw
from service.wire import npy

_BLOCK_BYTES = 8 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", help=operation.TENSOR_HELP)
    parser.add_argument("-o", "--output", type=Path, required=True, help="replaced only on success")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--url", help="a running service; by default the work is done in process")
    where.add_argument(
        "--backend", choices=get_args(BackendName), help="for work in process (default auto)"
    )
    operation.add_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    if is_archive(arguments.input) and is_archive(str(arguments.output)):
        raise UsageError(
            f"--output: the result is a .npy file, so do not name it {arguments.output}"
        )
    job = operation.from_flags(arguments)
    dtype, *others = (_working_type(each) for each in job.inputs)
    if others and others[0] != dtype:
        raise InvalidTensorError(
            f"{arguments.gradient}: expected {dtype.name} like the input, "
            f"found {job.inputs[1].dtype.name}"
        )
    with (
        _operator(arguments) as operate,
        _output(arguments.output, job, dtype) as out,
        progress_bar("block") as report,
    ):
        parts = blocks.cut(out, job.parameters, bool(others), _BLOCK_BYTES // dtype.itemsize)
        for done, block in enumerate(parts, 1):
            inputs = [_converted(each[block.box], dtype) for each in job.inputs]
            result = operate(*inputs, **job.parameters._asdict())
            blocks.copy(out[block.core], result[block.core_in_box])
            report(done, len(parts))
    if converted := sorted({each.dtype.name for each in job.inputs} - {dtype.name}):
        print(f"lrn: {' and '.join(converted)} was computed and saved in float32", file=sys.stderr)
    return 0


def _working_type(array: Array) -> np.dtype[Any]:
    return np.dtype("<f2" if array.dtype.name == "float16" else "<f4")


def _converted(array: Array, dtype: np.dtype[Any]) -> Array:
    try:
        with np.errstate(over="raise"):
            return blocks.read(array, dtype)
    except FloatingPointError:
        raise InvalidTensorError("a float64 value is too large to compute in float32") from None


@contextmanager
def _output(path: Path, job: operation.Operation, dtype: np.dtype[Any]) -> Iterator[Array]:
    """The output file as an N, C, H, W view."""
    if job.first.is_raw and job.descriptor:
        with written_atomically(path, job.descriptor.output.length) as memory:
            yield job.descriptor.output.view(memory)
        return
    x = job.first.array
    header = npy.write_header(dtype, x.shape)
    with written_atomically(path, len(header) + x.size * dtype.itemsize) as memory:
        memory[: len(header)] = header
        yield as_nchw(np.ndarray(x.shape, dtype, memory, len(header)), job.layout)


@contextmanager
def _operator(arguments: argparse.Namespace) -> Iterator[Callable[..., Array]]:
    name = "lrn_grad" if arguments.gradient else "lrn"
    if arguments.url is None:
        yield partial(getattr(kernels, name), backend=arguments.backend or "auto")
        return
    try:
        client = Client(arguments.url, api_key=os.environ.get("LRN_API_KEY"))
    except ValueError as error:
        raise UsageError(str(error)) from None
    with client:
        yield getattr(client, name)
