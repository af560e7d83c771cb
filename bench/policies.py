"""What one policy costs beside another, for each layer."""

import functools
import statistics
from argparse import Namespace
from typing import Any

import faltung
from bench.checks import check_against
from bench.layers import PASSES, tensors_of, works_of
from bench.machines import Machine, Side, machine_of
from bench.suite import Layer, Mode, selected_rows
from bench.table import Row, Table


def compare(args: Namespace, **policies: dict[str, Any]) -> int:
    """The ratio is the second policy's time over the first's."""
    rows, machine = selected_rows(args), machine_of(args)
    sides: dict[str, Side] = {
        name: functools.partial(faltung.torch.enabled, **args.policy | policy)
        for name, policy in policies.items()
    }
    shown = {"name": -24, "mode": -10} | {f"{name}_us": len(name) + 3 for name in sides}
    table = Table(shown | {"ratio": 5, "differences": -1}, args.csv)
    for layer, mode in rows:
        with table.attempt(f"{layer.name} {mode}"):
            table.add(_measure(machine, sides, layer, mode))
    if ratios := [float(row["ratio"]) for row in table.rows]:
        mean = statistics.geometric_mean(ratios)
        print(f"\ngeometric mean {mean:.3f}, from {min(ratios):.2f} to {max(ratios):.2f}")
    return table.exit_code()


def _measure(machine: Machine, sides: dict[str, Side], layer: Layer, mode: Mode) -> Row:
    works, sets = works_of(layer, list(PASSES)), tensors_of(machine, layer, mode)
    results, recipes = [], []
    for side in sides.values():
        with side():
            results.append([work(sets[0]) for work in works])
        recipes.append([row.recipe for row in sorted(faltung.torch.report())])
    for name, *pair in zip(PASSES, *results, strict=True):
        check_against(name, *pair)

    seconds = {name: sum(each) for name, each in machine.measure(sides, works, sets).items()}
    first, second = seconds.values()
    return {
        "name": layer.name,
        "mode": str(mode),
        **{f"{name}_us": 1e6 * each for name, each in seconds.items()},
        "ratio": second / first,
        "differences": " | ".join(f"{a} -> {b}" for a, b in zip(*recipes, strict=True) if a != b),
    }
