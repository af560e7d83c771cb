"""what an overflowed step costs: the three passes with NaN or Inf in dy, against finite values"""

import functools
import math
from argparse import Namespace
from collections.abc import Callable

import torch
from torch import Tensor

import faltung
from bench.layers import PASSES, tensors_of, works_of
from bench.machines import Machine, Side, Tensors, machine_of
from bench.suite import BenchError, Layer, Mode, selected_rows
from bench.table import Row, Table


def _with_infinities(share: float, dy: Tensor) -> Tensor:
    return torch.where(torch.rand_like(dy, dtype=torch.float32) < share, dy.sign() * math.inf, dy)


def _with_nan_slice(axis: int, dy: Tensor) -> Tensor:
    spoiled = dy.clone()
    spoiled.select(axis, -1).fill_(math.nan)
    return spoiled


# The layer in which a step overflows sees some infinities, and those before it see NaN.
_PATTERNS: dict[str, Callable[[Tensor], Tensor]] = {
    "all_nan": lambda dy: torch.full_like(dy, math.nan),
    "nan_sample": functools.partial(_with_nan_slice, 0),
    "nan_channel": functools.partial(_with_nan_slice, 1),
    "all_inf": functools.partial(_with_infinities, 1),
    "few_inf": functools.partial(_with_infinities, 1e-5),
    "many_inf": functools.partial(_with_infinities, 1e-2),
}


def run(args: Namespace) -> int:
    rows, machine = selected_rows(args), machine_of(args)
    side = functools.partial(faltung.torch.enabled, **args.policy)
    shown = {"name": -24, "mode": -10, "finite_us": 9} | dict.fromkeys(_PATTERNS, 11)
    table = Table(shown, args.csv)
    for layer, mode in rows:
        with table.attempt(f"{layer.name} {mode}"):
            table.add(_measure(machine, side, layer, mode))
    return table.exit_code()


def _measure(machine: Machine, side: Side, layer: Layer, mode: Mode) -> Row:
    """Each pattern's time over that with finite values."""
    works, sets = works_of(layer, list(PASSES)), tensors_of(machine, layer, mode)
    with side():
        for work in works:
            work(sets[0])
    recipes = " | ".join(row.recipe for row in faltung.torch.report())
    finite = machine.measure({"": side}, works, sets)[""]
    row: Row = {"name": layer.name, "mode": str(mode), "finite_us": 1e6 * sum(finite)}
    for name, spoil in _PATTERNS.items():
        spoiled = [each | {"dy": spoil(each["dy"])} for each in sets]
        _check_reach(name, side, layer, spoiled[0])
        seconds = machine.measure({"": side}, works, spoiled)[""]
        row[name] = sum(seconds) / sum(finite)
        row[f"{name}_passes"] = " ".join(
            f"{s / f:.1f}" for s, f in zip(seconds, finite, strict=True)
        )
    return row | {"recipes": recipes}


def _check_reach(pattern: str, side: Side, layer: Layer, tensors: Tensors) -> None:
    """The input gradient must be finite exactly where no window holds a spoiled value."""
    (work,) = works_of(layer, ["grad_input"])
    with side():
        reached = ~work(tensors).isfinite()
        spoiled = (~tensors["dy"].isfinite()).to(tensors["dy"].dtype)
        counts = work(tensors | {"dy": spoiled, "w": torch.ones_like(tensors["w"])})
    if not torch.equal(reached, counts > 0):
        raise BenchError(f"{pattern}: {(reached != (counts > 0)).sum()} elements of dx are wrong")
