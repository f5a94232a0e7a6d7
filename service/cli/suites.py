"""The flags that pick a conformance suite's cases, and the report on their outputs."""

import argparse
from collections.abc import Collection
from typing import Any

from service.cli import reports
from service.cli.terminal import print_json, print_lines
from service.tools.conformance import diagnosis
from service.tools.conformance.case_list import LIST_FILE, matching
from service.tools.conformance.judging import GONE, NO_OUTPUT, Judgement
from service.tools.conformance.suite import CASES, OUTPUT_FILES
from service.tools.messages import UsageError, join_with_and


def add_selection_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, verb in (("--only", "take only"), ("--skip", "leave out")):
        parser.add_argument(
            flag,
            action="append",
            metavar="PATTERN",
            help=f"{verb} the cases whose names have these words, such as forward-float32 or "
            "'forward-*-strided'; it may be repeated",
        )


def selected(names: Collection[str], arguments: argparse.Namespace) -> list[str]:
    """Return the names that match --only and do not match --skip."""
    only, skip = arguments.only or ["*"], arguments.skip or []
    # --skip may name cases that were already left out when the suite was written.
    for flag, patterns, known in (("--only", only, names), ("--skip", skip, [*names, *CASES])):
        for pattern in patterns:
            if not matching(known, [pattern]):
                raise UsageError(f"{flag}: no case matches {pattern}; one is {next(iter(names))}")
    if not (picked := matching(names, only) - matching(names, skip)):
        raise UsageError("--skip leaves no case")
    return [name for name in names if name in picked]


def print_failure(name: str, outcome: Judgement) -> None:
    lines = [outcome.error]
    if outcome.comparison:
        lines = [*reports.as_text(outcome.comparison), *reports.explanation(outcome.explanation)]
    print_lines(f"FAIL {name}", *(f"  {line}" for line in lines))


def print_summary(outcomes: dict[str, Judgement], as_json: bool) -> None:
    """Print the counts and one diagnosis."""
    passed, failed, missing = (
        {name: each.evidence for name, each in outcomes.items() if each.status == status}
        for status in ("passed", "failed", "missing")
    )
    gone = [name for name in missing if outcomes[name].error == GONE]
    verdict = []
    if failed and len(outcomes) > 1:  # a single case's own report needs no summary
        verdict = diagnosis.diagnose([*failed.values()], [*passed.values()])
    elif missing and passed and not gone:
        common = diagnosis.in_common([*missing.values()], [*passed.values()], "lack an output")
        verdict = [f"{common} --only and --skip pick the cases to judge."]
    if as_json:
        results = {name: _as_json(each) for name, each in outcomes.items()}
        print_json({"cases": results} | ({"diagnosis": " ".join(verdict)} if verdict else {}))
        return
    if gone:
        print_lines(f"Listed in {LIST_FILE}, but gone: {join_with_and(gone, 3)}")
    if unanswered := [name for name in missing if outcomes[name].error == NO_OUTPUT]:
        print_lines(f"No {' or '.join(OUTPUT_FILES)} in: {join_with_and(unanswered, 3)}")
    strided = [name for name, each in passed.items() if diagnosis.HAVE_STRIDES in each.traits]
    if packed := sum(outcomes[name].output == "output.npy" for name in strided):
        print_lines(f"Strides were not tested in {packed} cases: only an output.bin shows them.")
    print_lines(f"{len(passed)} passed, {len(failed)} failed, {len(missing)} missing")
    if verdict:
        print_lines(f"Diagnosis: {verdict[0]}", *(f"  {line}" for line in verdict[1:]))


def _as_json(outcome: Judgement) -> dict[str, Any]:
    if not outcome.comparison:
        return {"error": outcome.error}
    return reports.as_json(outcome.comparison) | {"output": outcome.output}
