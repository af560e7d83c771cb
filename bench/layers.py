"""the three passes of each layer of the suite (the default command)"""

import contextlib
import statistics
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

import faltung
from bench.checks import check_adjoint, check_against
from bench.machines import Machine, Side, Tensors, Work, machine_of, sides_of
from bench.suite import BenchError, Layer, Mode, read_rows, selected_rows
from bench.table import Row, Table

aten = torch.ops.aten

# Each pass, and the tensor that has the sizes of its result.
PASSES = {"forward": "dy", "grad_input": "x", "grad_weight": "w"}
_FLOOR = "floor_all_three_us"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--passes", action="store_true", help="show each pass's time")
    add("--forward-only", action="store_true")
    add("--peer", type=Path, metavar="FILE", help="take PyTorch's times from an earlier --csv file")
    add(
        "--plan-ahead",
        action="store_true",
        help="first compile every row's likeliest kernels at once",
    )


def run(args: Namespace) -> int:
    rows = selected_rows(args)
    peer = _read_peer(args.peer) if args.peer else {}
    args.alone |= bool(args.peer)
    passes = list(PASSES)[: 1 if args.forward_only else None]
    machine = machine_of(args)
    if args.plan_ahead:
        _plan_ahead(machine, rows, passes, args)

    shown = {
        "name": -24,
        "mode": -10,
        "pytorch_us": 10,
        "faltung_us": 10,
        "floor_us": 8,
        "speedup": 7,
    }
    shown |= {"passes (pytorch/faltung)": -36} if args.passes else {}
    table = Table(shown | {"code": -6, "recipes": -1}, args.csv)
    for layer, mode in rows:
        with table.attempt(f"{layer.name} {mode}"):
            stored = peer.get((layer.name, mode))
            table.add(_measure(machine, sides_of(args), layer, mode, passes, stored))
    print_summary(table.rows)
    return table.exit_code()


def works_of(layer: Layer, passes: Sequence[str]) -> list[Work]:
    geometry = layer.geometry

    def backward(t: Tensors, mask: list[bool]) -> Sequence[Tensor]:
        return aten.convolution_backward.default(t["dy"], t["x"], t["w"], None, *geometry, mask)

    works: dict[str, Work] = {
        "forward": lambda t: aten.convolution.default(t["x"], t["w"], None, *geometry),
        "grad_input": lambda t: backward(t, [True, False, False])[0],
        "grad_weight": lambda t: backward(t, [False, True, False])[1],
    }
    return [works[name] for name in passes]


def tensors_of(machine: Machine, layer: Layer, mode: Mode) -> list[Tensors]:
    return machine.tensors({"x": layer.x, "w": layer.w, "dy": layer.y}, mode)


def _measure(
    machine: Machine,
    sides: Mapping[str, Side],
    layer: Layer,
    mode: Mode,
    passes: Sequence[str],
    stored: Mapping[str, str] | None,
) -> Row:
    works, sets = works_of(layer, passes), tensors_of(machine, layer, mode)
    report = _tune_and_check(sides, dict(zip(passes, works, strict=True)), sets[0])
    times = {
        side: [1e6 * s for s in each] for side, each in machine.measure(sides, works, sets).items()
    }
    if stored:
        times["pytorch"] = [float(stored[f"{name}_us"]) for name in passes]
    floor = float(stored[_FLOOR]) / 3 if stored else 1e6 * machine.floor(layer, mode)
    ours, theirs = times["faltung"], times.get("pytorch", [float("nan")] * len(passes))

    codes = {row.code for row in report}
    return {
        "family": layer.family,
        "name": layer.name,
        "mode": str(mode),
        "dtype": mode.dtype_name,
        "channels": mode.channels,
        "pytorch_us": sum(theirs),
        "faltung_us": sum(ours),
        "floor_us": floor * len(passes),
        "speedup": sum(theirs) / sum(ours),
        **{f"{name}_us": time for name, time in zip(passes, theirs, strict=True)},
        **{f"faltung_{name}_us": time for name, time in zip(passes, ours, strict=True)},
        _FLOOR: 3 * floor,
        "passes (pytorch/faltung)": " ".join(map("{:.0f}/{:.0f}".format, theirs, ours)),
        "code": codes.pop() if len(codes) == 1 else "mixed",
        "recipes": " | ".join(row.recipe for row in report),
    }


def _tune_and_check(
    sides: Mapping[str, Side], works: Mapping[str, Work], tensors: Tensors
) -> faltung.torch.Report:
    """Runs every pass once on each side, and returns faltung's report."""
    with sides["faltung"]():
        results = {name: work(tensors) for name, work in works.items()}
    report = faltung.torch.report()
    if "pytorch" in sides:
        for name, work in works.items():
            check_against(name, results[name], work(tensors))
    else:
        check_adjoint([(result, tensors[PASSES[name]]) for name, result in results.items()])
    return report


def _plan_ahead(
    machine: Machine, rows: Sequence[tuple[Layer, Mode]], passes: Sequence[str], args: Namespace
) -> None:
    """Planning by estimate times nothing, so it can go on in many threads at once."""

    def plan(work: Work, tensors: Tensors) -> None:
        with contextlib.suppress(RuntimeError):  # The row will meet this again, and report it.
            work(tensors)

    # The largest first, so that the random data is drawn once.
    by_size = sorted(rows, key=lambda row: -row[0].elements)
    with (
        faltung.torch.enabled(**args.policy | {"search": "estimate"}),
        ThreadPoolExecutor() as pool,
    ):
        for layer, mode in by_size:
            tensors = tensors_of(machine, layer, mode)[0]
            for work in works_of(layer, passes):
                pool.submit(plan, work, tensors)


def _read_peer(path: Path) -> dict[tuple[str, Mode], dict[str, str]]:
    rows = read_rows(
        path, ["name", "dtype", "channels", *(f"{name}_us" for name in PASSES), _FLOOR]
    )
    if not rows:
        raise BenchError(f"{path} has no rows")
    return {(row["name"], Mode(row["dtype"], row["channels"])): row for row in rows}


def print_summary(rows: Sequence[Row]) -> None:
    if not rows:
        return
    print()
    shown = {"family": -16, "rows": 4, "speedup": 7, "lowest": 6, "faltung/floor": 13}
    table = Table(shown, None)
    for family in [*dict.fromkeys(row["family"] for row in rows), "all"]:
        members = [row for row in rows if family in (row["family"], "all")]
        speedups = [s for row in members if (s := float(row["speedup"])) > 0]  # Not NaN.
        summary: Row = {"family": family, "rows": str(len(members))}
        if "floor_us" in members[0]:
            over_floor = (float(row["faltung_us"]) / float(row["floor_us"]) for row in members)
            summary["faltung/floor"] = statistics.geometric_mean(over_floor)
        if speedups:
            summary |= {"speedup": statistics.geometric_mean(speedups), "lowest": min(speedups)}
        table.add(summary)
