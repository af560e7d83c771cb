"""a training step of a ConvNeXt in Flax, with and without faltung"""

import functools
import os
import time
from argparse import ArgumentParser, Namespace
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

import faltung
from bench.checks import check_gradients
from bench.suite import BenchError
from bench.table import Table

# A side's round ends early once it has taken so long.
_MOST_SECONDS = 2


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--batch", type=int, help="by default 128 on a GPU, and 4 on the CPU")
    add("--side", type=int, default=224, help="of the square images")
    add("--depths", type=int, nargs="+", default=[3, 3, 9, 3], help="ConvNeXt-T's by default")
    add("--steps", type=int, default=10, help="in each round")
    add("--rounds", type=int, default=3)


def run(args: Namespace) -> int:
    if args.device == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"
    import jax

    from bench import flax_model

    on_gpu = args.device == "cuda"
    if on_gpu and jax.default_backend() != "gpu":
        raise BenchError("--device cuda: JAX sees no GPU")
    shape = (args.batch or (128 if on_gpu else 4), args.side, args.side, 3)
    dtype = torch.bfloat16 if on_gpu else torch.float32
    step, *start = flax_model.training(args.depths, shape, str(dtype).removeprefix("torch."))

    policy = {name: value for name, value in args.policy.items() if name not in ("norms", "fuse")}
    with faltung.jax.enabled(**policy):
        lowered = step.lower(*start)
    with ThreadPoolExecutor() as pool:
        theirs, ours = pool.map(lambda each: each.compile(), [step.lower(*start), lowered])
    jax.block_until_ready(ours(*start))
    faltung.jax.wait()

    columns = {"stock_ms": 10, "faltung_ms": 10, "speedup": 7}
    table = Table({"model": -16, "input": -16} | columns, args.csv)
    with table.attempt("convnext"):
        got, expected = (flax_model.first_gradients(each(*start)) for each in (ours, theirs))
        check_gradients(_as_tensors(got), _as_tensors(expected), dtype)
        timed = functools.partial(_seconds, start=start, steps=args.steps)
        rounds = [(timed(theirs), timed(ours)) for _ in range(args.rounds)]
        stock, own = map(min, zip(*rounds, strict=True))
        table.add(
            {"model": "convnext", "input": "x".join(map(str, shape))}
            | {"stock_ms": 1e3 * stock, "faltung_ms": 1e3 * own, "speedup": stock / own}
        )
    print(f"\n{faltung.jax.report()}")
    return table.exit_code()


def _as_tensors(arrays: dict[str, Any]) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(np.array(array)) for name, array in arrays.items()}


def _seconds(step: Any, start: list[Any], steps: int) -> float:
    """The mean of several steps by the clock, each from the state that the last one left."""
    import jax

    state, batch = start
    began, done = time.perf_counter(), 0
    while done < steps and time.perf_counter() - began < _MOST_SECONDS:
        earlier, state = state, step(state, batch)
        jax.block_until_ready(earlier)  # The host stays one step ahead.
        done += 1
    jax.block_until_ready(state)
    return (time.perf_counter() - began) / done
