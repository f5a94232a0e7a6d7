"""Find which framework's convention turned one .npy file into another.

Give whichever of size, alpha, beta and bias you believe were used, as that framework was given
them. The rest are fitted. The ranking and the matching descriptor are printed.
"""

import argparse
from pathlib import Path

from service.analysis.search import Beliefs, Candidate, Verdict, identify
from service.cli.files import MappedFile
from service.cli.terminal import argparse_type, print_json, progress_bar
from service.errors import InvalidTensorError
from service.spec.arrays import Array
from service.spec.data_types import data_type_of
from service.spec.descriptor import LrnDescriptor
from service.spec.layouts import as_nchw
from service.spec.parameters import finite_float32, scalar_fields, window_size

NOTHING_FITS, AMBIGUOUS = 3, 4
_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, help="what went in, as a .npy file")
    parser.add_argument("output", type=Path, help="what came out")
    parser.add_argument(
        "--size",
        "--local-size",
        type=argparse_type(window_size),
        metavar="N",
        help="the size or the radius",
    )
    for name in ("alpha", "beta", "bias"):
        parser.add_argument(
            f"--{name}", type=argparse_type(finite_float32), metavar="X", help="fitted if not given"
        )


def execute(arguments: argparse.Namespace) -> int:
    x, y = (MappedFile(path).npy_array() for path in (arguments.input, arguments.output))
    if x.shape != y.shape:
        raise InvalidTensorError(
            f"{arguments.output}: expected the shape {x.shape} like the input, found {y.shape}"
        )
    beliefs = Beliefs(*(getattr(arguments, name) for name in Beliefs._fields))
    verdict = _search(x, y, beliefs)
    if not verdict.ranked:
        print("Nothing can be fitted: no output is a normal number with its input's sign.")
        return NOTHING_FITS if x.any() or y.any() else AMBIGUOUS
    _print_ranking(verdict)
    if verdict.matches:
        return _print_matches(verdict, x)
    print(f"Nothing fits: no convention is within {verdict.tolerance:g} of every element.")
    if beliefs != Beliefs() and (unbound := _search(x, y, Beliefs())).matches:
        print(f"\nWithout your values, this fits: {unbound.matches[0].convention.describe()}")
        _print_descriptor(unbound.matches[0], x)
    return NOTHING_FITS


def _search(x: Array, y: Array, beliefs: Beliefs) -> Verdict:
    with progress_bar("convention") as report:
        return identify(x, y, beliefs, report)


def _print_ranking(verdict: Verdict) -> None:
    print(f"{'error':>8}  convention")
    for each in verdict.ranked[: max(_SHOWN, len(verdict.matches))]:
        frameworks = ", ".join(each.convention.frameworks())
        print(
            f"{each.error:8.1e}  {each.convention.describe()}{frameworks and f'  [{frameworks}]'}"
        )
    print()


def _print_matches(verdict: Verdict, x: Array) -> int:
    best, *rivals = verdict.matches
    if rivals:
        print(
            f"The data cannot tell the first {len(verdict.matches)} apart. Try larger values, "
            "axes longer than the window, or give more of --size, --alpha, --beta and --bias."
        )
    elif not best.beta_settled:
        print("The data cannot tell Alpha and Beta apart. Give one of them, or try larger values.")
    settled = best.beta_settled and not rivals
    print(f"{'Match' if settled else 'One that fits'}: {best.convention.describe()}")
    _print_descriptor(best, x)
    return 0 if settled else AMBIGUOUS


def _print_descriptor(candidate: Candidate, x: Array) -> None:
    layout = candidate.convention.layout
    _, channels, height, width = sizes = as_nchw(x, layout).shape
    tensor = {"DataType": data_type_of(x.dtype).name, "Sizes": sizes}
    if layout == "NHWC":
        tensor["Strides"] = (height * width * channels, 1, width * channels, channels)
    fields = {"InputTensor": tensor, "OutputTensor": tensor} | scalar_fields(candidate.parameters)
    print_json(LrnDescriptor.parse(fields).normalised())
