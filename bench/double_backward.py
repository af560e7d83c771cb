"""each layer's double backward against its backward, all three results of both"""

from argparse import Namespace
from collections.abc import Mapping

import torch

from bench.checks import check_sides
from bench.machines import Machine, Side, Work, machine_of, sides_of
from bench.suite import Layer, Mode, selected_rows
from bench.table import Row, Table

aten = torch.ops.aten


def run(args: Namespace) -> int:
    rows, sides = selected_rows(args), sides_of(args)
    machine = machine_of(args)
    columns = [f"{side}_{what}" for side in sides for what in ("backward_us", "double_us", "ratio")]
    table = Table({"name": -24, "mode": -10} | {name: len(name) for name in columns}, args.csv)
    for layer, mode in rows:
        with table.attempt(f"{layer.name} {mode}"):
            table.add(_measure(machine, sides, layer, mode))
    return table.exit_code()


def _measure(machine: Machine, sides: Mapping[str, Side], layer: Layer, mode: Mode) -> Row:
    bias = (layer.out_channels,)
    rest = (*layer.geometry, [True] * 3)
    works: list[Work] = [
        lambda t: aten.convolution_backward.default(t["dy"], t["x"], t["w"], bias, *rest),
        lambda t: aten._convolution_double_backward.default(
            t["ddx"], t["ddw"], t["ddb"], t["dy"], t["w"], t["x"], *rest
        ),
    ]
    sizes = {"x": layer.x, "w": layer.w, "dy": layer.y, "ddx": layer.x, "ddw": layer.w, "ddb": bias}
    sets = machine.tensors(sizes, mode)
    check_sides(("dx", "dw", "db", "ddy", "second dx", "second dw"), sides, works, sets[0])

    row: Row = {"name": layer.name, "mode": str(mode)}
    for name, (backward, double) in machine.measure(sides, works, sets).items():
        row[f"{name}_backward_us"], row[f"{name}_double_us"] = 1e6 * backward, 1e6 * double
        row[f"{name}_ratio"] = double / backward
    return row
