"""Rewrite the LRN layers of an ONNX model, as plain operators or as LRN nodes.

Each new layer is first run on seeded data. One that cannot be confirmed is left as it is, and the
exit code is then 3. With --verify, exit code 0 also means that the whole model gives the same
outputs as before.
Example: lrn rewrite alexnet.onnx -o portable.onnx --verify
"""

import argparse
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from service.cli.terminal import argparse_type, not_negative, print_json, print_lines
from service.spec.parameters import whole_number
from service.tools.messages import UsageError

if TYPE_CHECKING:
    from service.tools.models.rewrite_file import Outcome
    from service.tools.models.verify import Verdict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="an .onnx file")
    parser.add_argument("-o", "--output", required=True, help="replaced only once it is complete")
    parser.add_argument(
        "--to",
        choices=["portable", "lrn"],
        default="portable",
        help="plain operators (default), or LRN nodes",
    )
    parser.add_argument("--layer", metavar="NAME", help="only this layer, as `lrn check` names it")
    parser.add_argument(
        "--opset",
        type=argparse_type(lambda value: whole_number(value, 1, 1000)),
        metavar="N",
        help="first convert the model to this opset",
    )
    parser.add_argument(
        "--verify",
        nargs="?",
        const=True,
        metavar="INPUTS",
        help="compare both models in ONNX Runtime, on the tensors in this file or on seeded data",
    )
    parser.add_argument(
        "--rtol",
        type=argparse_type(not_negative),
        help="the difference that --verify allows, relative to an output's largest value",
    )
    parser.add_argument("--json", action="store_true", help="print the outcome as JSON")


def execute(arguments: argparse.Namespace) -> int:
    # This import needs the extra `tools`, and `lrn --help` must work without it.
    from service.tools.models.rewrite_file import Request, rewrite_file

    output = arguments.output
    if not output.lower().endswith(".onnx"):
        raise UsageError(f"--output: the result is an ONNX model, so name it .onnx, not {output!r}")
    if arguments.rtol is not None and not arguments.verify:
        raise UsageError("--rtol is the bound for --verify, so give that too")
    request = Request(
        arguments.model,
        output,
        arguments.to,
        arguments.layer,
        arguments.opset,
        verify=bool(arguments.verify),
        inputs=None if arguments.verify is True else arguments.verify,
        rtol=arguments.rtol,
    )
    layers, verdict = outcome = rewrite_file(request)
    if arguments.json:
        print_json(_as_json(outcome))
    else:
        print_lines(*_layer_lines(outcome, arguments.model), *_verdict_lines(verdict))
    if any(each.is_unfinished for each in layers.values()) or (verdict and verdict.failure):
        return 3
    return 4 if verdict and verdict.doubt else 0


def _layer_lines(outcome: "Outcome", model: Path) -> list[str]:
    lines = [
        f"{name}: left as it is: {each.reason}"
        if each.reason
        else f"{name}: rewritten, with a relative error of {each.error:.1e}"
        for name, each in outcome.layers.items()
    ]
    return lines or [f"No LRN was found in {model}."]


def _verdict_lines(verdict: "Verdict | None") -> list[str]:
    if verdict is None:
        return []
    lines = [
        f"Output {name}: differs by {each.difference:.1e} of its largest value; "
        f"the bound is {each.bound:.1e}"
        for name, each in verdict.outputs.items()
    ]
    if verdict.seconds:
        before, after = (1000 * each for each in verdict.seconds)
        lines.append(f"One run took {before:.1f} ms before, and {after:.1f} ms after.")
    if verdict.failure:
        return [*lines, f"Nothing was written, because {verdict.failure}"]
    if verdict.doubt:
        return [*lines, f"The model was written but not verified, because {verdict.doubt}"]
    return [*lines, "Verified in ONNX Runtime."]


def _as_json(outcome: "Outcome") -> dict[str, Any]:
    layers, verdict = outcome
    document: dict[str, Any] = {
        "layers": {
            name: {"rewritten": not each.reason, "error": each.error, "reason": each.reason}
            for name, each in layers.items()
        },
        "unfinished": [name for name, each in layers.items() if each.is_unfinished],
        "written": not (verdict and verdict.failure),
    }
    if verdict:
        outputs = {
            name: {
                "difference": each.difference if math.isfinite(each.difference) else "Infinity",
                "bound": each.bound,
            }
            for name, each in verdict.outputs.items()
        }
        seconds = verdict.seconds and dict(zip(("old", "new"), verdict.seconds, strict=True))
        reason = verdict.failure or verdict.doubt
        document["verification"] = {"outputs": outputs, "seconds": seconds, "reason": reason}
    return document
