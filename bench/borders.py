"""what a padding mode costs: each padded layer's three passes, against its zero-padded twin's"""

import functools
import statistics
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import faltung
from bench.checks import check_against
from bench.layers import PASSES, tensors_of
from bench.machines import Machine, Side, Work, machine_of
from bench.suite import BenchError, Layer, Mode, selected_rows
from bench.table import Row, Table
from faltung._geometry import CIRCULAR, REFLECT, ZEROS
from faltung.torch import _custom_ops

_BORDERS = {"reflect": REFLECT, "circular": CIRCULAR}


def run(args: Namespace) -> int:
    rows = [(layer, mode) for layer, mode in selected_rows(args) if _has_borders(layer)]
    if not rows:
        raise BenchError("none of these layers has padding that could be reflected")
    machine, side = machine_of(args), functools.partial(faltung.torch.enabled, **args.policy)
    shown = {"name": -24, "mode": -10, "zeros_us": 9} | dict.fromkeys(_BORDERS, 8)
    table = Table(shown, args.csv)
    for layer, mode in rows:
        with table.attempt(f"{layer.name} {mode}"):
            table.add(_measure(machine, side, layer, mode))
    for name in _BORDERS:
        if ratios := [float(row[name]) for row in table.rows]:
            mean = statistics.geometric_mean(ratios)
            print(f"{name}: geometric mean {mean:.2f}, at most {max(ratios):.2f}")
    return table.exit_code()


def _has_borders(layer: Layer) -> bool:
    fits = all(count < size for count, size in zip(layer.padding, layer.size, strict=True))
    return any(layer.padding) and fits and not layer.transposed


def _works(
    layer: Layer, border: int, conv: Callable[..., Any], backward: Callable[..., Any]
) -> list[Work]:
    stride, padding, *rest = layer.geometry
    counts = [count for count in padding for _ in range(2)]
    geometry = (stride, counts, *rest, [border] * len(padding))
    return [
        lambda t: conv(t["x"], t["w"], None, *geometry),
        lambda t: backward(t["x"], t["w"], t["dy"], [True, False, False], *geometry)[0],
        lambda t: backward(t["x"], t["w"], t["dy"], [False, True, False], *geometry)[0],
    ]


def _measure(machine: Machine, side: Side, layer: Layer, mode: Mode) -> Row:
    """Each border's time over that with zeros."""
    sets, works = tensors_of(machine, layer, mode), []
    in_pytorch = (_custom_ops.conv_in_pytorch, _custom_ops.conv_backward_in_pytorch)
    for border in (ZEROS, *_BORDERS.values()):
        ours = _works(layer, border, _custom_ops.conv, _custom_ops.conv_backward)
        with side():
            results = [work(sets[0]) for work in ours]
        theirs = _works(layer, border, *in_pytorch)
        for name, result, work in zip(PASSES, results, theirs, strict=True):
            check_against(name, result, work(sets[0]))
        works += ours

    seconds = machine.measure({"": side}, works, sets)[""]
    zeros, *others = (sum(seconds[i : i + len(PASSES)]) for i in range(0, len(works), len(PASSES)))
    row: Row = {"name": layer.name, "mode": str(mode), "zeros_us": 1e6 * zeros}
    return row | {name: each / zeros for name, each in zip(_BORDERS, others, strict=True)}
