"""the layers of the suite in JAX or Paddle, with and without faltung"""

import importlib
import os
from argparse import ArgumentParser, Namespace

import torch

from bench import layers
from bench.suite import selected_rows
from bench.table import Table


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("framework", choices=["jax", "paddle"], help="Paddle runs on the CPU whatever the device")
    add(
        "--cap",
        type=float,
        default=10,
        metavar="SECONDS",
        help="on the CPU, stop XLA after so long, and give the speed-up's lower bound (default 10)",
    )
    add("--jobs", type=int, default=8, help="on a GPU, how many rows XLA compiles at once")


def run(args: Namespace) -> int:
    if args.framework == "paddle":
        args.device = "cpu"
        # Its default is one thread, but its libraries would share those that PyTorch has started.
        os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    elif args.device == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"
    rows = selected_rows(args)
    args.policy = {name: v for name, v in args.policy.items() if name not in ("norms", "fuse")}
    times = dict.fromkeys(["stock_us", "faltung_us", "speedup"], 10)
    table = Table({"name": -24, "mode": -10} | times | {"code": -6, "note": -1}, args.csv)
    # Each of these modules imports its framework, and the other may not be installed.
    name = "paddle" if args.framework == "paddle" else f"jax_{args.device}"
    importlib.import_module(f"{__name__}.{name}").add_rows(table, rows, args)
    layers.print_summary(table.rows)
    return table.exit_code()
