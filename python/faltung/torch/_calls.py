"""Running an operation on PyTorch's tensors.

A kernel in C++ serves each call whose signature is in the cache. This file is what it falls back
on: the first call, one that is left to PyTorch, and one for which memory is short.
"""

import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from faltung import _core
from faltung._report_text import solvers_in
from faltung.torch import _kernels, _memory, _private, _report
from faltung.torch._native import GETTERS, Switches, context, precision_getter
from faltung.torch._prepare import recover
from faltung.torch._prepared import AnyRequest, NormRequest, Prepared

Results = tuple[Tensor | None, ...]

# A lean plan serves twice as many calls after each shortage, up to two to this power. Asking for
# the full workspace in vain is slow, since a GPU's allocator first empties its cache.
_MOST_DOUBLINGS = 8

_numbers = itertools.count()


def make_kernel(
    positions: Sequence[int],
    request_of: Callable[..., AnyRequest | None],
    prepare: Callable[[AnyRequest], Prepared],
    in_pytorch: Callable[..., Any],
    operator: object = None,
    number_positions: Sequence[int] = (),
) -> Callable[..., Any]:
    """A function for the dispatcher. It returns one result as it is, and several as a tuple.

    Args:
        positions: Where the operation's inputs stand among the arguments.
        request_of: Takes the Switches and then the arguments. None passes the call by.
        prepare: Plans a request that has not been seen.
        in_pytorch: Takes the arguments of each call that faltung does not run.
        operator: The one of PyTorch's that takes these arguments, if an observer is to see them.
        number_positions: Where a norm's eps and momentum stand, as far as it has them.
    """

    def serve(
        key: bytes | None, values: Any, failure: Exception | None, arguments: Sequence[Any]
    ) -> Any:
        switches = Switches(*values)
        with _private.no_torch_function():
            request = request_of(switches, *arguments)
            results = request and _run(prepare, request, key, failure)
            if request and operator and switches.observer:
                switches.observer(operator, request, arguments, results, in_pytorch)
        if results is None:
            return in_pytorch(*arguments)
        return results[0] if len(results) == 1 else results

    return kernel_around(serve, positions, number_positions)


def kernel_around(
    serve: Callable[..., Any],
    positions: Sequence[int],
    number_positions: Sequence[int] = (),
    getters: Sequence[Callable[[], object]] = (),
) -> Callable[..., Any]:
    """A C function that runs the calls in the cache, and hands any other to `serve`.

    A kernel that depends on few of the Switches is quicker with `getters` for those alone.
    """
    _kernels.hide_from_compiler(serve)
    getters, precision = (getters, None) if getters else (GETTERS, precision_getter())
    return context.kernel(next(_numbers), positions, number_positions, getters, precision, serve)


def _run(
    prepare: Callable[[AnyRequest], Prepared],
    request: AnyRequest,
    key: bytes | None,
    failure: Exception | None = None,
) -> Results | None:
    """None if the call is one for PyTorch. With a failure, the cached call has just been tried."""
    inputs = list(request.inputs.values())
    prepared: Prepared | None = context.cache.find(key) if key else None
    if prepared is None or (failure is None and _is_stale(prepared, request.x)):
        prepared, failure = context.profiled("faltung::plan", lambda: prepare(request)), None
        assert prepared is not None
        _keep(key, request, prepared)

    while (runnable := prepared.runnable) and runnable.calls_to_skip <= 0:
        outcome = failure or runnable.run(inputs, request.numbers)
        failure = None
        if isinstance(outcome, tuple):
            return outcome
        if isinstance(outcome, _core.ArgumentError) and "segments" in request.inputs:
            raise outcome  # Their values are checked only as the call runs.
        if isinstance(outcome, _core.Error):
            prepared = recover(request, outcome, prepared)
            _keep(key, request, prepared)
        elif prepared.blocks[-1] is None:
            raise outcome
        else:
            runnable.calls_to_skip = _begin_shortage(prepared)

    if runnable is None:
        prepared.calls_left -= 1
        prepared.tally.count()
        if not isinstance(request, NormRequest):
            _report.note_as_left(prepared)
        return None
    runnable.calls_to_skip -= 1
    # Nothing is timed, since that takes memory too.
    leaner = request.policy._replace(max_workspace=prepared.room, search="estimate")
    return _run(
        prepare, request._replace(policy=leaner), key and b"%b in %d" % (key, prepared.room)
    )


def _is_stale(prepared: Prepared, x: Tensor) -> bool:
    return prepared.runnable.is_stale(x) if prepared.runnable else prepared.calls_left <= 0


def _begin_shortage(prepared: Prepared) -> int:
    """After an allocation has failed. Returns for how many calls a leaner plan is to serve."""
    *results, workspace = prepared.blocks
    held = _memory.allocate(results, prepared.gpu)  # Where this raises, PyTorch would too.
    assert workspace is not None
    prepared.room = _memory.room_below(workspace[0][0], prepared.gpu)
    del held
    prepared.shortages += 1
    return 2 ** min(prepared.shortages - 1, _MOST_DOUBLINGS)


def _keep(key: bytes | None, request: AnyRequest, prepared: Prepared) -> None:
    prepared.tally = _report.tally_for(prepared.entries, isinstance(request, NormRequest))
    if prepared.call is not None:
        solvers = (solvers_in(recipe) for _, _, recipe in prepared.entries)
        # Nsight's tools name their library in this variable.
        in_nsight = prepared.gpu is not None and "NVTX_INJECTION64_PATH" in os.environ
        prepared.runnable = _core.Runnable(
            context,
            prepared.call,
            request.threads,
            _memory.allocator(prepared.gpu),
            prepared.blocks,
            prepared.tally,
            name=f"faltung::{request.name} {' + '.join(solvers)}",
            nvtx=(torch.cuda.nvtx.range_push, torch.cuda.nvtx.range_pop) if in_nsight else None,
        )
    if key:
        context.cache.keep(key, prepared)
