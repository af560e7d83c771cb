"""the causal filter with SiLU, forward and backward, and a step of decoding, beside their peers"""

import contextlib
import functools
import importlib.util
import itertools
import statistics
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import faltung
from bench.checks import check_against
from bench.machines import Machine, Tensors, machine_of
from bench.suite import MODES, Mode
from bench.table import Row, Table

# x, the weights, the bias, and the offsets of packed sequences or None. Gives None if it cannot.
Filter = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor | None]

# Forward, x is read and y is written. Backward, x and dy are read and dx is written.
_PASSES = 5
_SEQUENCES = 8
_DECODING_CHANNELS = 8192


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--channels", type=int, default=4096)
    add("--tokens", type=int, help="16384 on a GPU, and 2048 on the CPU")
    add("--taps", type=int, nargs="+", default=[4, 32])
    add("--mode", nargs="+", choices=MODES, metavar="MODE", help=", ".join(MODES))
    add("--rounds", type=int, default=5, help="fewest timed runs (default 5)")


def _faltung(x: Tensor, w: Tensor, bias: Tensor, offsets: Tensor | None) -> Tensor:
    return faltung.torch.conv(
        x, w[:, None], bias, padding="causal", groups=len(w), activation="silu", segments=offsets
    )


def _pytorch(x: Tensor, w: Tensor, bias: Tensor, offsets: Tensor | None) -> Tensor | None:
    if offsets is not None:
        return None
    return F.silu(
        F.conv1d(x, w[:, None], bias, padding=w.shape[1] - 1, groups=len(w))[..., : x.shape[2]]
    )


def _fla(x: Tensor, w: Tensor, bias: Tensor, offsets: Tensor | None) -> Tensor:
    function = importlib.import_module("fla.modules.causal_conv1d").causal_conv1d
    y, _ = function(x.transpose(1, 2), w, bias, activation="silu", cu_seqlens=offsets)
    return y.transpose(1, 2)


def _causal_conv1d(x: Tensor, w: Tensor, bias: Tensor, offsets: Tensor | None) -> Tensor | None:
    if w.shape[1] > 4 or (offsets is not None and x.stride(1) != 1):
        return None
    seq_idx = None if offsets is None else _sequence_of_each_token(offsets, x.shape[2])
    function = importlib.import_module("causal_conv1d").causal_conv1d_fn
    return function(x, w, bias, seq_idx, activation="silu")


@functools.cache  # A model does this once for all its layers, so it is not timed.
def _sequence_of_each_token(offsets: Tensor, tokens: int) -> Tensor:
    positions = torch.arange(tokens, device=offsets.device)[None]
    return torch.bucketize(positions, offsets, right=True, out_int32=True)


def run(args: Namespace) -> int:
    machine = machine_of(args)
    on_gpu = machine.device == "cuda"
    filters: dict[str, Filter] = {"faltung": _faltung}
    if not args.alone:
        peers: dict[str, Filter] = {"fla": _fla, "causal_conv1d": _causal_conv1d}
        filters["pytorch"] = _pytorch
        filters |= {
            name: each for name, each in peers.items() if on_gpu and importlib.util.find_spec(name)
        }
    columns = [*(f"{name}_us" for name in filters), "over_memory"]
    table = Table({"taps": 4, "mode": -10, "packed": -6} | {c: len(c) for c in columns}, args.csv)
    modes = args.mode or (["bf16-last", "bf16-first"] if on_gpu else ["f32-last", "f32-first"])
    sizes = (args.channels, args.tokens or (16384 if on_gpu else 2048))
    # The drop-in stays off, so that PyTorch's side is its own.
    for taps, mode, packed in itertools.product(args.taps, modes, (False, True)):
        with table.attempt(f"{taps} taps {mode}"):
            table.add(_measure(machine, filters, sizes, taps, MODES[mode], packed))
    microseconds = 1e6 * _seconds_of_a_step(machine.device, MODES[modes[0]].dtype)
    print(
        f"\nA decoding step for {_DECODING_CHANNELS} channels takes the host {microseconds:.1f} us"
    )
    return table.exit_code()


def _measure(
    machine: Machine,
    filters: dict[str, Filter],
    sizes: tuple[int, int],
    taps: int,
    mode: Mode,
    packed: bool,
) -> Row:
    channels, tokens = sizes
    shape = (1, *sizes) if packed else (_SEQUENCES, channels, tokens // _SEQUENCES)
    sets = machine.tensors({"x": shape, "dy": shape}, mode)
    w, bias = (
        torch.randn(s, device=machine.device, dtype=mode.dtype) / taps
        for s in [(channels, taps), (channels,)]
    )
    cuts = (
        torch.randint(tokens, (_SEQUENCES - 1,), generator=torch.Generator().manual_seed(0))
        .sort()
        .values
    )
    offsets = (
        torch.tensor([0, *cuts.tolist(), tokens], dtype=torch.int32, device=machine.device)
        if packed
        else None
    )

    def work_of(function: Filter) -> Callable[[Tensors], tuple[Tensor, ...]]:
        def work(tensors: Tensors) -> tuple[Tensor, ...]:
            x, filters, shift = (each.detach().requires_grad_() for each in (tensors["x"], w, bias))
            y = function(x, filters, shift, offsets)
            return (
                ()
                if y is None
                else (y.detach(), *torch.autograd.grad(y, (x, filters, shift), tensors["dy"]))
            )

        return work

    works = {name: work_of(function) for name, function in filters.items()}
    ours = works["faltung"](sets[0])
    faltung.torch.wait()
    for name in list(works):
        if not (theirs := works[name](sets[0])):
            del works[name]
        for result, mine, other in zip(("y", "dx", "dw", "db"), ours, theirs, strict=False):
            check_against(f"{name}'s {result}", mine, other)
    del ours, theirs

    seconds = dict(
        zip(
            works,
            machine.measure({"": contextlib.nullcontext}, list(works.values()), sets)[""],
            strict=True,
        )
    )
    row: Row = {"taps": str(taps), "mode": str(mode), "packed": "yes" if packed else "no"}
    row |= {f"{name}_us": 1e6 * seconds[name] if name in seconds else "-" for name in filters}
    row["over_memory"] = (
        seconds["faltung"] * machine.bandwidth / (_PASSES * channels * tokens * mode.dtype.itemsize)
    )
    return row


def _seconds_of_a_step(device: str, dtype: torch.dtype) -> float:
    """Until the call returns. The median of runs that are too short to fill a GPU's queue."""
    sizes = [
        (1, _DECODING_CHANNELS),
        (1, _DECODING_CHANNELS, 4),
        (_DECODING_CHANNELS, 4),
        (_DECODING_CHANNELS,),
    ]
    x, state, weight, bias = (torch.randn(s, device=device, dtype=dtype) for s in sizes)
    runs, steps = [], 100
    with torch.no_grad():
        for _ in range(20):
            start = time.perf_counter()
            for _ in range(steps):
                y = faltung.torch.causal_conv1d_update(x, state, weight, bias, "silu")
            runs.append((time.perf_counter() - start) / steps)
            y.cpu()
    return statistics.median(runs)
