"""The suite's rows in JAX, on the CPU, where XLA needs minutes for some of them."""

import contextlib
import multiprocessing
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import jax
import torch
from torch import Tensor

import faltung
from bench.beside.jax_program import Program, time_first_runs
from bench.beside.rows import check_results, fastest, row_of, seconds_of, served
from bench.suite import Layer, Mode
from bench.table import Row, Table

# If XLA's first run takes more seconds than these, it is also its last.
_SLOW = 1


class _Child:
    """Runs XLA's side in another process, since nothing else can stop a run."""

    def __init__(self) -> None:
        self._process: Any = None

    def seconds(self, program: Program, cap: float) -> float:
        """Of one run, or the cap if it is not over by then."""
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, other_end = context.Pipe()
            self._process = context.Process(target=time_first_runs, args=[other_end], daemon=True)
            self._process.start()
            other_end.close()
        try:
            self._pipe.send(program)
            self._pipe.recv()
            if self._pipe.poll(cap):
                return min(self._pipe.recv(), cap)
        except BaseException:
            self.close()
            raise
        self.close()
        return cap

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._process = None


def add_rows(table: Table, rows: Sequence[tuple[Layer, Mode]], args: Namespace) -> None:
    with contextlib.closing(_Child()) as child:
        for layer, mode in rows:
            with table.attempt(f"{layer.name} {mode}"), jax.enable_x64(mode.dtype_name == "f64"):
                table.add(_measure(layer, mode, child, args))


def _measure(layer: Layer, mode: Mode, child: _Child, args: Namespace) -> Row:
    program = Program.of(layer, mode)
    tensors = [torch.randn(size, dtype=mode.dtype) for size in program.sizes]
    operands = list(map(jax.dlpack.from_dlpack, tensors))

    def run(compiled: Any) -> Sequence[jax.Array]:
        return jax.block_until_ready(compiled(*operands))

    with faltung.jax.enabled(**args.policy):
        ours = program.lowered().compile()
    results = run(ours)
    report = served(faltung.jax.report())

    first = child.seconds(program, args.cap)
    if first >= min(_SLOW, args.cap):
        check_results(results, _in_pytorch(layer, mode, tensors, program))
        del results
        (own,) = fastest([lambda: seconds_of(lambda: run(ours))], args.rounds)
        note = "lower bound" if first == args.cap else "one run of XLA's"
        return row_of(layer, mode, first, own, report, note)

    theirs = program.lowered().compile()
    check_results(results, run(theirs))
    del results
    sides = [lambda: seconds_of(lambda: run(theirs)), lambda: seconds_of(lambda: run(ours))]
    stock, own = fastest(sides, args.rounds)
    return row_of(layer, mode, stock, own, report)


def _in_pytorch(layer: Layer, mode: Mode, flat: Sequence[Tensor], program: Program) -> list[Tensor]:
    """What the program should give."""
    x, w, dy = (each.detach().view(shape) for each, shape in zip(flat, program.shapes, strict=True))
    inputs = x.requires_grad_(), w.requires_grad_()
    if mode.channels == "last":
        x, w, dy = x.movedim(-1, 1), w.movedim((-1, -2), (0, 1)), dy.movedim(-1, 1)
    if layer.transposed:  # PyTorch's filter runs backwards, and has its input channels first.
        flipped = w.flip(list(range(2, w.dim())))
        w = flipped.unflatten(0, (layer.groups, -1)).transpose(1, 2).flatten(0, 1)
    y = torch.ops.aten.convolution(x, w, None, *layer.geometry)
    dx, dw = torch.autograd.grad(y, inputs, dy)
    return [y.detach().movedim(1, -1 if mode.channels == "last" else 1), dx, dw]
