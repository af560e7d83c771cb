"""Did it help? Timing a user's own step with and without faltung."""

import contextlib
import functools
import math
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from faltung._operations import FORWARD
from faltung.torch import _report
from faltung.torch._comparison import Comparison, ModuleTimes
from faltung.torch._layouts import Layout
from faltung.torch._native import drop_in
from faltung.torch._prepare import wait
from faltung.torch._prepared import NormRequest, Request
from faltung.torch._switch import Settings, switch

# Each side runs at least this often, and then until the seconds or the most rounds are used up.
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 15
_SECONDS_FOR_STEPS, _SECONDS_FOR_A_CALL = 2.0, 0.05
# A short call is run several times at once, so that neither waking a CPU's threads nor waiting for
# a GPU counts for much.
_MOST_RUNS, _SECONDS_FOR_RUNS = 16, 0.01


def compare(step: Callable[[], object], model: nn.Module | None = None) -> Comparison:
    """Times `step()` with and without faltung. The result prints as a table.

    It waits for all tuning, and calls `step` up to 33 times: whatever that changes, such as a
    model's weights, stays changed. The drop-in and its report are left as they were. faltung runs
    under the policy in force, or the default one.

    Args:
        step: One step of training or inference.
        model: Gives its modules' names to the convolutions and norms.
    """
    if not callable(step) or isinstance(step, nn.Module):
        raise TypeError(f"step: expected a function without arguments, got {type(step).__name__}")
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    sides = (None, switch.in_force() or Settings())
    with _report.set_aside():
        pytorch, faltung = _time_sides(step, sides, _SECONDS_FOR_STEPS)
        observer = _Observer()
        with _report.set_aside(), switch.block(sides[1], may_start=False), observer.watching(model):
            step()
            ran = _report.report()
            left = [row for row in (*ran, *ran.norms) if row.code == "pytorch"]
        modules = _time_modules(observer.calls, sides)
    return Comparison(pytorch, faltung, modules, observer.difference, observer.where, left)


class _StandIn(NamedTuple):
    """What is kept of a tensor, so that a call can be repeated on random values."""

    layout: Layout
    dtype: torch.dtype
    device: torch.device

    def make(self) -> Tensor:
        sizes, strides = self.layout
        reach = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        noise = torch.Generator(self.device)  # The user's random numbers stay as they would be.
        values = torch.rand(max(reach, 0), generator=noise, device=self.device)
        return values.to(self.dtype).as_strided(sizes, strides)


_Call = tuple[Any, tuple[Any, ...]]  # An operator, and its arguments with stand-ins for tensors.


class _Observer:
    """Sees one step's calls, and holds each result against PyTorch's for the same tensors."""

    def __init__(self) -> None:
        self.calls: Counter[tuple[str, _Call]] = Counter()  # With the name of their module.
        self.difference, self.where = 0.0, ""
        self._open: list[str] = []  # The modules whose forward is running.
        # Modules by the address of a weight: the one that used it last, and the one that owns it.
        # Compiled code runs no hooks, so there only the second is known.
        self._users: dict[int, str] = {}
        self._owners: dict[int, str] = {}

    @contextlib.contextmanager
    def watching(self, model: nn.Module | None) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, module in model.named_modules() if model is not None else ():
                plain = name.replace("_orig_mod", "").replace("..", ".").strip(".")
                self._owners |= {w.data_ptr(): plain for w in _plain_parameters(module)}
                if not isinstance(module, torch.jit.ScriptModule):
                    enter = functools.partial(self._enter, plain)
                    stack.enter_context(module.register_forward_pre_hook(enter))
                    stack.enter_context(module.register_forward_hook(self._leave, always_call=True))
            drop_in.observer = self._see
            stack.callback(setattr, drop_in, "observer", None)
            yield

    def _enter(self, name: str, *_: object) -> None:
        self._open.append(name)

    def _leave(self, *_: object) -> None:
        del self._open[-1:]

    def _see(
        self,
        operator: Any,
        request: Request | NormRequest,
        arguments: Sequence[Any],
        results: Sequence[Tensor | None] | None,
        in_pytorch: Callable[..., Any],
    ) -> None:
        if isinstance(request, NormRequest):
            # A norm may have no weight, but its backward pass gets the same x.
            known, is_forward, outputs = request.x, not request.backward, list(request.results)
            weight, unnamed = (
                request.inputs.get("weight", known),
                f"norm of {known.shape[1]} channels",
            )
        else:
            known, is_forward = request.w, request.operation is FORWARD
            outputs = list(request.operation.outputs)
            weight, unnamed = known, f"{'x'.join(map(str, known.shape))} weights"
        if is_forward:
            self._users[known.data_ptr()] = self._open[-1] if self._open else ""
        name = self._users.get(known.data_ptr()) or self._owners.get(weight.data_ptr())
        name = name or f"({unnamed})"
        self.calls[name, (operator, tuple(map(_frozen, arguments)))] += 1
        if results is None:
            return

        # The running statistics are not to move twice.
        running = {id(t): t.clone() for n, t in request.inputs.items() if n.startswith("running")}
        theirs = in_pytorch(*(running.get(id(each), each) for each in arguments))
        theirs = theirs if len(outputs) > 1 else (theirs,)
        for result, ours, other in zip(outputs, results, theirs, strict=True):
            if ours is None or result.lstrip("_") in ("mean", "invstd", "reserve"):
                continue
            if (difference := _difference(ours, other)) > self.difference:
                self.difference, self.where = difference, f"{result} of {name}"


