"""the layers of the suite in JAX or Paddle, on the CPU, with and without faltung"""

import contextlib
import os
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

import faltung
from bench import layers
from bench.checks import check_against
from bench.suite import BenchError, Layer, Mode, selected_rows
from bench.table import Row, Table

# Returns y, dx and dw once they are ready.
Passes = Callable[[], Sequence[Any]]

# A row ends early once it has taken so long.
_MOST_SECONDS = 2


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("framework", choices=["jax", "paddle"])


def run(args: Namespace) -> int:
    args.device = "cpu"
    # Paddle's default is one thread, but its libraries would share those that PyTorch has started.
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    rows = selected_rows(args)
    policy = {name: value for name, value in args.policy.items() if name not in ("norms", "fuse")}
    columns = ["stock_us", "faltung_us", "speedup"]
    table = Table({"name": -24, "mode": -10} | dict.fromkeys(columns, 10), args.csv)
    for layer, mode in rows:
        with table.attempt(f"{layer.name} {mode}"):
            passes = (_in_jax if args.framework == "jax" else _in_paddle)(layer, mode)
            row: Row = {"family": layer.family, "name": layer.name, "mode": str(mode)}
            table.add(row | _measure(passes, getattr(faltung, args.framework), policy, args.rounds))
    layers.print_summary(table.rows)
    return table.exit_code()


def _measure(passes: Passes, drop_in: Any, policy: dict[str, Any], rounds: int) -> Row:
    def timed(is_ours: bool) -> tuple[float, Sequence[Any]]:
        with drop_in.enabled(**policy) if is_ours else contextlib.nullcontext():
            start = time.perf_counter()
            results = passes()
            return time.perf_counter() - start, results

    theirs, ours = (timed(side)[1] for side in (False, True))
    if any(row.code not in ("own", "vendor") for row in drop_in.report()):
        raise BenchError(f"faltung left it alone:\n{drop_in.report()}")
    for name, *pair in zip(layers.PASSES, ours, theirs, strict=True):
        check_against(name, *map(from_dlpack, pair))
    del theirs, ours, pair

    times: list[tuple[float, float]] = []
    while len(times) < rounds and sum(map(sum, times)) < _MOST_SECONDS:
        times.append((timed(False)[0], timed(True)[0]))
    stock, own = map(min, zip(*times, strict=True))
    return {"stock_us": 1e6 * stock, "faltung_us": 1e6 * own, "speedup": stock / own}


def _noise(sizes: Sequence[int], last: bool) -> Any:
    shape = (sizes[0], *sizes[2:], sizes[1]) if last else sizes
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _in_jax(layer: Layer, mode: Mode) -> Passes:
    """Channels-last layers have Flax's filters, and the others Equinox's."""
    import jax

    last, space = mode.channels == "last", "DHW"[-len(layer.size) :]
    activations, filters = (f"N{space}C", f"{space}IO") if last else (f"NC{space}", f"OI{space}")
    w = _noise((layer.out_channels, layer.in_channels // layer.groups, *layer.kernel), False)
    arrays = (
        _noise(layer.x, last),
        np.moveaxis(w, (0, 1), (-1, -2)) if last else w,
        _noise(layer.y, last),
    )
    dtype = str(mode.dtype).removeprefix("torch.")
    x, w, dy = jax.device_put([each.astype(dtype) for each in arrays], jax.devices("cpu")[0])

    stride, spacing, pads = layer.stride, None, list(layer.padding)
    if layer.transposed:
        stride, spacing = (1,) * len(stride), stride
        pads = [d * (k - 1) - p for d, k, p in zip(layer.dilation, layer.kernel, pads, strict=True)]
    options = (stride, [(p, p) for p in pads], spacing, layer.dilation)

    def convolve(x: Any, w: Any) -> Any:
        numbers = (activations, filters, activations)
        return jax.lax.conv_general_dilated(x, w, *options, numbers, layer.groups)

    @jax.jit
    def all_three(x: Any, w: Any, dy: Any) -> Sequence[Any]:
        y, pull_back = jax.vjp(convolve, x, w)
        return y, *pull_back(dy)

    return lambda: jax.block_until_ready(all_three(x, w, dy))


def _in_paddle(layer: Layer, mode: Mode) -> Passes:
    import paddle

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
