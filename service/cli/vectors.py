"""Write a conformance suite for any implementation of the operator and its gradient.

Each case is a folder with descriptor.json, its inputs and the expected result, as packed .npy files
and as raw .bin files that follow the descriptor's strides. cases.tsv lists them all. Save your
result in each folder as output.bin or output.npy, and `lrn compare FOLDER` judges every case.
"""

import argparse
from pathlib import Path

from service.cli.suites import add_selection_arguments, selected
from service.cli.terminal import argparse_type, print_lines
from service.spec.parameters import UINT_MAX, whole_number
from service.tools.conformance.suite import CASES, suite
from service.tools.files.outputs import write_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", help="made if it does not exist")
    parser.add_argument(
        "--seed",
        type=argparse_type(lambda value: whole_number(value, 0, UINT_MAX)),
        default=0,
        metavar="N",
        help="for the random inputs (default 0)",
    )
    add_selection_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    names = selected(CASES, arguments)
    files = suite(names, arguments.seed)
    write_folder(Path(arguments.folder), files)
    megabytes = sum(map(len, files.values())) / 1e6
    cases = f"{len(names)} cases" if len(names) > 1 else "1 case"
    print_lines(
        f"Wrote {cases} ({megabytes:.2g} MB) in {arguments.folder}.",
        "Add an output.bin or output.npy to each, then judge them with `lrn compare`.",
    )
    return 0
