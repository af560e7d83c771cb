"""a norm's forward and backward pass, against PyTorch's and against eight passes over memory"""

import math
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import faltung
from bench.checks import check_against
from bench.machines import Machine, Side, Tensors, machine_of, sides_of
from bench.suite import MODES, Mode, matches
from bench.table import Row, Table

# Forward, x is read twice and y is written. Backward, x and dy are read twice and dx is written.
_PASSES = 8
_GROUPS = 32


class Norm(NamedTuple):
    kind: str
    sizes: tuple[int, ...]  # On a GPU. The CPU has a sixteenth of the batch, or at least one.

    def __str__(self) -> str:
        return f"{self.kind}.{'x'.join(map(str, self.sizes))}"

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if self.kind == "batch":
            return F.batch_norm(x, None, None, weight, bias, training=True)
        if self.kind == "instance":
            return F.instance_norm(x, None, None, weight, bias)
        return F.group_norm(x, _GROUPS, weight, bias)


NORMS = [
    Norm("batch", (128, 64, 112, 112)),
    Norm("batch", (128, 144, 56, 56)),
    Norm("batch", (128, 64, 56, 56)),
    Norm("batch", (128, 1024, 14, 14)),
    Norm("batch", (256, 2048, 7, 7)),
    Norm("batch", (128, 256, 14, 14)),
    Norm("batch", (128, 512, 7, 7)),
    Norm("batch", (16, 3, 1001, 1001)),
    Norm("batch", (61, 150, 57, 57)),
    Norm("batch", (64, 512, 1000)),
    Norm("instance", (2, 32, 128, 128, 128)),
    Norm("instance", (16, 256, 64, 64)),
    Norm("group", (8, 128, 256, 256)),
    Norm("group", (32, 640, 32, 32)),
]


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--norm", nargs="+", default=["*"], metavar="PATTERN", help="such as 'batch.128x*'")
    add("--mode", nargs="+", choices=MODES, metavar="MODE", help=", ".join(MODES))
    add("--rounds", type=int, default=5, help="fewest timed runs (default 5)")


def run(args: Namespace) -> int:
    sides, machine = sides_of(args), machine_of(args)
    usual = (
        ["bf16-last", "bf16-first", "f32-first"]
        if args.device == "cuda"
        else ["f32-last", "f32-first"]
    )
    columns = [*(f"{side}_us" for side in sides), "speedup", "over_memory"]
    table = Table({"name": -26, "mode": -10, "MB": 4} | {c: len(c) for c in columns}, args.csv)
    for norm in (each for each in NORMS if matches(str(each), args.norm)):
        for mode in (MODES[name] for name in args.mode or usual):
            # PyTorch copies any other layout for these, before the norm is reached.
            is_copied = norm.kind == "instance" or (norm.kind == "group" and args.device == "cuda")
            if mode.channels == "first" or not (is_copied or len(norm.sizes) == 3):
                with table.attempt(f"{norm} {mode}"):
                    table.add(_measure(machine, sides, norm, mode))
    return table.exit_code()


def _measure(machine: Machine, sides: Mapping[str, Side], norm: Norm, mode: Mode) -> Row:
    batch, *rest = norm.sizes
    sizes = (batch if machine.device == "cuda" else max(batch // 16, 1), *rest)
    sets = machine.tensors({"x": sizes, "dy": sizes}, mode)
    dtype = mode.dtype if norm.kind == "group" else torch.promote_types(mode.dtype, torch.float32)
    parameters = torch.rand(2, sizes[1], device=machine.device, dtype=dtype).unbind()

    def work(tensors: Tensors, parameters: Sequence[Tensor] = parameters) -> tuple[Tensor, ...]:
        inputs = [each.detach().requires_grad_() for each in (tensors["x"], *parameters)]
        y = norm(*inputs)
        return y.detach(), *torch.autograd.grad(y, inputs, tensors["dy"])

    results = []
    for side in sides.values():
        with side():
            results.append(work(sets[0]))
            faltung.torch.wait()
    if len(results) == 2:
        if machine.device == "cpu":  # There PyTorch's f32 sums over a million pixels err by 1e-4.
            wide = {name: each.double() for name, each in sets[0].items()}
            results[0] = work(wide, [each.double() for each in parameters])
        for name, theirs, ours in zip(("y", "dx", "dweight", "dbias"), *results, strict=True):
            check_against(name, ours.to(mode.dtype), theirs)
    del results

    size = math.prod(sizes) * mode.dtype.itemsize
    seconds = {name: each for name, (each,) in machine.measure(sides, [work], sets).items()}
    row: Row = {"name": str(norm), "mode": str(mode), "MB": f"{size / 1e6:.0f}"}
    row |= {f"{name}_us": 1e6 * each for name, each in seconds.items()}
    if "pytorch" in sides:
        row["speedup"] = seconds["pytorch"] / seconds["faltung"]
    row["over_memory"] = seconds["faltung"] / (_PASSES * size / machine.bandwidth)
    return row
