"""The `lrn` command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from service.cli import check, compare, identify, run, serve, vectors
from service.cli.terminal import UsageError, print_lines
from service.errors import LrnError
from service.version import __version__

_EXIT_CODES = (
    "exit codes: 0 success, 1 the input was refused or the work failed, 2 wrong usage, "
    "3 compare found a mismatch or identify found nothing that fits, "
    "4 the data cannot tell the conventions apart"
)
# The extra that installs each optional package.
_EXTRAS = {"torch": "torch"} | dict.fromkeys(
    ["google", "matplotlib", "onnx", "onnx_ir", "safetensors"], "tools"
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        print_lines(f"{self.prog}: error: {message} (see {self.prog} --help)", file=sys.stderr)
        self.exit(2)


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a name's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    description = "DirectML's Local Response Normalization: serve it, run it, check it."
    parser = _Parser(prog="lrn", description=description, epilog=_EXIT_CODES, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"lrn-service {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (serve, run, check, compare, identify, vectors):
        summary = module.__doc__ or ""
        command = commands.add_parser(
            module.__name__.rpartition(".")[2],
            help=summary.partition("\n")[0],
            description=summary,
            epilog=_EXIT_CODES,
            allow_abbrev=False,
        )
        module.add_arguments(command)
        command.set_defaults(execute=module.execute, parser=command)
    arguments = parser.parse_args(argv)
    try:
        code = int(arguments.execute(arguments))
        sys.stdout.flush()
        return code
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except UsageError as error:
        arguments.parser.error(str(error))
    except LrnError as error:
        print_lines(f"lrn: error: {error.detail}", file=sys.stderr)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        print_lines(f"lrn: error: {place}{error.strerror or error}", file=sys.stderr)
    except ModuleNotFoundError as error:
        if not (extra := _EXTRAS.get((error.name or "").partition(".")[0])):
            raise
        print_lines(
            f"lrn: error: {error}; install the extra `{extra}`, as lrn-service[{extra}]",
            file=sys.stderr,
        )
    except KeyboardInterrupt:
        return 130
    return 1
