"""the host time of a cached call, on layers too small for their arithmetic to count"""

import functools
import timeit
from argparse import Namespace

import torch

import faltung
from bench.machines import machine_of, sides_of
from bench.table import Row, Table

_CALLS = 200  # Few enough that a GPU's queue never fills and makes the host wait.


def run(args: Namespace) -> int:
    sides = sides_of(args)
    machine_of(args)
    table = Table({"layer": -10} | {f"{side}_us": 10 for side in sides}, args.csv)
    x = torch.randn(1, 8, 3, 3, device=args.device)
    settle = torch.cuda.synchronize if x.is_cuda else "pass"
    for name, groups in (("dense", 1), ("depthwise", 8)):
        w = torch.randn(8, 8 // groups, 3, 3, device=args.device)
        timer = timeit.Timer(functools.partial(torch.conv2d, x, w, groups=groups), settle)
        row: Row = {"layer": name}
        with table.attempt(name):
            for side_name, side in sides.items():
                with side():
                    row[f"{side_name}_us"] = 1e6 * min(timer.repeat(10, _CALLS)) / _CALLS
            table.add(row)
    arrays = {"torch": (x, w)} | ({} if x.is_cuda else {"numpy": (x.numpy(), w.numpy())})
    for name, pair in arrays.items() if "faltung" in sides else ():
        timer = timeit.Timer(functools.partial(faltung.conv, *pair, groups=8), settle)
        table.add({"layer": name, "faltung_us": 1e6 * min(timer.repeat(10, _CALLS)) / _CALLS})
    return table.exit_code()
