"""The suite's rows in JAX, on a GPU. A family is compiled and tuned together, and then timed."""

import itertools
import math
import statistics
from argparse import Namespace
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import torch
from jax.experimental.buffer_callback import buffer_callback

import faltung
from bench.beside.jax_program import Program
from bench.beside.rows import MOST_SECONDS, check_results, row_of
from bench.machines import Gpu
from bench.suite import BenchError, Layer, Mode
from bench.table import Row, Table

Operands = Sequence[jax.Array]

# XLA lets only a few runs wait in its queue.
_MOST_RUNS = 4
# The GPU's cycles for which the stream is held up: 2 ms at first, and at most 130 ms.
_DELAYS = (4 << 20, 32 << 20, 256 << 20)
# Beside a run of so many seconds, starting it does not count.
_LONG_RUN = 5e-3


class _Stopwatch:
    """Events on XLA's own stream, which is held up until the host has queued all that is timed."""

    def __init__(self) -> None:
        self._start, self._end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._stream: Any = None
        self._was_queued = False
        # It takes its turn in XLA's queue, whichever thread that runs on.
        self._stop = jax.jit(buffer_callback(self._on_stop, jax.ShapeDtypeStruct((1,), "f4")))
        self._start.record()
        self._stop().block_until_ready()

    def _on_stop(self, context: Any, _out: Any) -> None:
        if self._stream is None:
            self._stream = torch.cuda.ExternalStream(context.stream)
        if self._stream.cuda_stream != context.stream:
            raise BenchError("XLA has changed its stream")
        self._end.record(self._stream)
        self._was_queued = not self._start.query()

    def seconds(self, compiled: Any, sets: Sequence[Operands]) -> tuple[float, bool]:
        """For one run, and whether the GPU may have waited for the host."""
        for delay in _DELAYS:
            with torch.cuda.stream(self._stream):
                torch.cuda._sleep(delay)
                self._start.record()
            # The results are held together, so that they too lie apart.
            jax.block_until_ready([[compiled(*operands) for operands in sets], self._stop()])
            self._end.synchronize()
            seconds = self._start.elapsed_time(self._end) / 1e3 / len(sets)
            if self._was_queued or seconds > _LONG_RUN:
                return seconds, False
        return seconds, True


def add_rows(table: Table, rows: Sequence[tuple[Layer, Mode]], args: Namespace) -> None:
    if jax.default_backend() != "gpu":
        raise BenchError("--device cuda: JAX sees no GPU")
    jax.config.update("jax_enable_x64", any(mode.dtype_name == "f64" for _, mode in rows))
    stopwatch = _Stopwatch()
    for _, members in itertools.groupby(rows, lambda row: row[0].family):
        ours: dict[tuple[Layer, Mode], tuple[Any, Sequence[Any]]] = {}
        for layer, mode in members:
            with table.attempt(f"{layer.name} {mode}"):
                ours[layer, mode] = _start_tuning(layer, mode, args)
        # XLA tunes while it compiles, with the GPU locked for each timing. faltung's threads go on
        # compiling meanwhile, and its own timing comes afterwards.
        with ThreadPoolExecutor(args.jobs) as pool:
            theirs = {row: pool.submit(Program.of(*row).lowered().compile) for row in ours}
        faltung.jax.wait()
        for (layer, mode), (compiled, left) in ours.items():
            with table.attempt(f"{layer.name} {mode}"):
                sides = theirs[layer, mode], compiled
                table.add(_measure(layer, mode, sides, left, stopwatch, args))


def _start_tuning(layer: Layer, mode: Mode, args: Namespace) -> tuple[Any, Sequence[Any]]:
    """faltung's side, which has run once, and the report's rows for what it leaves to XLA."""
    program, policy = Program.of(layer, mode), args.policy
    # This tunes many layers at once. It finds the same winners if their kernels are in the cache.
    if policy["search"] == "measure":
        policy = policy | {"search": "background"}
    with faltung.jax.enabled(**policy):
        compiled = program.lowered().compile()
    left = faltung.jax.report()
    jax.block_until_ready(compiled(*_noise(program, mode)))
    return compiled, left


def _noise(program: Program, mode: Mode) -> Operands:
    tensors = [torch.randn(size, dtype=mode.dtype, device="cuda") for size in program.sizes]
    torch.cuda.synchronize()
    return list(map(jax.dlpack.from_dlpack, tensors))


def _measure(
    layer: Layer,
    mode: Mode,
    sides: tuple[Future[Any], Any],
    left: Sequence[Any],
    stopwatch: _Stopwatch,
    args: Namespace,
) -> Row:
    theirs, ours, program = sides[0].result(), sides[1], Program.of(layer, mode)
    # Runs take turns on several sets of arrays, so that they do not find theirs in the cache.
    size = 2 * layer.elements * mode.dtype.itemsize
    count = min(max(math.ceil(Gpu.ROTATION_BYTES / size), 2), _MOST_RUNS)
    sets = [_noise(program, mode) for _ in range(count)]
    with faltung.jax.enabled():  # This starts the report afresh.
        results = jax.block_until_ready([ours(*sets[0]), theirs(*sets[0])])
    report = [*left, *faltung.jax.report()]
    check_results(*results)
    del results

    times: list[list[float]] = []
    has_waited = False
    while len(times) < args.rounds and count * sum(map(sum, times)) < MOST_SECONDS / 4:
        seconds, waits = zip(
            *(stopwatch.seconds(each, sets) for each in (theirs, ours)), strict=True
        )
        times.append(list(seconds))
        has_waited |= any(waits)
    stock, own = map(statistics.median, zip(*times, strict=True))
    return row_of(layer, mode, stock, own, report, "the GPU waited for the host" * has_waited)
