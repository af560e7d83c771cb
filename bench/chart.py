"""draws each family's speed-up from the --csv files of the layers command"""

import statistics
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from pathlib import Path

from bench.suite import BenchError, read_rows


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("image", type=Path, help="an .svg or .png file to write")
    parser.add_argument("--title", default="Forward and both gradients: speed-up over PyTorch")


def run(args: Namespace) -> int:
    from matplotlib import rc_context, ticker  # Only this command needs it.
    from matplotlib.figure import Figure

    speedups = defaultdict(list)
    for path in args.results:
        for row in read_rows(path, ["family", "speedup"]):
            if float(row["speedup"]) > 0:  # Not NaN.
                speedups[row["family"]].append(float(row["speedup"]))
    if not speedups:
        raise BenchError("the results have no row with both sides")
    means = {family: statistics.geometric_mean(each) for family, each in speedups.items()}
    families = sorted(means, key=means.__getitem__)

    figure = Figure(figsize=(7.5, 1.2 + 0.36 * len(families)), layout="constrained")
    axes = figure.subplots()
    for position, family in enumerate(families):
        mean, rows = means[family], speedups[family]
        axes.barh(position, mean - 1, left=1, height=0.62, color="#8db8e2")
        axes.plot(rows, [position] * len(rows), "|", color="#17406b", alpha=0.7)
    axes.axvline(1, color="#444444", linewidth=1)
    axes.set_yticks(
        range(len(families)), [f"{f.replace('_', ' ')}  {means[f]:4.1f}x" for f in families]
    )
    axes.tick_params(axis="y", length=0)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter(ticker.NullFormatter())
    axes.set_xlabel("Bars are geometric means. Each tick is one layer in one mode.")
    axes.set_title(args.title, loc="left")
    axes.spines[["left", "right", "top"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "faltung"}):  # Small, stable files.
        figure.savefig(args.image, metadata={"Date": None})
    return 0
