"""a model's first step and the steps that follow, each side in a new process with empty caches"""

import contextlib
import itertools
import multiprocessing
import os
import statistics
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import faltung.torch
from bench import trainings
from bench.table import Row, Table
from bench.trainings import Training, time_step
from faltung import _core

_NEAR_FINAL = 0.97
# In seconds: the span over which a speed is taken, and when a run gives up on its tuning.
_WINDOW = 1.0
_PATIENCE = 90.0

_COLUMNS = ["pytorch_first_s", "first_s", "near_final_s", "tuned_s", "final_ms", "filled_first_s"]


def add_arguments(parser: ArgumentParser) -> None:
    trainings.add_arguments(parser)
    parser.add_argument("--curve", action="store_true", help="print the step's time, by the second")


def run(args: Namespace) -> int:
    table = Table({"model": -32} | {name: len(name) for name in _COLUMNS}, args.csv)
    chosen = trainings.chosen(args)
    # The first process on a machine also reads the libraries from disk.
    _in_new_process(trainings.TRAININGS[args.device][0], args.device, None, "", False)
    for training in chosen:
        with table.attempt(str(training)), tempfile.TemporaryDirectory() as folder:
            row: Row = {"model": str(training)}
            if not args.alone:
                (row["pytorch_first_s"],) = _in_new_process(training, args.device, None, "", False)
            steps = _in_new_process(training, args.device, args.policy, folder, True)
            filled = _in_new_process(training, args.device, args.policy, folder, False)
            table.add(row | summary(steps) | {"filled_first_s": filled[0]})
            if args.curve:
                ends = zip(itertools.accumulate(steps), steps, strict=True)
                seconds = itertools.groupby(ends, lambda step: int(step[0]))
                print(*(f"{s}:{1e3 * statistics.mean(t for _, t in g):.0f}" for s, g in seconds))
    return table.exit_code()


def summary(steps: Sequence[float]) -> Row:
    """Of a run that went on for two windows after its tuning had ended."""
    ends = list(itertools.accumulate(steps))
    tuned = ends[-1] - 2 * _WINDOW

    def mean_from(start: float) -> float:
        inside = [t for t, end in zip(steps, ends, strict=True) if start < end <= start + _WINDOW]
        return statistics.mean(inside or [_WINDOW])

    final = statistics.mean(t for t, end in zip(steps, ends, strict=True) if end > tuned)
    # From here on no window is slow. Once tuning has ended, any that is slow is the host's noise.
    slow = [end for end in ends if end < tuned and _NEAR_FINAL * mean_from(end) > final]
    near_final = max([ends[0], *slow])
    return {
        "first_s": steps[0],
        "near_final_s": near_final,
        "tuned_s": tuned,
        "final_ms": 1e3 * final,
    }


def _in_new_process(*arguments: Any) -> list[float]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "timm"])
    with ProcessPoolExecutor(1, context) as process, tempfile.TemporaryDirectory() as driver_cache:
        return process.submit(_train, driver_cache, *arguments).result()


def _train(
    driver_cache: str,
    training: Training,
    device: str,
    policy: Mapping[str, Any] | None,
    folder: str,
    goes_on: bool,
) -> list[float]:
    """The time of each step, under PyTorch's default settings. Without a policy, faltung is off."""
    os.environ |= {"CUDA_CACHE_PATH": driver_cache, "FALTUNG_CACHE_DIR": folder}
    model, x = training.make_model(device), training.make_input(device)
    with contextlib.nullcontext() if policy is None else faltung.torch.enabled(**policy):
        steps, since_tuned = [time_step(model, x, training.penalty)], 0.0
        while goes_on and since_tuned < 2 * _WINDOW:
            if sum(steps) > _PATIENCE:
                raise TimeoutError(f"{_core.backlog()} passes are not tuned after {_PATIENCE} s")
            is_tuned = _core.backlog() == 0
            steps.append(time_step(model, x, training.penalty))
            since_tuned = since_tuned + steps[-1] if is_tuned else 0.0
    return steps
