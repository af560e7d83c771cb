"""what `deterministic` costs: each layer's plan by estimate against its plan by measurement"""

import functools
import statistics
from argparse import Namespace

import faltung
from bench.checks import check_against
from bench.layers import PASSES, tensors_of, works_of
from bench.machines import Machine, Side, machine_of
from bench.suite import Layer, Mode, selected_rows
from bench.table import Row, Table


def run(args: Namespace) -> int:
    rows, machine = selected_rows(args), machine_of(args)
    sides: dict[str, Side] = {
        name: functools.partial(faltung.torch.enabled, **args.policy | {"deterministic": fixed})
        for name, fixed in (("measured", False), ("fixed", True))
    }
    shown = {"name": -24, "mode": -10, "measured_us": 11, "fixed_us": 9, "ratio": 5}
    table = Table(shown | {"differences": -1}, args.csv)
    for layer, mode in rows:
        with table.attempt(f"{layer.name} {mode}"):
            table.add(_measure(machine, sides, layer, mode))
    if ratios := [float(row["ratio"]) for row in table.rows]:
        print(f"\ngeometric mean {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}")
    return table.exit_code()


def _measure(machine: Machine, sides: dict[str, Side], layer: Layer, mode: Mode) -> Row:
    works, sets = works_of(layer, list(PASSES)), tensors_of(machine, layer, mode)
    results, recipes = [], []
    for side in sides.values():
        with side():
            results.append([work(sets[0]) for work in works])
        recipes.append([row.recipe for row in faltung.torch.report()])
    for name, measured_result, fixed_result in zip(PASSES, *results, strict=True):
        check_against(name, fixed_result, measured_result)

    measured, fixed = map(sum, machine.measure(sides, works, sets).values())
    return {
        "name": layer.name,
        "mode": str(mode),
        "measured_us": 1e6 * measured,
        "fixed_us": 1e6 * fixed,
        "ratio": fixed / measured,
        "differences": " | ".join(f"{a} -> {b}" for a, b in zip(*recipes, strict=True) if a != b),
    }
