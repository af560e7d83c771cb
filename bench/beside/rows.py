"""What the frameworks' benchmarks share: checking a row, timing it on the CPU, and its columns."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch.utils.dlpack import from_dlpack

from bench.checks import check_against
from bench.layers import PASSES
from bench.suite import BenchError, Layer, Mode
from bench.table import Row

# A row ends early once it has taken so long.
MOST_SECONDS = 2


def check_results(ours: Sequence[Any], theirs: Sequence[Any]) -> None:
    """Each has y, dx and dw."""
    for name, *pair in zip(PASSES, ours, theirs, strict=True):
        check_against(name, *map(from_dlpack, pair))


def served(report: Any) -> Any:
    """The report, if faltung has run all that it lists."""
    if not report or any(row.code not in ("own", "vendor") for row in report):
        raise BenchError(f"faltung left it alone:\n{report}")
    return report


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    _results = work()  # They are freed once the clock has been read.
    return time.perf_counter() - start


def fastest(sides: Sequence[Callable[[], float]], rounds: int) -> list[float]:
    """Each side returns its seconds. They alternate, so that noise falls on all."""
    times: list[list[float]] = []
    while len(times) < rounds and sum(map(sum, times)) < MOST_SECONDS:
        times.append([side() for side in sides])
    return list(map(min, zip(*times, strict=True)))


def row_of(
    layer: Layer, mode: Mode, stock: float, ours: float, report: Iterable[Any], note: str = ""
) -> Row:
    codes = {row.code for row in report}
    return {
        "family": layer.family,
        "name": layer.name,
        "mode": str(mode),
        "stock_us": 1e6 * stock,
        "faltung_us": 1e6 * ours,
        "speedup": stock / ours,
        "code": codes.pop() if len(codes) == 1 else "mixed",
        "note": note,
        "recipes": " | ".join(row.recipe for row in report),
    }
