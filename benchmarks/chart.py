"""Draws docs/performance.svg from the --json files of the GPU, CPU and HTTP benchmarks."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

OURS = ("Ours", "numba", "numpy")


def draw(axes: Any, title: str, bars: dict[str, float]) -> None:
    colours = ["#1f6feb" if name.startswith(OURS) else "#9aa4b2" for name in bars]
    drawn = axes.barh(list(bars), list(bars.values()), color=colours)
    axes.bar_label(drawn, fmt="%.3g", padding=3)
    axes.set(xlim=(0, 1.18 * max(bars.values())), xticks=[])
    axes.set_title(title, loc="left", fontsize=10)
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("gpu", "cpu", "http"):
        parser.add_argument(name, type=Path)
    parser.add_argument("-o", "--output", type=Path, default=Path("docs/performance.svg"))
    arguments = parser.parse_args()
    gpu, cpu, http = (
        next(iter(json.loads(path.read_text())["tables"].values()))
        for path in (arguments.gpu, arguments.cpu, arguments.http)
    )
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "lrn"})
    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(12, 2.6), layout="constrained")
    draw(
        left,
        "GPU, 128x96x55x55\ntimes a copy (less is better)",
        {name: gpu[0][name] for name in ("Ours", "cuDNN", "torch.compile", "PyTorch")},
    )
    names = ("numba", "OpenVINO", "numpy", "ONNX Runtime", "PyTorch")
    draw(
        middle,
        "One CPU thread, 32x96x55x55\ntimes a copy (less is better)",
        {name: cpu[0][name] / cpu[0]["Copy"] for name in names},
    )
    servers = [
        name
        for name in ("Ours", "Raw echo", "FastAPI echo", "Triton", "FastAPI + ORT")
        if name in http[1]
    ]
    draw(
        right,
        "HTTP, 1x96x55x55\nshare of an echo's rate (more is better)",
        {name: http[1][name] / http[1]["Raw echo"] for name in servers},
    )
    figure.savefig(arguments.output, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
