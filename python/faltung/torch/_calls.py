"""Running an operation on PyTorch tensors.

All that depends only on a call's signature is worked out once, and kept. What is left for each call
is to look that up, allocate the results as Inductor's code does, and hand the tensors over.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import (  # type: ignore[attr-defined]
    _empty_strided_cpu,
    _empty_strided_cuda,
)

from faltung import _core
from faltung._operations import Operation
from faltung._policy import Policy
from faltung.torch._prepare import Prepared, pytorch_settings

Results = tuple[Tensor | None, ...]

CAPACITY = 4096

_exchange = _core.Exchange(Tensor.__dlpack_c_exchange_api__)
_prepared: dict[Hashable, Prepared] = {}
_lock = threading.Lock()  # For changes to the dictionary. Looking up needs none.


def run(
    prepare: Callable[..., Prepared],
    operation: Operation,
    inputs: tuple[Any, ...],
    geometry: Sequence[Any],
    wanted: Sequence[bool],
    policy: Policy,
) -> Results | None:
    """The operation's results, or None if the call is one for PyTorch."""
    threads = torch.get_num_threads()
    signature = _exchange.signature(inputs, (geometry, wanted, threads))
    key = (signature, prepare, operation, policy, pytorch_settings())
    prepared = _prepared.get(key)
    if prepared is None or prepared.provisional:
        prepared = _remember(key, prepare(operation, inputs, geometry, wanted, policy))
    prepared.count += 1
    if prepared.call is None:
        return None

    if prepared.gpu is None:
        fresh = [each and _empty_strided_cpu(*each) for each in prepared.blocks]
    elif prepared.gpu == torch._C._cuda_getDevice():
        fresh = [each and _empty_strided_cuda(*each) for each in prepared.blocks]
    else:
        with torch.cuda.device(prepared.gpu):
            fresh = [each and _empty_strided_cuda(*each) for each in prepared.blocks]
    _exchange.run(prepared.call, inputs, fresh, threads)
    return tuple(fresh[:-1])


def _remember(key: Hashable, prepared: Prepared) -> Prepared:
    with _lock:
        if key in _prepared:
            prepared.count = _prepared[key].count
        elif len(_prepared) >= CAPACITY:
            # The oldest, and not the least used, which would cost every call a write. Its plans
            # stay with the planner, so it is cheap to prepare again.
            del _prepared[next(iter(_prepared))]
        _prepared[key] = prepared
    return prepared


def prepared_calls() -> list[Prepared]:
    with _lock:
        return list(_prepared.values())


def reset_counts() -> None:
    for prepared in prepared_calls():
        prepared.count = 0
