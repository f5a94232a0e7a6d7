"""Layers, checking and reporting that the benchmarks share."""

import argparse
import json
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from service.machine import usable_cores
from service.spec.arrays import Array
from tests import oracle

LAYERS = [(96, 55, 55), (256, 27, 27), (192, 56, 56)]
OTHER_LAYERS = [(64, 109, 109), (384, 13, 13), (50, 37, 46)]


def label(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def verify(result: Array, x: Array, size: int, g: Array | None = None, **options: Any) -> None:
    """Hold the product to its promised accuracy."""
    oracle.check(result, x, size, g, **options)


def verify_peer(result: Array, x: Array, size: int, g: Array | None = None, **options: Any) -> None:
    """Make sure that a peer computes the same function. Peers promise no accuracy."""
    expected = (
        oracle.lrn(x, size, **options) if g is None else oracle.lrn_grad(x, g, size, **options)
    )
    error = np.linalg.norm(result - expected) / np.linalg.norm(expected)
    if not error < (1e-2 if x.dtype == np.float16 else 1e-4):
        raise AssertionError(f"a peer's result is off by {error}")


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.processor()}, {usable_cores()} cores"


def argument_parser(
    description: str | None, sections: Mapping[str, Any]
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=list(sections), default=list(sections))
    parser.add_argument("--json", type=Path, help="save the figures, for benchmarks.chart")
    return parser


class Report:
    """Prints Markdown tables as their rows come, and keeps them."""

    def __init__(self, hardware: str) -> None:
        self.hardware = hardware
        self.tables: dict[str, list[dict[str, Any]]] = {}
        print(hardware)

    def add(self, table: str, row: dict[str, Any]) -> None:
        if table not in self.tables:
            print(f"\n{table}\n\n| {' | '.join(row)} |\n|{'---|' * len(row)}")
        self.tables.setdefault(table, []).append(row)
        print(f"| {' | '.join(map(_cell, row.values()))} |", flush=True)

    def save(self, path: Path | None) -> None:
        if path:
            path.write_text(json.dumps({"hardware": self.hardware, "tables": self.tables}))


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"
    return "" if value is None else str(value)
