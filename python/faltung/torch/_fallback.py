"""Which calls go to PyTorch although faltung could serve them, which must not, and the warnings."""

import math
import warnings

import torch

from faltung import _core
from faltung._core import OutOfMemoryError, UnsupportedError
from faltung._operations import BACKWARD, DOUBLE_BACKWARD
from faltung._policy import Policy
from faltung.torch._layouts import Layout
from faltung.torch._prepared import NormRequest, Prepared, Request
from faltung.torch._pytorch_layouts import backend_of

FAULT = "faltung failed"

# With fewer channels on either side a layer is thin, and faltung's kernels lead in every dtype.
_DENSE_CHANNELS = 32
# Intel's matrix instructions, which faltung's kernels do not use.
_AMX = {torch.bfloat16: "amx_bf16", torch.float16: "amx_fp16"}
# Running out of memory passes, so planning is tried again after this many calls.
_CALLS_UNTIL_RETRY = 64

_warned_of: set[str] = set()


def has_amx_for(dtype: torch.dtype) -> bool:
    return dtype in _AMX and bool(torch.cpu.get_capabilities().get(_AMX[dtype]))


def is_faster_in_pytorch(request: Request) -> bool:
    """Whether it is a dense 16-bit layer, on a processor with AMX for that dtype."""
    x, w, policy = request.x, request.w, request.policy
    return (
        x.is_cpu
        and has_amx_for(x.dtype)
        and request.geometry.groups == 1
        and request.fewest_channels >= _DENSE_CHANNELS
        and request.operation is not DOUBLE_BACKWARD
        # PyTorch would keep to no other part of a policy.
        and policy == Policy(search=policy.search, math=policy.math)
        and backend_of(x, Layout.of(x), Layout.of(w), request.geometry).is_onednn
    )


def is_unsafe_in_pytorch(request: Request) -> bool:
    """oneDNN's strided 1x1 weight pass corrupts memory if the channels do not fill a vector."""
    return (
        request.x.is_cpu
        and request.operation is BACKWARD
        and any(request.wanted[1:])
        and math.prod(request.w.shape[2:]) == 1
        and max(request.geometry.stride) > 1
        and request.fewest_channels < _DENSE_CHANNELS
    )


def leave(request: Request | NormRequest, reason: str) -> Prepared:
    return Prepared(None, ((str(request), "pytorch", reason),))


def leave_for_now(
    request: Request | NormRequest, reason: str, calls: int = _CALLS_UNTIL_RETRY
) -> Prepared:
    left = leave(request, reason)
    left.calls_left = calls
    return left


def leave_after(request: Request | NormRequest, error: _core.Error) -> Prepared:
    if isinstance(error, OutOfMemoryError):
        return leave_for_now(request, str(error))
    if isinstance(error, UnsupportedError):
        return leave(request, str(error))
    warn_of_fault(request, error)
    return leave(request, f"{FAULT}: {error}")


def warn_of_fault(request: object, error: Exception) -> None:
    warn_once(FAULT, f" on {request}, and works around it. Please report this: {error}")


def warn_once(topic: str, details: str) -> None:
    if topic not in _warned_of:
        _warned_of.add(topic)
        warnings.warn(topic + details, RuntimeWarning, stacklevel=1)


def forget_warnings() -> None:
    _warned_of.clear()
