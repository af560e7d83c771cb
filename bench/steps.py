"""whole training steps, eager or compiled"""

import contextlib
import copy
import itertools
import random
import statistics
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

import faltung
from bench import checks, trainings
from bench.machines import Side, machine_of, sides_of
from bench.table import Row, Table
from bench.trainings import Training, losses, time_step

# Under CUDA graphs the first step compiles, and the second is captured.
_WARM_UP = 3


def add_arguments(parser: ArgumentParser) -> None:
    trainings.add_arguments(parser)
    add = parser.add_argument
    add("--steps", type=int, default=15, help="timed steps (default 15)")
    add("--compiled", action="store_true", help="under torch.compile(mode='reduce-overhead')")
    add(
        "--sides",
        type=int,
        nargs=2,
        metavar=("LEAST", "MOST"),
        help="draw new image sides for each step, and count tuning too; cudnn.benchmark is off",
    )
    add("--report", action="store_true", help="print what ran for each layer")


def run(args: Namespace) -> int:
    chosen, sides = trainings.chosen(args), sides_of(args)
    machine_of(args)
    torch.backends.cudnn.benchmark = not (args.sides or args.alone)

    columns = [*(f"{side}_ms" for side in sides), "speedup"]
    if args.device == "cuda" and not args.sides:
        columns += (f"{side}_MB" for side in sides)
    table = Table({"model": -32, "batch": 5} | {name: len(name) for name in columns}, args.csv)
    for training in chosen:
        with table.attempt(str(training)):
            table.add(_measure(training, sides, args))
            if args.report:
                print(faltung.torch.report())
    return table.exit_code()


def _measure(training: Training, sides: Mapping[str, Side], args: Namespace) -> Row:
    model = training.make_model(args.device)
    peaks: dict[str, float] = {}
    if args.sides:
        seconds = _at_changing_sizes(training, model, sides, args)
    else:
        seconds, peaks = _after_tuning(training, model, sides, args)
    # With changing sizes the usual one would be new, and be tuned for the check alone.
    sizes = (*training.sizes[:2], *args.sides) if args.sides else training.sizes
    x = replace(training, sizes=sizes).make_input(args.device)
    check(model, x, training.penalty, sides["faltung"])

    row: Row = {"model": str(training), "batch": str(training.sizes[0])}
    row |= {f"{name}_ms": 1e3 * each for name, each in seconds.items()}
    if "pytorch" in sides:
        row["speedup"] = seconds["pytorch"] / seconds["faltung"]
    return row | {f"{name}_MB": each / 1e6 for name, each in peaks.items()}


def _after_tuning(
    training: Training, model: nn.Module, sides: Mapping[str, Side], args: Namespace
) -> tuple[dict[str, float], dict[str, float]]:
    """Each side's seconds, and on a GPU the most bytes that its step allocates."""
    x = training.make_input(args.device)
    models: dict[str, Any] = {name: copy.deepcopy(model) for name in sides}
    if args.compiled:
        torch.compiler.reset()
        models = {name: _Compiled(each, name) for name, each in models.items()}

    def one_step(name: str) -> float:
        with sides[name]():
            return time_step(models[name], x, training.penalty)

    peaks: dict[str, float] = {}
    for name, step in itertools.product(sides, range(_WARM_UP)):
        # A replay allocates nothing, so under CUDA graphs it is the capture that counts.
        is_watched = x.is_cuda and step == _WARM_UP - 1 - args.compiled
        models[name].zero_grad()
        with _peak_memory(peaks, name) if is_watched else contextlib.nullcontext():
            one_step(name)
        if not args.compiled:  # There the capture must see to it.
            faltung.torch.wait()
    rounds = [[one_step(name) for name in sides] for _ in range(args.steps)]
    if len(models) == 2:
        checks.check_statistics(models["faltung"], models["pytorch"])
    typical = min if args.device == "cpu" else statistics.median
    return {name: typical(each) for name, *each in zip(sides, *rounds, strict=True)}, peaks


@contextlib.contextmanager
def _peak_memory(peaks: dict[str, float], name: str) -> Iterator[None]:
    torch.compiler.cudagraph_mark_step_begin()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    yield
    peaks[name] = torch.cuda.max_memory_allocated() - before


class _Compiled(nn.Module):
    """Two sides that shared compiled code would share its CUDA graphs, and the kernels in them."""

    def __init__(self, model: nn.Module, side: str) -> None:
        super().__init__()
        self.model = model

        def forward(x: Tensor) -> Tensor:
            return model(x)

        forward.__code__ = forward.__code__.replace(co_name=side)
        self.compiled = torch.compile(forward, mode="reduce-overhead")

    def forward(self, x: Tensor) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return self.compiled(x)


def _at_changing_sizes(
    training: Training, model: nn.Module, sides: Mapping[str, Side], args: Namespace
) -> dict[str, float]:
    """The mean step. faltung goes first, and so finds nothing loaded and no idle time."""
    seconds = {}
    for name, side in reversed(list(sides.items())):
        draw, times = random.Random(0), []
        with side():
            for _ in range(args.steps):
                sizes = (*training.sizes[:2], *(draw.randint(*args.sides) for _ in range(2)))
                times.append(
                    time_step(model, replace(training, sizes=sizes).make_input(args.device))
                )
        seconds[name] = statistics.mean(times)
    return seconds


def check(model: nn.Module, x: Tensor, penalty: bool, ours: Side) -> None:
    """Raises BenchError unless each term of the loss has PyTorch's gradient at each parameter."""
    # Normalising by the batch would magnify every rounding, and make some gradients pure noise.
    model = copy.deepcopy(model).eval()
    checks.switch_branches_on(model)
    checks.lift_clipping(model)
    # Instance norm takes away the bias of the layer before it, whose gradient is then noise too.
    for layer, after in itertools.pairwise(model.modules()):
        if isinstance(after, nn.InstanceNorm2d | nn.InstanceNorm3d):
            layer.get_parameter("bias").requires_grad_(False)
    parameters = {name: each for name, each in model.named_parameters() if each.requires_grad}

    def gradients(side: Side) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        with side():
            for term, (value, arriving) in losses(model, x, penalty).items():
                each = torch.autograd.grad(
                    value, list(parameters.values()), arriving, retain_graph=True, allow_unused=True
                )
                pairs = zip(parameters, each, strict=True)
                found |= {f"the {term} at {name}": g for name, g in pairs if g is not None}
        return found

    arithmetic = torch.bfloat16 if x.is_cuda else torch.float32
    checks.check_gradients(gradients(ours), gradients(contextlib.nullcontext), arithmetic)
