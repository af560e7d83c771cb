"""draws the speed-ups in --csv files: of each family of layers, or with --steps of each model"""

from __future__ import annotations

import statistics
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

from bench.suite import BenchError, read_rows

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LIGHT, _DARK = "#8db8e2", "#17406b"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("image", type=Path, help="an .svg or .png file to write")
    parser.add_argument("--title", default="Speed-up over PyTorch")
    parser.add_argument("--steps", action="store_true", help="each file's name labels its bars")


def run(args: Namespace) -> int:
    from matplotlib import rc_context  # Only this command needs it.
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    labels = (_draw_steps if args.steps else _draw_families)(axes, args.results)
    figure.set_size_inches(7.5, 1.2 + 0.36 * len(labels))
    axes.axvline(1, color="#444444", linewidth=1)
    axes.set_yticks(range(len(labels)), labels)
    axes.tick_params(axis="y", length=0)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_title(args.title, loc="left")
    axes.spines[["left", "right", "top"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "faltung"}):  # Small, stable files.
        figure.savefig(args.image, metadata={"Date": None})
    return 0


def _speedups_by(column: str, paths: list[Path]) -> dict[str, list[float]]:
    speedups = defaultdict(list)
    for path in paths:
        for row in read_rows(path, [column, "speedup"]):
            if float(row["speedup"]) > 0:  # Not NaN.
                speedups[row[column]].append(float(row["speedup"]))
    if not speedups:
        raise BenchError("the results have no row with both sides")
    return speedups


def _draw_families(axes: Axes, paths: list[Path]) -> list[str]:
    from matplotlib import ticker

    speedups = _speedups_by("family", paths)
    means = {family: statistics.geometric_mean(each) for family, each in speedups.items()}
    families = sorted(means, key=means.__getitem__)
    for position, family in enumerate(families):
        mean, rows = means[family], speedups[family]
        axes.barh(position, mean - 1, left=1, height=0.62, color=_LIGHT)
        axes.plot(rows, [position] * len(rows), "|", color=_DARK, alpha=0.7)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_minor_formatter(ticker.NullFormatter())
    axes.set_xlabel("Bars are geometric means. Each tick is one layer in one mode.")
    return [f"{family.replace('_', ' ')}  {means[family]:4.1f}x" for family in families]


def _draw_steps(axes: Axes, paths: list[Path]) -> list[str]:
    everything = _speedups_by("model", paths)
    models = sorted(everything, key=lambda model: statistics.geometric_mean(everything[model]))
    height = 0.8 / len(paths)
    for i, path in enumerate(paths):
        speedups = {model: each[-1] for model, each in _speedups_by("model", [path]).items()}
        bars = axes.barh(
            [models.index(model) + 0.4 - (i + 0.5) * height for model in speedups],
            [each - 1 for each in speedups.values()],
            left=1,
            height=height,
            color=(_LIGHT, _DARK)[i % 2],
            label=f"{path.stem}: {statistics.geometric_mean(speedups.values()):.2f}x",
        )
        axes.bar_label(bars, [f"{each:.2f}" for each in speedups.values()], padding=3, size=8)
    axes.legend(title="Geometric mean", loc="lower right", frameon=False)
    return models
