"""The layers of suite/, the modes that they run in, and the least work that they come to."""

import csv
import fnmatch
import math
from argparse import Namespace
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

Sizes = tuple[int, ...]

_FOLDER = Path(__file__).parents[1] / "suite"
_SUITES = {"layers": _FOLDER / "layers.csv", "drawn": _FOLDER / "drawn_layers.csv"}
_DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16, "f64": torch.float64}


class BenchError(Exception):
    """A mistake in the command, or a row that cannot be measured."""


@dataclass(frozen=True)
class Mode:
    dtype_name: str
    channels: str  # "first" or "last".

    def __str__(self) -> str:
        return f"{self.dtype_name}-{self.channels}"

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.dtype_name]

    def view(self, memory: torch.Tensor, sizes: Sizes) -> torch.Tensor:
        """The start of a flat tensor, in this layout."""
        memory = memory[: math.prod(sizes)]
        if self.channels == "first" or len(sizes) == 1:
            return memory.view(sizes)
        return memory.view(sizes[0], *sizes[2:], sizes[1]).movedim(-1, 1)


MODES = {f"{d}-{channels}": Mode(d, channels) for d in _DTYPES for channels in ("first", "last")}
_USUAL_MODES = {"cuda": ["bf16-last", "bf16-first", "f32-first"], "cpu": ["f32-first", "f32-last"]}


@dataclass(frozen=True)
class Layer:
    family: str
    name: str
    batch: int
    in_channels: int
    out_channels: int
    size: Sizes
    kernel: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes
    groups: int
    transposed: bool

    @property
    def geometry(self) -> tuple[Any, ...]:
        """The last six arguments of aten::convolution."""
        no_output_padding = [0] * len(self.size)
        return (
            self.stride,
            self.padding,
            self.dilation,
            self.transposed,
            no_output_padding,
            self.groups,
        )

    @property
    def x(self) -> Sizes:
        return self.batch, self.in_channels, *self.size

    @property
    def w(self) -> Sizes:
        if self.transposed:
            return self.in_channels, self.out_channels // self.groups, *self.kernel
        return self.out_channels, self.in_channels // self.groups, *self.kernel

    @property
    def y(self) -> Sizes:
        extents = []
        for size, kernel, stride, padding, dilation in self._axes():
            span = dilation * (kernel - 1) + 1
            if self.transposed:
                extents.append((size - 1) * stride + span - 2 * padding)
            else:
                extents.append((size + 2 * padding - span) // stride + 1)
        return self.batch, self.out_channels, *extents

    @property
    def elements(self) -> int:
        """What any one pass reads and writes."""
        return math.prod(self.x) + math.prod(self.w) + math.prod(self.y)

    @property
    def multiply_adds(self) -> int:
        """Of any one pass by the direct method, without the taps that meet padding."""
        total = self.batch * self.in_channels * self.out_channels // self.groups
        for out, (size, kernel, stride, padding, dilation) in zip(
            self.y[2:], self._axes(), strict=True
        ):
            windows, extent = (size, out) if self.transposed else (out, size)
            positions = torch.arange(windows)[:, None] * stride + torch.arange(kernel) * dilation
            total *= int(((positions >= padding) & (positions < padding + extent)).sum())
        return total

    def _axes(self) -> Iterable[Sizes]:
        return zip(self.size, self.kernel, self.stride, self.padding, self.dilation, strict=True)


def matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def read_rows(path: Path, columns: Iterable[str]) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        reader = csv.DictReader(file)
        if missing := [column for column in columns if column not in (reader.fieldnames or ())]:
            raise BenchError(f"{path} lacks the columns {', '.join(missing)}")
        return list(reader)


def selected_rows(args: Namespace) -> list[tuple[Layer, Mode]]:
    columns = [*Layer.__dataclass_fields__, "cpu_batch"]
    layers = [
        _layer(row, args.batch or int(row["cpu_batch" if args.device == "cpu" else "batch"]))
        for suite in args.suite
        for row in read_rows(_SUITES.get(suite, Path(suite)), columns)
    ]
    for field, patterns in (("family", args.family), ("name", args.layer)):
        known = list(dict.fromkeys(getattr(layer, field) for layer in layers))
        for pattern in patterns:
            if not fnmatch.filter(known, pattern):
                raise BenchError(f"{pattern!r} matches none of {', '.join(known)}")
        layers = [layer for layer in layers if matches(getattr(layer, field), patterns)]
    modes = [MODES[name] for name in args.mode or _USUAL_MODES[args.device]]
    return [(layer, mode) for layer in layers for mode in modes]


def _layer(row: dict[str, str], batch: int) -> Layer:
    rank = row["size"].count("x") + 1

    def per_axis(column: str) -> Sizes:
        values = tuple(map(int, row[column].split("x")))
        return values * rank if len(values) == 1 else values

    return Layer(
        family=row["family"],
        name=row["name"],
        batch=batch,
        in_channels=int(row["in_channels"]),
        out_channels=int(row["out_channels"]),
        size=per_axis("size"),
        kernel=per_axis("kernel"),
        stride=per_axis("stride"),
        padding=per_axis("padding"),
        dilation=per_axis("dilation"),
        groups=int(row["groups"]),
        transposed=row["transposed"] == "1",
    )
