"""Draws where the errors of a comparison lie."""

from typing import BinaryIO

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from service.tools.compare.comparison import AXIS_NAMES, Comparison

_LEAST_ERROR = 1e-17  # a logarithmic scale cannot start at 0


def draw(comparison: Comparison, title: str, file: BinaryIO, file_format: str) -> None:
    """Draw one map for each pair of neighbouring axes, and circle the worst element."""
    least = max(comparison.rtol, _LEAST_ERROR)
    most = max(1, 10 * least)
    colours = colormaps["viridis_r"].with_extremes(under="0.93", over="crimson")
    figure = Figure(figsize=(13, 4.6), layout="constrained")
    panels = figure.subplots(1, len(comparison.maps))
    for panel, ((down, across), errors) in zip(panels, comparison.maps.items(), strict=True):
        height, width = comparison.shape[down], comparison.shape[across]
        picture = panel.imshow(
            np.where(errors > comparison.rtol, np.clip(errors, least, 10 * most), least / 10),
            cmap=colours,
            norm=LogNorm(least, most),
            extent=(-0.5, width - 0.5, height - 0.5, -0.5),
            aspect="auto",
            interpolation="nearest",
        )
        if comparison.mismatches:
            at = comparison.worst.position
            ring = {"markersize": 14, "fillstyle": "none", "clip_on": False}
            for style, width_in_points in (("wo", 4), ("ko", 1.5)):  # visible on any background
                panel.plot(at[across], at[down], style, markeredgewidth=width_in_points, **ring)
        panel.set(xlabel=AXIS_NAMES[across], ylabel=AXIS_NAMES[down])
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    label = "largest relative error\ngrey: within tolerance; red: larger still, or NaN"
    figure.colorbar(picture, ax=panels, extend="both", label=label)
    figure.suptitle(title)
    figure.savefig(file, format=file_format, dpi=110)
