"""Running an operation on PyTorch tensors.

All that depends only on a call's signature is worked out once, and kept. What is left for each call
is to look that up, allocate the results and hand over the addresses.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from faltung import _core
from faltung._operations import Operation
from faltung._policy import Policy
from faltung.torch._prepare import Prepared, current_stream, pytorch_settings

Results = tuple[Tensor | None, ...]

CAPACITY = 4096
_HUGE_PAGES_FROM = 4 << 20  # Bytes. Anything less may not hold a whole huge page.

_prepared: dict[Hashable, Prepared] = {}
_lock = threading.Lock()  # For changes to the dictionary. Looking up needs none.


def run(
    prepare: Callable[..., Prepared],
    operation: Operation,
    inputs: Sequence[Any],
    geometry: Sequence[Any],
    wanted: Sequence[bool],
    policy: Policy,
) -> Results | None:
    """The operation's results, or None if the call is one for PyTorch."""
    stride, padding, dilation, transposed, output_padding, groups = geometry
    threads = torch.get_num_threads()
    settings = pytorch_settings()
    signature = [prepare, operation, policy, settings, threads, transposed, groups, *wanted]
    signature += (tuple(stride), tuple(padding), tuple(dilation), tuple(output_padding))
    addresses = []
    for tensor in inputs:
        if tensor is None:
            signature.append(None)
        else:
            address = tensor.data_ptr()
            addresses.append(address)
            signature += (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address & 15)

    key = tuple(signature)
    prepared = _prepared.get(key)
    if prepared is None or prepared.provisional:
        prepared = _remember(key, prepare(operation, inputs, geometry, wanted, policy))
    prepared.count += 1
    call = prepared.call
    if call is None:
        return None

    x: Tensor = inputs[0]
    results = [layout and x.new_empty_strided(*layout) for layout in prepared.layouts]
    addresses += [result.data_ptr() for result in results if result is not None]
    size = prepared.workspace_size
    workspace = x.new_empty(size, dtype=torch.uint8) if size else None
    for fresh in (*results, workspace):
        if fresh is not None and fresh.nbytes >= _HUGE_PAGES_FROM and fresh.is_cpu:
            _core.prefer_huge_pages(fresh.data_ptr(), fresh.nbytes)
    call.run(
        addresses, 0 if workspace is None else workspace.data_ptr(), current_stream(x), threads
    )
    return tuple(results)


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
