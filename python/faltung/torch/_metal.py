"""The drop-in's route for tensors on `mps`, with FALTUNG_METAL=1.

No Apple GPU has run these kernels, so each layer has to earn its place. The first call of a kind
goes to PyTorch. The library then plans it, which includes a check against the reference, and both
sides are timed. Later calls go to the faster, or to faltung if PyTorch has no kernel.
"""

import functools
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung import _core
from faltung._core import ArgumentError, UnsupportedError
from faltung.torch import _calls, _fallback, _metal_host, _private, _report
from faltung.torch._dispatcher import Override, original
from faltung.torch._layouts import Layout, layouts_like_inputs
from faltung.torch._native import Switches
from faltung.torch._prepared import Entry, Request

KEY = "MPS"

_TIMED_RUNS = 3

_choices = _core.CallCache()


class _Choice(NamedTuple):
    call: _core.Call | None  # None leaves it to PyTorch.
    results: dict[str, Layout]
    tally: _core.Tally


def override(name: str, request_of: Callable[..., Request | None]) -> Override:
    def serve(_key: None, switches: Any, _failure: None, arguments: Sequence[Any]) -> Any:
        in_pytorch = functools.partial(original(name, KEY), *arguments)
        with _private.no_torch_function():
            request = request_of(Switches(*switches), *arguments)
            return _convolve(request, in_pytorch) if request else in_pytorch()

    return Override(name, KEY, _calls.kernel_around(serve, positions=()))


def _convolve(request: Request, in_pytorch: Callable[[], Any]) -> Any:
    tensors = [
        (name, str(t.dtype), t.device.type, *Layout.of(t)) for name, t in request.inputs.items()
    ]
    key = repr((tensors, request.geometry, request.wanted, request.policy)).encode()
    choice: _Choice | None = _choices.find(key)
    if choice is None:
        choice = _choose(request, in_pytorch)
        _choices.keep(key, choice)
    choice.tally.count()
    return _run(choice.call, choice.results, request) if choice.call else in_pytorch()


def _choose(request: Request, in_pytorch: Callable[[], Any]) -> _Choice:
    def leave(reason: str) -> _Choice:
        return _Choice(
            None, {}, _report.tally_for([(str(request), "pytorch", reason)], of_norm=False)
        )

    try:
        theirs = in_pytorch()
    except RuntimeError:  # It has no kernel. If the mistake is the caller's, faltung declines too.
        theirs = None
    if theirs is not None and request.policy.deterministic:
        return leave("which side is faster could change from run to run")
    try:
        results = _layouts(request, theirs)
        call = _plan(request, results)
        ours = functools.partial(_run, call, results, request)
        if theirs is not None and _seconds(ours) >= _seconds(in_pytorch):
            return leave("its kernel is faster on this Apple GPU")
    except (ArgumentError, UnsupportedError, _core.OutOfMemoryError) as error:
        return leave(str(error))
    except _core.Error as error:
        _fallback.warn_of_fault(request, error)
        return leave(f"{_fallback.FAULT}: {error}")
    entries: list[Entry] = [(plan.problem, "own", plan.recipe) for plan in call.plans]
    return _Choice(call, results, _report.tally_for(entries, of_norm=False))


def _layouts(
    request: Request, theirs: Tensor | Sequence[Tensor | None] | None
) -> dict[str, Layout]:
    """Of the results that are wanted, as PyTorch's were if there are any."""
    x, w, names = request.x, request.w, request.operation.outputs
    layouts = layouts_like_inputs(
        x, w, _core.output_sizes(x.shape, w.shape, request.geometry.to_core())
    )
    for name, result in zip(
        names, [theirs] if isinstance(theirs, Tensor) else theirs or (), strict=False
    ):
        if result is not None:
            layouts[name] = Layout.of(result)
    return {name: layouts[name] for name in itertools.compress(names, request.wanted)}


def _plan(request: Request, results: dict[str, Layout]) -> _core.Call:
    dtype = _metal_host.DTYPES.get(request.x.dtype)
    for name, tensor in request.inputs.items():
        if dtype is None or (tensor.dtype, tensor.device.type) != (
            request.x.dtype,
            _metal_host.DEVICE,
        ):
            raise ArgumentError(f"{name}: expected f32, bf16 or f16 on mps, as all the others are")
    assert dtype is not None
    host = _metal_host.host()
    host.library(dtype)
    layouts = {name: Layout.of(tensor) for name, tensor in request.inputs.items()} | results
    views = [
        (name, _core.Tensor(0, dtype, _core.Device.metal(), *each))
        for name, each in layouts.items()
    ]
    policy = request.policy
    if policy.search == "background":  # A layer must be tuned before it can be timed.
        policy = policy._replace(search="measure")
    return _core.Call(
        request.operation.kind,
        views,
        request.geometry.to_core(),
        policy.to_core(),
        host.borrow,
        0,
        0,
    )


def _run(call: _core.Call, layouts: dict[str, Layout], request: Request) -> Any:
    host = _metal_host.host()
    results = {name: request.x.new_empty_strided(*layout) for name, layout in layouts.items()}
    with host.addresses_of([*request.inputs.values(), *results.values()]) as addresses:
        call.run(addresses, True, host.borrow, 0)
    outputs = tuple(map(results.get, request.operation.outputs))
    return outputs[0] if len(outputs) == 1 else outputs


def _seconds(work: Callable[[], object]) -> float:
    def once() -> float:
        torch.mps.synchronize()
        start = time.perf_counter()
        work()
        torch.mps.synchronize()
        return time.perf_counter() - start

    return min(once() for _ in range(_TIMED_RUNS))
