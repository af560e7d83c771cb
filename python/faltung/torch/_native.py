"""What the kernels in C++ share: PyTorch's C functions, the switches to read, and the cache."""

import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from faltung import _core
from faltung._policy import Policy
from faltung.torch import _private

# The policy is None while it is off. An observer is told of each call that the drop-in serves.
drop_in = types.SimpleNamespace(policy=None, norms=False, fuse=False, observer=None)


class Switches(NamedTuple):
    """All that a call depends on beside its arguments."""

    policy: Policy | None
    norms: bool
    observer: Callable[..., None] | None  # It has no signature, so no call then is a cached one.
    threads: int
    deterministic: bool
    cudnn_deterministic: bool
    cudnn: bool
    mkldnn: bool
    precision: str | None  # Of f32 convolutions on a GPU. None for any other.


# What gives each of those. A cached call asks them all, so none is written in Python.
GETTERS: list[Callable[[], object]] = [
    functools.partial(getattr, drop_in, "policy"),
    functools.partial(getattr, drop_in, "norms"),
    functools.partial(getattr, drop_in, "observer"),
    torch.get_num_threads,
    _private.deterministic_algorithms,
    _private.cudnn_deterministic,
    _private.cudnn_enabled,
    _private.mkldnn_enabled,
]


def precision_getter() -> Callable[[], str]:
    return functools.partial(_private.fp32_precision, "cuda", "conv")


def _make_context() -> Any:
    try:
        exchange: Any = torch.Tensor.__dlpack_c_exchange_api__
        return _core.KernelContext(exchange)
    except (AttributeError, _core.Error) as error:
        _private.missing.append(f"a C function ({error})")
        return None


context: _core.KernelContext = None if _private.missing else _make_context()  # type: ignore[assignment]
