"""on a Mac: the conformance check and the layers beside PyTorch, as a report to send in"""

import contextlib
import os
import platform
from argparse import Namespace
from collections.abc import Mapping, Sequence

import torch

import faltung
from bench.checks import check_against
from bench.machines import Cpu, Side, Tensors, Work, sides_of
from bench.suite import BenchError, Layer, Mode, selected_rows
from bench.table import Row, Table
from faltung.torch import _metal_host


class AppleGpu(Cpu):
    """It is timed by the host's clock, with a wait at the end of each run."""

    def __init__(self, rounds: int) -> None:
        super().__init__(rounds)
        self.device = _metal_host.DEVICE

    def name(self) -> str:
        return f"{torch.backends.mps.get_name()}, macOS {platform.mac_ver()[0]}"

    def measure(
        self, sides: Mapping[str, Side], works: Sequence[Work], sets: Sequence[Tensors]
    ) -> dict[str, list[float]]:
        def waiting(work: Work) -> Work:
            def until_done(tensors: Tensors) -> None:
                work(tensors)
                torch.mps.synchronize()

            return until_done

        return super().measure(sides, list(map(waiting, works)), sets)


def run(args: Namespace) -> int:
    os.environ["FALTUNG_METAL"] = "1"
    try:
        _metal_host.host()
    except faltung.UnsupportedError as error:
        raise BenchError(str(error)) from None
    machine = AppleGpu(args.rounds)
    print(f"{machine}\n\nEvery kernel on every edge case, against the reference:", flush=True)
    status = faltung._core.command_line(["check", "--device", "metal"])

    print("\nA forward and a backward pass. Where PyTorch is faster, faltung leaves it the call.")
    columns = {"name": -28, "mode": -10, "pytorch_us": 10, "faltung_us": 10, "kernels": -1}
    table = Table(columns, args.csv)
    for layer, mode in selected_rows(args):
        with table.attempt(f"{layer.name} {mode}"):
            table.add(_measure(machine, sides_of(args), layer, mode))
    return status or table.exit_code()


def _measure(machine: AppleGpu, sides: Mapping[str, Side], layer: Layer, mode: Mode) -> Row:
    sets = machine.tensors({"x": layer.x, "w": layer.w, "dy": layer.y}, mode)

    def work(tensors: Tensors) -> tuple[torch.Tensor, ...]:
        x, w = (tensors[name].detach().requires_grad_() for name in ("x", "w"))
        y = torch.convolution(x, w, None, *layer.geometry)
        return y.detach(), *torch.autograd.grad(y, (x, w), tensors["dy"])

    results = {}
    for name, side in sides.items():
        # PyTorch may have no kernel.
        with side(), contextlib.suppress(*[RuntimeError] if name == "pytorch" else []):
            results[name] = [each.cpu() for each in work(sets[0])]
    kernels = "; ".join(row.recipe for row in faltung.torch.report())
    if len(results) == 2:
        for name, theirs, ours in zip(("y", "dx", "dw"), *results.values(), strict=True):
            check_against(name, ours, theirs)
    seconds = machine.measure({name: sides[name] for name in results}, [work], sets)
    times: Row = {
        f"{name}_us": 1e6 * seconds[name][0] if name in seconds else "none" for name in sides
    }
    return {"name": layer.name, "mode": str(mode), **times, "kernels": kernels}
