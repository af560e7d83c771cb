"""each layer as training calls it: forward with a bias, and all three gradients in one call"""

from argparse import Namespace
from collections.abc import Mapping

import torch

from bench.checks import check_sides
from bench.layers import print_summary
from bench.machines import Machine, Side, Work, machine_of, sides_of
from bench.suite import BenchError, Layer, Mode, selected_rows
from bench.table import Row, Table

aten = torch.ops.aten


def run(args: Namespace) -> int:
    if args.alone:
        raise BenchError("this command needs both sides, so it takes no --alone")
    rows, sides = selected_rows(args), sides_of(args)
    machine = machine_of(args)
    columns = [*(f"{side}_us" for side in sides), "speedup", "backward_speedup"]
    table = Table({"name": -24, "mode": -10} | {name: len(name) for name in columns}, args.csv)
    for layer, mode in rows:
        with table.attempt(f"{layer.name} {mode}"):
            table.add(_measure(machine, sides, layer, mode))
    print_summary(table.rows)
    return table.exit_code()


def _measure(machine: Machine, sides: Mapping[str, Side], layer: Layer, mode: Mode) -> Row:
    bias, geometry = (layer.out_channels,), layer.geometry
    works: list[Work] = [
        lambda t: [aten.convolution.default(t["x"], t["w"], t["b"], *geometry)],
        lambda t: aten.convolution_backward.default(
            t["dy"], t["x"], t["w"], bias, *geometry, [True] * 3
        ),
    ]
    sets = machine.tensors({"x": layer.x, "w": layer.w, "b": bias, "dy": layer.y}, mode)
    check_sides(("y", "dx", "dw", "db"), sides, works, sets[0])

    seconds = machine.measure(sides, works, sets)
    theirs, ours = seconds["pytorch"], seconds["faltung"]
    return {
        "family": layer.family,
        "name": layer.name,
        "mode": str(mode),
        "pytorch_us": 1e6 * sum(theirs),
        "faltung_us": 1e6 * sum(ours),
        "speedup": sum(theirs) / sum(ours),
        "backward_speedup": theirs[1] / ours[1],
    }
