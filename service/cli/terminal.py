"""Argparse types for flags, and printing that escapes control characters."""

import argparse
import errno
import json
import os
import re
import sys
from collections.abc import Callable
from typing import Any, TextIO

from service.spec.parameters import finite_float32, scalar


def argparse_type(rule: Callable[[Any], Any]) -> Callable[[str], Any]:
    """Make an argparse type from a function that checks a value and raises ValueError."""

    def convert(text: str) -> Any:
        try:
            return rule(scalar(text))
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def not_negative(value: Any) -> float:
    if (number := finite_float32(value)) < 0:
        raise ValueError(f"expected at least 0, found {number}")
    return number


def printable(text: object) -> str:
    """The text with control characters escaped, so that it cannot move a terminal's cursor."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(text))


def print_lines(*lines: object, file: TextIO | None = None) -> None:
    """Print each argument as exactly one line, even if a name in it contains a newline."""
    write("".join(f"{printable(line)}\n" for line in lines), file)


def write(text: str, file: TextIO | None = None) -> None:
    """Write and flush text that is already escaped. A closed pipe raises BrokenPipeError."""
    try:
        print(text, end="", file=file, flush=True)
    except OSError as error:
        # Python flushes again as it exits, and would print the same error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), (file or sys.stdout).fileno())
        if error.errno == errno.EINVAL:  # Windows' code for a closed pipe
            raise BrokenPipeError from None
        raise


def print_json(document: Any) -> None:
    """Print indented JSON in ASCII, with each list of sizes or indices on one line."""
    text = json.dumps(document, indent=2) + "\n"
    write(re.sub(r"\[\n[\d,\snul]+\]", lambda match: json.dumps(json.loads(match[0])), text))
