"""Write a conformance suite for any implementation of the operator and its gradient.

Each case is a folder with descriptor.json, its inputs and expected.npy. Save your result beside
them as output.npy, and `lrn compare FOLDER` judges every case.
"""

import argparse
import errno
from pathlib import Path

from service.analysis.vectors import DESCRIPTOR_FILE, OUTPUT_FILE, suite
from service.cli.terminal import argparse_type
from service.spec.parameters import UINT_MAX, whole_number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="made if it does not exist")
    parser.add_argument(
        "--seed",
        type=argparse_type(lambda value: whole_number(value, 0, UINT_MAX)),
        default=0,
        metavar="N",
        help="for the random inputs (default 0)",
    )


def execute(arguments: argparse.Namespace) -> int:
    files = {arguments.folder / name: data for name, data in suite(arguments.seed).items()}
    for path, data in files.items():
        if path.exists() and path.read_bytes() != data:
            raise OSError(errno.EEXIST, "it would be changed, so choose another folder", str(path))
    for path, data in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    cases = sum(path.name == DESCRIPTOR_FILE for path in files)
    megabytes = sum(map(len, files.values())) / 1e6
    print(f"Wrote {cases} cases ({megabytes:.1f} MB) in {arguments.folder}.")
    print(f"Add an {OUTPUT_FILE} to each, then judge them all with `lrn compare`.")
    return 0
