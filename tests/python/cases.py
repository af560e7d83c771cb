"""The convolutions that the tests try, and the yardstick for their results."""

import csv
import os
import random
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import faltung

aten = torch.ops.aten

ROOT = Path(__file__).parents[2]

# The accuracy contract: relative L2 error against fp64, on random data.
BOUNDS = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}

LIBRARY_WARNING = "# faltung warning:"

# Inductor otherwise spends a minute on probing the C++ compiler and precompiling headers.
QUICK_START = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
needs_tracer = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="needs torch.jit.trace")

Sizes = tuple[int, ...]


@dataclass(frozen=True)
class Case:
    x: Sizes
    w: Sizes
    stride: Sizes = (1,)
    padding: Sizes = (0,)
    dilation: Sizes = (1,)
    transposed: bool = False
    output_padding: Sizes = (0,)
    groups: int = 1

    def __str__(self) -> str:
        x, w, stride = ("x".join(map(str, sizes)) for sizes in (self.x, self.w, self.stride))
        return f"{x}-{w}-s{stride}-g{self.groups}{'-transposed' * self.transposed}"

    @property
    def geometry(self) -> tuple:
        """The last six arguments of aten::convolution."""
        per_axis = (self.stride, self.padding, self.dilation, self.output_padding)
        rank = len(self.x) - 2
        stride, padding, dilation, extra = (list(v) * (rank // len(v)) for v in per_axis)
        return stride, padding, dilation, self.transposed, extra, self.groups

    @property
    def keywords(self) -> dict:
        """The same for faltung's own functions."""
        names = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
        return dict(zip(names, self.geometry, strict=True))

    @property
    def y(self) -> Sizes:
        x, w = torch.empty(self.x, device="meta"), torch.empty(self.w, device="meta")
        return tuple(self.conv(x, w).shape)

    def conv(self, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
        return aten.convolution(x, w, bias, *self.geometry)

    def tensors(self, dtype: torch.dtype, device: str, last: bool = False) -> dict[str, Tensor]:
        """Random values, the same on every device, for every input of every operation."""
        y = self.y
        sizes = {"x": self.x, "w": self.w, "b": y[1:2], "dy": y}
        sizes |= {"ddx": self.x, "ddw": self.w, "ddb": y[1:2]}
        tensors = {name: torch.randn(size).to(device, dtype) for name, size in sizes.items()}
        return {name: channels_last(t) if last else t for name, t in tensors.items()}

    def results(self, t: dict[str, Tensor]) -> dict[str, Tensor]:
        """What PyTorch's three operators give, whoever serves them."""
        everything = (*self.geometry, [True] * 3)
        first = aten.convolution_backward(t["dy"], t["x"], t["w"], t["b"].shape, *everything)
        second = aten._convolution_double_backward(
            t["ddx"], t["ddw"], t["ddb"], t["dy"], t["w"], t["x"], *everything
        )
        names = ("y", "dx", "dw", "db", "ddy", "second dx", "second dw")
        return dict(zip(names, (self.conv(t["x"], t["w"], t["b"]), *first, *second), strict=True))

    def exact_results(self, t: dict[str, Tensor]) -> dict[str, Tensor]:
        """The same in fp64, from nothing but PyTorch's forward and backward on the CPU."""
        x, w, b, dy, ddx, ddw, ddb = (v.to("cpu", torch.float64).contiguous() for v in t.values())
        everything = (b.shape, *self.geometry, [True] * 3)
        dx, dw, db = aten.convolution_backward(dy, x, w, *everything)
        second_dx, second_dw, _ = aten.convolution_backward(dy, ddx, ddw, *everything)
        return {
            "y": self.conv(x, w, b),
            "dx": dx,
            "dw": dw,
            "db": db,
            "ddy": self.conv(ddx, w, ddb) + self.conv(x, ddw),
            "second dx": second_dx,
            "second dw": second_dw,
        }


def channels_last(tensor: Tensor) -> Tensor:
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.dim() > 2 else tensor


def edge_cases() -> list[Case]:
    def sizes(text: str) -> Sizes:
        return tuple(map(int, text.split("x")))

    columns = ("x", "w", "stride", "padding", "dilation", "output_padding")
    with (ROOT / "suite/edge_cases.csv").open() as file:
        return [
            Case(
                **{column: sizes(row[column]) for column in columns},
                transposed=row["transposed"] == "1",
                groups=int(row["groups"]),
            )
            for row in csv.DictReader(file)
        ]


def random_cases(count: int, seed: int) -> list[Case]:
    draw = random.Random(seed)
    return [_random_case(draw) for _ in range(count)]


def _random_case(draw: random.Random) -> Case:
    rank = draw.randint(1, 3)
    transposed = draw.random() < 0.3
    groups = draw.choice([1, 1, 2, 3, 8])
    per_group, filters = draw.choice([1, 1, 2, 5, 9]), draw.choice([1, 1, 2, 4, 7])

    axes = []
    for _ in range(rank):
        kernel, stride, dilation = draw.randint(1, 4), draw.randint(1, 3), draw.choice([1, 1, 2])
        span = dilation * (kernel - 1) + 1
        padding = draw.randint(0, span // 2)
        size = span + draw.randint(1, 24 // rank)
        extra = draw.randrange(max(stride, dilation)) if transposed else 0
        axes.append((size, kernel, stride, padding, dilation, extra))
    size, kernel, stride, padding, dilation, extra = zip(*axes, strict=True)

    x = (draw.randint(1, 3), groups * per_group, *size)
    w = (x[1], filters, *kernel) if transposed else (groups * filters, per_group, *kernel)
    return Case(x, w, stride, padding, dilation, transposed, extra, groups)


class ShuffledFilter(TorchFunctionMode):
    """A faulty convolution: it shuffles the weights of the first grouped layer that it meets."""

    def __init__(self) -> None:
        super().__init__()
        self.done = False

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function is torch.conv2d and arguments[-1] > 1 and not self.done:
            self.done = True
            x, w, *rest = arguments
            order = torch.randperm(w.numel(), generator=torch.Generator().manual_seed(0))
            arguments = (x, w.flatten()[order].view_as(w), *rest)
        return function(*arguments, **(keywords or {}))


def assert_within(actual: Tensor, exact: Tensor, bound: float, name: str = "result") -> None:
    """Fails unless the relative L2 error is within the bound. A NaN fails."""
    assert actual.shape == exact.shape, name
    exact = exact.detach().to("cpu", torch.complex128 if exact.is_complex() else torch.float64)
    error = (actual.detach().cpu() - exact).norm()
    assert error <= bound * exact.norm(), f"{name}: relative error {error / exact.norm():.2e}"


def assert_served() -> None:
    """Fails unless convolutions have run, and all of them through faltung."""
    report = faltung.torch.report()
    assert report
    assert all(row.code != "pytorch" for row in report), report


def run_program(program: str, *arguments: object, timeout: int = 180, **environment: str) -> str:
    """Runs Python code in a process of its own, with no tuning results. Returns what it printed."""
    ended = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program), *map(str, arguments)],
        env=os.environ | {"FALTUNG_CACHE_DIR": ""} | environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert ended.returncode == 0, ended.stderr
    assert LIBRARY_WARNING not in ended.stderr, ended.stderr
    return ended.stdout
