"""What the commands share for talking to the user."""

import argparse
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from tqdm import tqdm

from service.spec.parameters import scalar


class UsageError(Exception):
    """The arguments do not make sense together."""


def argparse_type(rule: Callable[[Any], Any]) -> Callable[[str], Any]:
    """An argparse type that applies a parameter's own rule."""

    def convert(text: str) -> Any:
        try:
            return rule(scalar(text))
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def printable(text: object) -> str:
    """The text with control characters escaped, so that it cannot move a terminal's cursor."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(text))


def print_lines(*lines: object, file: TextIO | None = None) -> None:
    """Print each argument as exactly one line, whatever names it holds."""
    print("".join(f"{printable(line)}\n" for line in lines), end="", file=file, flush=True)


@contextmanager
def progress_bar(unit: str) -> Iterator[Callable[[int, int], None]]:
    """Shows only on a terminal, and only once the work has taken a moment."""
    with tqdm(unit=unit, disable=None, delay=0.3, leave=False) as bar:

        def report(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield report


def print_json(document: Any) -> None:
    """Print indented JSON in ASCII, with each list of sizes or indices on one line."""
    text = json.dumps(document, indent=2)
    print(re.sub(r"\[\n[\d,\snul]+\]", lambda match: json.dumps(json.loads(match[0])), text))
