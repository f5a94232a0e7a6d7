"""Apply the operator or its gradient to a file, in process or on a server.

The output is a .npy file, or raw bytes if the input is. Files of any length go through a block at
a time. With --url, LRN_API_KEY is sent if it is set.
Example: lrn run in.npy -o out.npy --preset pytorch size=5 k=2
"""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import get_args

from service.cli import operands
from service.cli.terminal import argparse_type, print_lines
from service.errors import InvalidSettingError, UnauthorizedError
from service.kernels import threads
from service.kernels.registry import BackendName
from service.spec.parameters import whole_number
from service.tools import run, workload
from service.tools.files.opening import failing_if_changed
from service.tools.files.outputs import replacing
from service.tools.files.tensors import file_of
from service.tools.messages import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", help=operands.TENSOR_HELP)
    parser.add_argument(
        "-o", "--output", dest="result", metavar="FILE", required=True, help="replaced on success"
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--url", help="a running service; by default the work is done in process")
    where.add_argument(
        "--backend", choices=get_args(BackendName), help="for work in process (default auto)"
    )
    parser.add_argument(
        "--threads",
        type=argparse_type(lambda value: whole_number(value, 1, threads.MAX_THREADS)),
        metavar="N",
        help="the most threads on the CPU (default LRN_THREADS, OMP_NUM_THREADS or every core)",
    )
    operands.add_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    if arguments.threads and (arguments.url or arguments.backend == "cuda"):
        raise UsageError("--threads is for work on this CPU, so it cannot join --url or cuda")
    sources = [file_of(each) for each in (arguments.input, arguments.gradient) if each]
    run.check_result_path(arguments.result, arguments.descriptor, sources)
    if not arguments.url:
        _set_threads(arguments.threads)
    with replacing(arguments.result) as [file], failing_if_changed(sources):
        work = operands.from_flags(arguments)
        run.check_result_type(work, arguments.result)
        with _lrn_function(arguments, work) as compute:
            converted = run.write_result(work, compute, file)
    if converted:
        note = f"lrn: {' and '.join(converted)} was computed and saved in float32"
        print_lines(note, file=sys.stderr)
    return 0


def _set_threads(count: int | None) -> None:
    threads.set_thread_count(count)
    try:
        threads.thread_count()  # it checks LRN_THREADS
    except ValueError as error:
        raise UsageError(str(error)) from None


@contextmanager
def _lrn_function(
    arguments: argparse.Namespace, work: workload.Workload
) -> Iterator[run.LrnFunction]:
    """Yield `lrn` or `lrn_grad`. It runs on the server that --url names, or else in process."""
    if not arguments.url:
        yield run.in_process(work, arguments.backend or "auto")
        return
    from service.client import Client  # httpx is slow to import

    key = os.environ.get("LRN_API_KEY")
    try:
        client = Client(arguments.url, api_key=key)
    except InvalidSettingError as error:
        raise UsageError(error.detail.replace("api_key", "LRN_API_KEY")) from None
    try:
        with client:
            yield client.lrn_grad if arguments.gradient else client.lrn
    except UnauthorizedError:
        problem = "refused the key in LRN_API_KEY" if key else "needs a key; set LRN_API_KEY"
        raise UnauthorizedError(f"the server {problem}") from None
