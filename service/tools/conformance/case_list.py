"""Writes and parses cases.tsv, a table of a suite's cases that C can read with `fscanf`."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from service.errors import MalformedRequestError, safe_repr
from service.spec.descriptor import Descriptor
from service.spec.parameters import scalar

LIST_FILE = "cases.tsv"

_STRIDES = [f"{each}_stride_{axis}" for each in ("input", "gradient", "output") for axis in "nchw"]
_PARAMETERS = ("cross_channel", "local_size", "alpha", "beta", "bias")
_COLUMNS = ["name", "direction", "type", *"nchw", *_STRIDES, *_PARAMETERS, "output_bytes"]

Row = dict[str, str | float]  # every column but the name


def row(descriptor: Descriptor) -> Row:
    x, *gradient, y = (
        [step // each.dtype.itemsize for step in each.byte_strides] for each in descriptor.tensors
    )
    output, given = descriptor.output, descriptor.parameters
    values: list[str | float] = ["gradient" if gradient else "forward", output.data_type]
    values += [*output.sizes, *x, *(gradient[0] if gradient else [0] * 4), *y]
    values += [int(given.cross_channel), *given[:4], output.length]
    return dict(zip(_COLUMNS[1:], values, strict=True))


def table(descriptors: dict[str, Descriptor]) -> bytes:
    lines = [_COLUMNS, *([name, *row(each).values()] for name, each in descriptors.items())]
    return "".join("\t".join(map(str, line)) + "\n" for line in lines).encode()


def parse(text: str, path: object) -> dict[str, Row]:
    """Return each case's row by its name. Any white space separates fields, as for `fscanf`."""
    lines = [(at, line.split()) for at, line in enumerate(text.splitlines(), 1) if line.strip()]
    rows: dict[str, Row] = {}
    if len(lines) < 2 or lines[0][1] != _COLUMNS:
        problem = "expected the header that `lrn vectors` writes, with tabs, and then the cases"
        raise MalformedRequestError(f"{path}: {problem}")
    for at, (name, *fields) in lines[1:]:
        values = [scalar(each) for each in fields]
        if len(fields) + 1 != len(_COLUMNS):
            problem = f"expected {len(_COLUMNS)} fields, found {len(fields) + 1}"
        elif not re.fullmatch(r"\w[\w.-]*", name):
            problem = f"expected a folder's name, found {safe_repr(name)}"
        elif name in rows:
            problem = f"it repeats the case {safe_repr(name)}"
        elif words := [each for each in values[2:] if isinstance(each, str)]:
            problem = f"expected a number such as 5 or 0.75, found {safe_repr(words[0])}"
        else:
            rows[name] = dict(zip(_COLUMNS[1:], values, strict=True))
            continue
        raise MalformedRequestError(f"{path}, line {at}: {problem}")
    return rows


def matching(names: Iterable[str], patterns: Sequence[str]) -> set[str]:
    """Return the names that match any pattern. A pattern matches whole hyphen-separated words."""
    globs = [f"*-{pattern.strip('-')}-*" for pattern in patterns]
    return {name for name in names if any(fnmatchcase(f"-{name}-", each) for each in globs)}
