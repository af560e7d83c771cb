"""the host time of a cached call, on layers too small for their arithmetic to count"""

import functools
import timeit
from argparse import Namespace
from collections.abc import Callable

import torch

import faltung
from bench.machines import machine_of, sides_of
from bench.table import Row, Table

_CALLS = 200  # Few enough that a GPU's queue never fills and makes the host wait.
_TURNS = 5


def run(args: Namespace) -> int:
    sides = sides_of(args)
    machine_of(args)
    table = Table({"layer": -10} | {f"{side}_us": 10 for side in sides}, args.csv)
    x = torch.randn(1, 8, 3, 3, device=args.device)
    settle = torch.cuda.synchronize if x.is_cuda else "pass"
    w = torch.randn(8, 1, 3, 3, device=args.device)
    dense = torch.randn(8, 8, 3, 3, device=args.device)
    leaves = (x.clone().requires_grad_(), dense.clone().requires_grad_())
    dy = torch.randn(1, 8, 1, 1, device=args.device)
    calls: dict[str, Callable[[], object]] = {
        "dense": functools.partial(torch.conv2d, x, dense),
        "depthwise": functools.partial(torch.conv2d, x, w, groups=8),
        "autograd": lambda: torch.autograd.grad(torch.conv2d(*leaves), leaves, dy),
    }
    for name, call in calls.items():
        timer, row = timeit.Timer(call, settle), Row(layer=name)
        with table.attempt(name):
            for side_name, side in list(sides.items()) * _TURNS:
                with side():
                    call()
                    faltung.torch.wait()
                    least = 1e6 * min(timer.repeat(3, _CALLS)) / _CALLS
                row[f"{side_name}_us"] = min(least, float(row.get(f"{side_name}_us", least)))
            table.add(row)
    arrays = {"torch": (x, w)} | ({} if x.is_cuda else {"numpy": (x.numpy(), w.numpy())})
    for name, pair in arrays.items() if "faltung" in sides else ():
        timer = timeit.Timer(functools.partial(faltung.conv, *pair, groups=8), settle)
        table.add({"layer": name, "faltung_us": 1e6 * min(timer.repeat(10, _CALLS)) / _CALLS})
    return table.exit_code()
