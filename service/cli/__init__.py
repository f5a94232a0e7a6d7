"""The `lrn` command: its flags, and what it prints. The work is in `service.tools`.

Start with `main`, below. Each subcommand is a module with `add_arguments` and `execute`, and its
docstring is its help. Everything is printed through `terminal`.
"""

import argparse
import io
import os
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from service.cli.terminal import print_lines, write
from service.errors import LrnError
from service.tools.messages import UsageError
from service.version import __version__

_COMMANDS = ("serve", "run", "check", "rewrite", "compare", "identify", "vectors")
_EXIT_CODES = (
    "exit codes: 0 success, 1 the input was refused or the work failed, 2 wrong usage, "
    "3 compare found a mismatch, identify found nothing that fits, or rewrite left an LRN or "
    "failed its verification, 4 the data cannot tell, or rewrite could not verify the model"
)
# The extra that installs each optional package.
_EXTRAS = {"torch": "torch"} | dict.fromkeys(
    ["google", "matplotlib", "onnx", "onnx_ir", "onnxruntime", "safetensors"], "tools"
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        print_lines(f"{self.prog}: error: {message} (see {self.prog} --help)", file=sys.stderr)
        self.exit(2)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line and return its exit code. An error is one line on standard error."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may not cover every file name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            return _execute(list(sys.argv[1:] if argv is None else argv))
        finally:
            write("")  # flush now, while a failure can still be reported
    except LrnError as error:
        message = error.detail
    except BrokenPipeError:  # the reader, such as `head`, has closed the pipe
        return 1
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except MemoryError as error:
        message = f"out of memory. {error}".strip()
    except ModuleNotFoundError as error:
        if not (extra := _EXTRAS.get((error.name or "").partition(".")[0])):
            raise
        message = f"{error}; install the extra `{extra}`, as lrn-service[{extra}]"
    except KeyboardInterrupt:
        return 130
    print_lines(f"lrn: error: {message}", file=sys.stderr)
    return 1


def _execute(argv: list[str]) -> int:
    description = "DirectML's Local Response Normalization: serve it, run it, check it."
    parser = _Parser(prog="lrn", description=description, epilog=_EXIT_CODES, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"lrn-service {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    chosen = [name for name in argv[:1] if name in _COMMANDS]
    for name in chosen or _COMMANDS:  # importing only one command makes the start quicker
        module = import_module(f"service.cli.{name}")
        summary = module.__doc__ or ""
        command = commands.add_parser(
            name,
            help=summary.partition("\n")[0],
            description=summary,
            epilog=_EXIT_CODES,
            allow_abbrev=False,
        )
        if name != "serve":  # for `serve`, an empty flag overrides an environment variable
            command.register("type", None, _not_empty)
            command.register("type", Path, lambda text: Path(_not_empty(text)))
        module.add_arguments(command)
        command.set_defaults(execute=module.execute, parser=command)
    argv = _fix_equals_signs(argv)
    if chosen and "--" not in argv:  # before Python 3.13, intermixed parsing loses the "--"
        arguments = command.parse_intermixed_args(_move_preset_last(argv[1:]))
    else:
        arguments = parser.parse_args(argv)
    try:
        return int(arguments.execute(arguments))
    except UsageError as error:
        failed: _Parser = arguments.parser
        failed.error(str(error))


def _not_empty(text: str) -> str:
    """Refuse an empty argument, which is what an unset shell variable leaves."""
    if not text:
        raise argparse.ArgumentTypeError("expected a value, found an empty one")
    return text


def _fix_equals_signs(argv: list[str]) -> list[str]:
    """Join `--beta -1e-1` and split `--preset=NAME`, both of which argparse would misread."""
    words: list[str] = []
    for index, word in enumerate(argv):
        if word == "--":  # the rest are file names
            return words + argv[index:]
        if words[-1:] in (["--alpha"], ["--beta"], ["--bias"]) and re.match(r"-[\d.]", word):
            words[-1] += f"={word}"
        else:
            words += word.split("=", 1) if word.startswith("--preset=") else [word]
    return words


def _move_preset_last(argv: list[str]) -> list[str]:
    """Move `--preset NAME KEY=VALUE...` to the end, so that it cannot swallow a file name."""
    if "--preset" not in argv:
        return argv
    start = argv.index("--preset")
    end = start + 2
    while end < len(argv) and _is_assignment(argv[end]):
        end += 1
    return argv[:start] + argv[end:] + argv[start:end]


def _is_assignment(word: str) -> bool:
    """Whether the word is KEY=VALUE, and not a file or FILE:NAME such as lr=0.1/dump.npz:x."""
    key, equals, _ = word.partition("=")
    file = word.partition(":")[0]
    return bool(equals) and key.isidentifier() and not os.path.isfile(file)  # noqa: PTH113
