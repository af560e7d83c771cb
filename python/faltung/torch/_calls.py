"""Running an operation on PyTorch tensors.

All that depends only on a call's signature is worked out once, and kept. What is left for each call
is to look that up, allocate the results as Inductor's code does, and hand the tensors over.

There is no lock, which a fork could leave held. Each change to the cache is one step under the GIL.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from faltung import _core
from faltung._operations import Operation
from faltung._policy import Policy
from faltung._workspace import room_below
from faltung.torch import _fallback, _memory, _private
from faltung.torch._prepare import recover
from faltung.torch._prepared import Prepared, Request
from faltung.torch._request import Switches, make_request

Results = tuple[Tensor | None, ...]

CAPACITY = 4096
# A lean plan serves twice as many calls after each shortage, up to two to this power. Asking for
# the full workspace in vain is slow, since a GPU's allocator first empties its cache.
_MOST_DOUBLINGS = 8
# Fewer calls than this say nothing about a model.
_FEWEST_TO_WARN_OF = 8

_runner: _core.DlpackRunner = _private.exchange
_prepared: OrderedDict[Hashable, Prepared] = OrderedDict()
_left_calls = 0


def run(
    prepare: Callable[[Request], Prepared],
    operation: Operation,
    inputs: tuple[Any, ...],
    geometry: Sequence[Any],
    wanted: Sequence[bool],
    policy: Policy,
    switches: Switches,
) -> Results | None:
    """The operation's results, or None if the call is one for PyTorch."""
    threads = torch.get_num_threads()
    signature = _runner.signature(inputs, (geometry, wanted, threads))
    key = (signature, prepare, operation, policy, switches)
    prepared = _prepared.get(key)
    if prepared is None or prepared.count >= prepared.lifetime:
        with _private.no_torch_function():
            prepared = prepare(make_request(operation, inputs, geometry, wanted, policy, switches))
        _remember(key, prepared)

    if prepared.call is None:
        _count_as_left(prepared)
        return None

    fresh = None if prepared.lean_calls_left > 0 else _allocate(prepared)
    if fresh is None:
        prepared.lean_calls_left -= 1
        leaner = policy.within(prepared.room)
        return run(prepare, operation, inputs, geometry, wanted, leaner, switches)

    try:
        _runner.run(prepared.call, inputs, fresh, threads)
    except _core.Error as error:
        fresh.clear()
        with _private.no_torch_function():
            request = make_request(operation, inputs, geometry, wanted, policy, switches)
            _remember(key, recover(request, error, prepared))
        return run(prepare, operation, inputs, geometry, wanted, policy, switches)
    prepared.count += 1
    return tuple(fresh[:-1])


def _allocate(prepared: Prepared) -> list[Tensor | None] | None:
    """The results and the workspace. None if only the results fit, which begins a shortage."""
    try:
        return _memory.allocate(prepared.blocks, prepared.gpu)
    except RuntimeError:
        *results, workspace = prepared.blocks
        if workspace is None:
            raise
    held = _memory.allocate(results, prepared.gpu)  # Where this raises, PyTorch would too.
    prepared.room = room_below(workspace[0][0], functools.partial(_memory.borrow, prepared.gpu))
    del held
    prepared.lean_calls_left = 2 ** min(prepared.shortages, _MOST_DOUBLINGS)
    prepared.shortages += 1
    return None


def _remember(key: Hashable, prepared: Prepared) -> None:
    replaced = _prepared.pop(key, None)
    if replaced is not None and replaced.count:  # The report still needs its calls.
        retired = _prepared.setdefault(replaced.entries, Prepared(None, replaced.entries))
        retired.count += replaced.count
    _prepared[key] = prepared
    while len(_prepared) > CAPACITY:
        # The oldest, and not the least used, which would cost every call a write. Its plans stay
        # with the planner, so it is cheap to prepare again.
        _prepared.popitem(last=False)


def _count_as_left(prepared: Prepared) -> None:
    global _left_calls
    prepared.count += 1
    _left_calls += 1
    is_due = _left_calls >= _FEWEST_TO_WARN_OF and _left_calls.bit_count() == 1
    if is_due and 2 * _left_calls > (total := sum(each.count for each in prepared_calls())):
        ((problem, _, reason),) = prepared.entries
        _fallback.warn_once(
            "faltung leaves most convolutions to PyTorch",
            f": {_left_calls} of {total} calls so far. faltung.torch.report() has each reason. "
            f"That of {problem} is: {reason}",
        )


def prepared_calls() -> list[Prepared]:
    return list(_prepared.values())


def start_afresh() -> None:
    """Empties the report, and lets each warning come once more."""
    global _left_calls
    _left_calls = 0
    _fallback.forget_warnings()
    for prepared in prepared_calls():
        prepared.count = 0
