"""The suite's rows in Paddle, on the CPU."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle

import faltung
from bench.beside.rows import check_results, fastest, row_of, seconds_of, served
from bench.suite import Layer, Mode
from bench.table import Row, Table


def add_rows(table: Table, rows: Sequence[tuple[Layer, Mode]], args: Namespace) -> None:
    for layer, mode in rows:
        with table.attempt(f"{layer.name} {mode}"):
            table.add(_measure(layer, mode, args))


def _measure(layer: Layer, mode: Mode, args: Namespace) -> Row:
    passes = _passes(layer, mode)

    def time_ours() -> float:
        with faltung.paddle.enabled(**args.policy):
            return seconds_of(passes)

    with faltung.paddle.enabled(**args.policy):
        ours = passes()
    report = served(faltung.paddle.report())
    check_results(ours, passes())
    del ours
    stock, own = fastest([lambda: seconds_of(passes), time_ours], args.rounds)
    return row_of(layer, mode, stock, own, report)


def _noise(sizes: Sequence[int], last: bool) -> Any:
    shape = (sizes[0], *sizes[2:], sizes[1]) if last else sizes
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _passes(layer: Layer, mode: Mode) -> Callable[[], Sequence[Any]]:
    """It returns y, dx and dw."""
    paddle.set_device("cpu")
    rank, last = len(layer.size), mode.channels == "last"
    space = "DHW"[-rank:] if rank > 1 else "L"
    dtype: Any = str(mode.dtype).removeprefix("torch.")
    x, w, dy = (
        paddle.to_tensor(each, dtype, stop_gradient=False)
        for each in (_noise(layer.x, last), _noise(layer.w, False), _noise(layer.y, last))
    )
    convolve = getattr(paddle.nn.functional, f"conv{rank}d{'_transpose' * layer.transposed}")
    options = {name: list(getattr(layer, name)) for name in ("stride", "padding", "dilation")}

    def all_three() -> Sequence[Any]:
        layout = f"N{space}C" if last else f"NC{space}"
        y = convolve(x, w, **options, groups=layer.groups, data_format=layout)
        return y.detach(), *paddle.grad(y, [x, w], dy)

    return all_three
