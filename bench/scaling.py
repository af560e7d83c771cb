"""the time and memory for each element, as a layer grows tenfold or past 2^31 elements"""

import ctypes
import math
import re
import time
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

import torch

import faltung
from bench.layers import PASSES, works_of
from bench.machines import machine_of
from bench.suite import MODES, Layer, Mode, Sizes
from bench.table import Row, Table

_ROUNDS = 3

Growth = tuple[Layer, Layer, Mode]


def _layer(
    name: str, x: Sizes, filters: int, kernel: int, stride: int = 1, groups: int = 1
) -> Layer:
    batch, channels, *size = x
    rank, padding = len(size), kernel // 2 if stride == 1 else 0
    return Layer(
        family="",
        name=name,
        batch=batch,
        in_channels=channels,
        out_channels=filters,
        size=tuple(size),
        kernel=(kernel,) * rank,
        stride=(stride,) * rank,
        padding=(padding,) * rank,
        dilation=(1,) * rank,
        groups=groups,
        transposed=False,
    )


def _tenfold(device: str) -> list[Growth]:
    batch, mode = (32, MODES["bf16-last"]) if device == "cuda" else (1, MODES["f32-first"])
    growths = []
    for layer in (
        _layer("dense", (batch, 64, 100, 100), 64, 3),
        _layer("depthwise", (batch, 96, 100, 100), 96, 7, groups=96),
        _layer("volume", (batch, 16, 16, 50, 50), 16, 3),
    ):
        wide = (*layer.size[:-2], 2 * layer.size[-2], 5 * layer.size[-1])
        growths.append((layer, replace(layer, name=f"{layer.name}.batch", batch=10 * batch), mode))
        growths.append((layer, replace(layer, name=f"{layer.name}.area", size=wide), mode))
    return growths


def _past_2_31(device: str) -> list[Growth]:
    images = _layer("images", (64, 128, 513, 513), 128, 3, stride=2)
    volume = _layer("volume", (1, 64, 362, 370, 251), 32, 3)
    image = _layer("image", (1, 2, 32800, 32800), 2, 3, groups=2)
    smaller_image = replace(image, size=(32700, 32800))
    if device == "cpu":
        return [(smaller_image, image, MODES["bf16-first"])]
    return [
        (replace(images, batch=63), images, MODES["bf16-first"]),
        (replace(images, batch=63), images, MODES["bf16-last"]),
        (replace(volume, size=(360, 370, 251)), volume, MODES["f16-first"]),
        (smaller_image, image, MODES["f32-first"]),
    ]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--large", action="store_true", help="past 2^31: 60 GB on a GPU, or 14 GB")


def run(args: Namespace) -> int:
    machine_of(args)
    shown = {"layer": -16, "mode": -10, "before_ms": 9, "after_ms": 9, "time": 5, "memory": 6}
    table = Table(shown | {"recipes": -1}, args.csv)
    for before, after, mode in (_past_2_31 if args.large else _tenfold)(args.device):
        with table.attempt(f"{after.name} {mode}"):
            small, large = (_measure(layer, mode, args) for layer in (before, after))
            growth = after.elements / before.elements
            row: Row = {"layer": after.name, "mode": str(mode)}
            row |= {"before_ms": 1e3 * small[0], "after_ms": 1e3 * large[0]}
            row |= {"time": large[0] / small[0] / growth, "memory": large[1] / small[1] / growth}
            table.add(row | {"recipes": " | ".join(each.recipe for each in faltung.torch.report())})
    print("\ntime and memory are for each element, after over before")
    return table.exit_code()


def _measure(layer: Layer, mode: Mode, args: Namespace) -> tuple[float, int]:
    """The seconds of the three passes, and the most bytes that they hold, inputs included."""
    tensors = {}
    for name, sizes in (("x", layer.x), ("w", layer.w), ("dy", layer.y)):
        memory = torch.empty(math.prod(sizes), dtype=mode.dtype, device=args.device)
        for part in memory.split(1 << 30):
            part.uniform_(-1, 1)
        tensors[name] = mode.view(memory, sizes)

    works = works_of(layer, list(PASSES))

    def run_passes() -> float:
        start = time.perf_counter()
        for work in works:
            work(tensors)
        if args.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    with faltung.torch.enabled(**args.policy):
        seconds = [run_passes() for _ in range(1 + _ROUNDS)]  # The first one tunes.
        held = _reset_peak(args.device)
        run_passes()
    inputs = sum(tensor.nbytes for tensor in tensors.values())
    return min(seconds), inputs + _peak(args.device) - held


def _reset_peak(device: str) -> int:
    if device == "cuda":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL(None).malloc_trim(0)  # Freed memory that is used again would not show.
        Path("/proc/self/clear_refs").write_text("5")
    return _peak(device)


def _peak(device: str) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
