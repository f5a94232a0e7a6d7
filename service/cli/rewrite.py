"""Rewrite the LRN layers of an ONNX model, as plain operators or as LRN nodes.

Each new layer is first run on seeded data. One that cannot be confirmed is left as it is.
Example: lrn rewrite alexnet.onnx -o portable.onnx
"""

import argparse
from contextlib import suppress
from pathlib import Path
from typing import Any

from service.cli.descriptor_files import chosen, reading_model, weights_files
from service.cli.outputs import check_output, replacing
from service.cli.terminal import UsageError, print_json, print_lines
from service.errors import LrnError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="an .onnx file")
    parser.add_argument("-o", "--output", required=True, help="replaced only once it is complete")
    parser.add_argument(
        "--to",
        choices=["portable", "lrn"],
        default="portable",
        help="plain operators that every runtime has (default), or LRN nodes",
    )
    parser.add_argument("--layer", metavar="NAME", help="only this layer, as `lrn check` names it")
    parser.add_argument("--json", action="store_true", help="print the outcomes as JSON")


def execute(arguments: argparse.Namespace) -> int:
    # These need the extra `tools`, which the other commands do without.
    from service.analysis.models import graphs, onnx, rewrite, weights

    path, output = arguments.model, arguments.output
    if not output.lower().endswith(".onnx"):
        raise UsageError(f"--output: the result is an ONNX model, so name it .onnx, not {output!r}")
    in_place = check_output(output) == path.resolve()
    with reading_model(path):
        model = graphs.load(path)
        (given := weights.Weights(model, path)).check()
        reader = graphs.Reader(model, path.parent)
        layers = chosen(path, onnx.find(reader), arguments.layer)
        outcomes = rewrite.rewrite(reader, layers, arguments.to)
    paths = [output] if in_place or not given.files else [_weights_path(output), output]
    with replacing(*paths, keep=list(given.files)) as files:
        if len(files) > 1:
            weights.Weights(model, path).copy_to(files[0], Path(paths[0]).name)
        files[-1].write(graphs.serialized(model))
    _print(outcomes, arguments)
    return 0


def _weights_path(output: str) -> str:
    """Where the output's weights go. A file there is replaced only along with its own model."""
    path = Path(f"{output}.data")
    with suppress(LrnError, OSError):
        if not path.exists() or path.resolve() in weights_files(Path(output)):
            return str(path)
    raise UsageError(f"--output: its weights would replace {path}, which may be another model's")


def _print(outcomes: dict[str, Any], arguments: argparse.Namespace) -> None:
    if arguments.json:
        entries = {
            name: {"rewritten": not each.reason} | each._asdict() for name, each in outcomes.items()
        }
        print_json({"layers": entries})
        return
    lines = [
        f"{name}: left as it is: {each.reason}"
        if each.reason
        else f"{name}: rewritten, with a relative error of {each.error:.1e}"
        for name, each in outcomes.items()
    ]
    print_lines(*lines or [f"{arguments.model} has no LRN, and is written unchanged"])