def _plain_parameters(module: nn.Module) -> list[nn.Parameter]:
    """A sharded or a lazy one has no address."""
    return [each for each in module.parameters(recurse=False) if type(each) is nn.Parameter]


def _frozen(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return _StandIn(Layout.of(argument), argument.dtype, argument.device)
    return tuple(argument) if isinstance(argument, list) else argument


def _difference(ours: Tensor, theirs: Tensor) -> float:
    """Relative, in the L2 norm. It is infinite if only one side has overflowed."""
    overflows = [not bool(each.isfinite().all()) for each in (ours, theirs)]
    if any(overflows):
        return 0.0 if all(overflows) else math.inf
    wide = torch.promote_types(theirs.dtype, torch.float32)
    gap = float(torch.linalg.vector_norm(ours.detach().to(wide) - theirs))
    size = max(
        float(torch.linalg.vector_norm(each.detach(), dtype=wide)) for each in (ours, theirs)
    )
    return gap and gap / size


def _time_modules(
    calls: Counter[tuple[str, _Call]], sides: Sequence[Settings | None]
) -> list[ModuleTimes]:
    distinct = dict.fromkeys(call for _, call in calls)
    # A shared machine can be slow for seconds on end, so the better of two passes counts.
    first, second = ({call: _time_call(call, sides) for call in distinct} for _ in range(2))
    modules: dict[str, ModuleTimes] = {}
    for (name, call), count in calls.items():
        _, pytorch, faltung = modules.get(name, (name, 0.0, 0.0))
        before, after = map(min, first[call], second[call])
        modules[name] = ModuleTimes(name, pytorch + count * before, faltung + count * after)
    return list(modules.values())


def _time_call(call: _Call, sides: Sequence[Settings | None]) -> list[float]:
    operator, frozen = call
    arguments = [each.make() if isinstance(each, _StandIn) else each for each in frozen]
    runs = 1

    def run() -> None:
        for _ in range(runs):
            operator(*arguments)

    runs = min(math.ceil(_SECONDS_FOR_RUNS / _timed(run, sides[-1])), _MOST_RUNS)
    return [seconds / runs for seconds in _time_sides(run, sides, _SECONDS_FOR_A_CALL)]


def _time_sides(
    work: Callable[[], object], sides: Sequence[Settings | None], seconds: float
) -> list[float]:
    """The median on each side. They take turns, after a run each that tunes."""
    for side in sides:
        _timed(work, side)
    wait()
    rounds: list[list[float]] = []
    while len(rounds) < _MOST_ROUNDS and (
        len(rounds) < _FEWEST_ROUNDS or sum(map(sum, rounds)) < seconds
    ):
        rounds.append([_timed(work, side) for side in sides])
    return [statistics.median(side) for side in zip(*rounds, strict=True)]


def _timed(work: Callable[[], object], side: Settings | None) -> float:
    with switch.block(side, may_start=False):
        _synchronize()
        start = time.perf_counter()
        work()
        _synchronize()
        return time.perf_counter() - start


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        # Asking of any other GPU would start a context on it.
        for gpu in filter(torch.cuda.memory_reserved, range(torch.cuda.device_count())):
            torch.cuda.synchronize(gpu)
