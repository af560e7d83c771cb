"""Running an operation on PyTorch tensors.

All that depends only on a call's signature is worked out once, and kept. What is left for each call
is to look that up, allocate the results as Inductor's code does, and hand the tensors over.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from faltung import _core
from faltung._operations import Operation
from faltung._policy import Policy
from faltung.torch import _fallback, _memory, _private
from faltung.torch._prepare import recover
from faltung.torch._prepared import Prepared, Request
from faltung.torch._request import Switches, make_request

Results = tuple[Tensor | None, ...]

# A lean plan serves twice as many calls after each shortage, up to two to this power. Asking for
# the full workspace in vain is slow, since a GPU's allocator first empties its cache.
_MOST_DOUBLINGS = 8
# Fewer calls than this say nothing about a model.
_FEWEST_TO_WARN_OF = 8

_runner: _core.DlpackRunner = _private.exchange
_cache = _core.CallCache()
_report = _core.Report()
_numbers = itertools.count()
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
    setting = _number_of(prepare, operation, policy, switches, threads)
    key = _runner.signature(inputs, (geometry, wanted, setting))
    prepared: Prepared | None = _cache.find(key)
    if prepared is None or prepared.calls_left <= 0:
        with _private.no_torch_function():
            prepared = prepare(make_request(operation, inputs, geometry, wanted, policy, switches))
        _remember(key, prepared)

    if prepared.call is None:
        _count_as_left(prepared)
        return None

    fresh = None if prepared.lean_calls_left > 0 else _allocate(prepared)
    if fresh is None:
        prepared.lean_calls_left -= 1
        # Nothing is timed, since that takes memory too.
        leaner = policy._replace(max_workspace=prepared.room, search="estimate")
        return run(prepare, operation, inputs, geometry, wanted, leaner, switches)

    try:
        _runner.run(prepared.call, inputs, fresh, threads)
    except _core.Error as error:
        fresh.clear()
        with _private.no_torch_function():
            request = make_request(operation, inputs, geometry, wanted, policy, switches)
            _remember(key, recover(request, error, prepared))
        return run(prepare, operation, inputs, geometry, wanted, policy, switches)
    prepared.tally.count()
    return tuple(fresh[:-1])


@functools.lru_cache
def _number_of(*_setting: object) -> int:
    """Stands in a signature for what seldom changes, since Python hashes that more quickly."""
    return next(_numbers)


def _allocate(prepared: Prepared) -> list[Tensor | None] | None:
    """The results and the workspace. None if only the results fit, which begins a shortage."""
    try:
        return _memory.allocate(prepared.blocks, prepared.gpu)
    except RuntimeError:
        *results, workspace = prepared.blocks
        if workspace is None:
            raise
    held = _memory.allocate(results, prepared.gpu)  # Where this raises, PyTorch would too.
    prepared.room = _memory.room_below(workspace[0][0], prepared.gpu)
    del held
    prepared.lean_calls_left = 2 ** min(prepared.shortages, _MOST_DOUBLINGS)
    prepared.shortages += 1
    return None


def _remember(key: bytes, prepared: Prepared) -> None:
    prepared.tally = _report.tally_for(prepared.entries)
    _cache.keep(key, prepared)


def _count_as_left(prepared: Prepared) -> None:
    global _left_calls
    prepared.calls_left -= 1
    prepared.tally.count()
    _left_calls += 1
    is_due = _left_calls >= _FEWEST_TO_WARN_OF and _left_calls.bit_count() == 1
    if is_due and 2 * _left_calls > (total := sum(each.calls for each in tallies())):
        ((problem, _, reason),) = prepared.entries
        _fallback.warn_once(
            "faltung leaves most convolutions to PyTorch",
            f": {_left_calls} of {total} calls so far. faltung.torch.report() has each reason. "
            f"That of {problem} is: {reason}",
        )


def tallies() -> list[_core.Tally]:
    return _report.tallies()


def start_afresh() -> None:
    """Empties the report, and lets each warning come once more."""
    global _left_calls
    _left_calls = 0
    _fallback.forget_warnings()
    for tally in tallies():
        tally.calls = 0
