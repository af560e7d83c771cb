"""whole training steps of timm's models"""

import contextlib
import copy
import functools
import random
import statistics
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import faltung
from bench import checks
from bench.machines import Side, machine_of, sides_of
from bench.suite import BenchError, matches
from bench.table import Row, Table


@dataclass(frozen=True)
class Training:
    model: str
    channels: str
    batch: int
    side: int = 224
    penalty: bool = False  # On the gradient at the input, which takes a double backward.

    def __str__(self) -> str:
        return f"{self.model}-{self.channels}{'-penalty' * self.penalty}"


_TRAININGS = {
    "cuda": [
        Training("convmixer_1024_20_ks9_p14", "last", 128),
        Training("efficientnet_b0", "first", 128),
        Training("efficientnet_b0", "last", 128),
        Training("convnext_tiny", "last", 128),
        Training("convnext_atto", "last", 32, side=128, penalty=True),
        Training("resnext50_32x4d", "first", 128),
        Training("resnet50", "first", 128),
        Training("resnet50", "last", 128),
    ],
    "cpu": [
        Training(name, "first", 8) for name in ("convnext_tiny", "efficientnet_b0", "resnet18")
    ],
}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", nargs="+", default=["*"], metavar="PATTERN", help="such as 'resnet50-last'")
    add("--batch", type=int, help="instead of the usual one")
    add("--steps", type=int, default=7, help="timed steps after the first (default 7)")
    add(
        "--sides",
        type=int,
        nargs=2,
        metavar=("LEAST", "MOST"),
        help="draw new image sides for each step, and compare total times; cudnn.benchmark is off",
    )
    add("--report", action="store_true", help="print what ran for each layer")


def run(args: Namespace) -> int:
    trainings = [t for t in _TRAININGS[args.device] if matches(str(t), args.model)]
    if not trainings:
        raise BenchError(f"--model matches none of {', '.join(map(str, _TRAININGS[args.device]))}")
    sides = sides_of(args)
    machine_of(args)
    torch.backends.cudnn.benchmark = not (args.sides or args.alone)

    columns = [f"{side}_{what}" for what in ("first_s", "ms") for side in sides]
    shown = {"model": -32, "batch": 5} | {name: len(name) for name in [*columns, "speedup"]}
    table = Table(shown, args.csv)
    for training in trainings:
        with table.attempt(str(training)):
            table.add(_measure(replace(training, batch=args.batch or training.batch), sides, args))
            if args.report:
                print(faltung.torch.report())
    return table.exit_code()


def _measure(training: Training, sides: Mapping[str, Side], args: Namespace) -> Row:
    import timm  # Only this command needs it.

    layout = torch.channels_last if training.channels == "last" else torch.contiguous_format
    with torch.device(args.device):
        model = timm.create_model(training.model).to(memory_format=layout)  # type: ignore[call-overload]
        labels = torch.randint(1000, (training.batch,))
    steppers = {name: _stepper(copy.deepcopy(model), labels, training.penalty) for name in sides}

    draw = random.Random(0)
    times: dict[str, list[float]] = {name: [] for name in sides}
    for step in range(1 + args.steps):
        size = [draw.randint(*args.sides) if args.sides else training.side for _ in range(2)]
        images = torch.randn(training.batch, 3, *size, device=args.device).to(memory_format=layout)
        for name, side in sides.items():
            with side():
                torch.manual_seed(step)  # For dropout.
                start = time.perf_counter()
                steppers[name](images)
                times[name].append(time.perf_counter() - start)
    # Only now, since the first step is timed with its tuning.
    check(model, images, labels, training.penalty, sides["faltung"])

    typical = statistics.mean if args.sides else min if args.device == "cpu" else statistics.median
    first = 0 if args.sides or not args.steps else 1
    seconds = {name: typical(each[first:]) for name, each in times.items()}
    row: Row = {"model": str(training), "batch": str(training.batch)}
    row |= {f"{name}_first_s": each[0] for name, each in times.items()}
    row |= {f"{name}_ms": 1e3 * each for name, each in seconds.items()}
    if "pytorch" in sides:
        row["speedup"] = seconds["pytorch"] / seconds["faltung"]
    return row


def check(model: nn.Module, images: Tensor, labels: Tensor, penalty: bool, ours: Side) -> None:
    """Raises BenchError unless each term of the loss has PyTorch's gradient at each parameter."""
    # Normalising by the batch would magnify every rounding, and make some gradients pure noise.
    model = copy.deepcopy(model).eval()
    checks.switch_branches_on(model)
    names, parameters = zip(*model.named_parameters(), strict=True)

    def gradients(side: Side) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        with side():
            for term, loss in _losses(model, images, labels, penalty).items():
                each = torch.autograd.grad(loss, parameters, retain_graph=True)
                found |= {f"the {term} at {n}": g for n, g in zip(names, each, strict=True)}
        return found

    arithmetic = torch.bfloat16 if images.is_cuda else torch.float32
    checks.check_gradients(gradients(ours), gradients(contextlib.nullcontext), arithmetic)


def _losses(model: nn.Module, images: Tensor, labels: Tensor, penalty: bool) -> dict[str, Tensor]:
    images = images.detach().requires_grad_(penalty)
    with torch.autocast("cuda", torch.bfloat16, enabled=images.is_cuda):
        loss = F.cross_entropy(model(images), labels)
    if not penalty:
        return {"loss": loss}
    (gradient,) = torch.autograd.grad(loss, images, create_graph=True)
    return {"loss": loss, "penalty": gradient.square().sum()}


def _stepper(model: nn.Module, labels: Tensor, penalty: bool) -> Callable[[Tensor], float]:
    """A function that takes one step, waits for the device to finish it, and returns the loss."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def step(images: Tensor) -> float:
        loss = functools.reduce(torch.add, _losses(model, images, labels, penalty).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step
