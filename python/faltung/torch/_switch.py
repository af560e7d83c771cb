"""Turning the drop-in on and off, from any thread."""

from __future__ import annotations

import contextlib
import os
import threading
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from faltung._policy import Policy, PolicyArguments, make_policy
from faltung.torch import _private, _report
from faltung.torch._native import drop_in
from faltung.torch._overrides import Overrides

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(eq=False)
class _Block:
    policy: Policy | None  # None is off.


# The program itself, and then each open `with` block. The latest is in force. Blocks of several
# threads may end in any order.
_blocks = [_Block(None)]
_overrides: Overrides | None = None
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def enable(**policy: Unpack[PolicyArguments]) -> None:
    """Makes every PyTorch convolution in the process, and its gradients, run through faltung.

    Results keep the sizes, dtype and strides that PyTorch gives them. What faltung does not cover
    still goes to PyTorch. Calling this again replaces the policy. If this release of PyTorch lacks
    something that faltung needs, it warns and changes nothing.

    Args:
        search: "measure", the default on the CPU, times a short list of kernels when it first meets
            a layer. "background", the default on a GPU, does so while the program runs on.
            "estimate" times nothing, and "exhaustive" all that have a chance.
        deterministic: The same bits on every run. PyTorch's own switches turn this on too.
        math: A `faltung.Math`, which says whether TF32 and transforms may be used.
        max_workspace: The most scratch memory that one call may take, in bytes. 4 GiB by default.
        vendor: False allows only faltung's own kernels.
        solvers: Comma-separated patterns, such as "cuda.depthwise*,cuda.cudnn", of the solvers that
            may do the arithmetic. Empty allows all. Each must match a name in `faltung info`.
    """
    checked = make_policy(policy)
    with _lock:
        _start_report()
        _blocks[-1].policy = checked
        _apply()


def disable() -> None:
    """Gives PyTorch its own convolutions back."""
    with _lock:
        _blocks[-1].policy = None
        _apply()


@contextlib.contextmanager
def enabled(**policy: Unpack[PolicyArguments]) -> Iterator[None]:
    """`enable` for the length of a block, after which the earlier state returns.

    It holds for all threads. A backward pass uses whatever is in force when it runs, not what its
    forward pass used.
    """
    checked = make_policy(policy)
    _start_report()
    with under(checked):
        yield


@contextlib.contextmanager
def disabled() -> Iterator[None]:
    """`disable` for the length of a block, in the same way. The report goes on afterwards."""
    with under(None):
        yield


@contextlib.contextmanager
def under(policy: Policy | None) -> Iterator[None]:
    block = _Block(policy)
    try:
        with _lock:
            _blocks.append(block)
            _apply()
        yield
    finally:
        with _lock:
            _blocks.remove(block)
            _apply()


def _start_report() -> None:
    if not any(block.policy for block in _blocks):
        _report.start_afresh()


def _apply() -> None:
    global _overrides
    policy = _blocks[-1].policy
    if policy and not _overrides:
        _overrides = _install()
    drop_in.policy = policy if _overrides else None
    if _overrides and not policy and _overrides.can_be_removed():
        _overrides.remove()
        _overrides = None


def _install() -> Overrides | None:
    reason = f"lacks {', '.join(_private.missing)}"
    try:
        if not _private.missing:
            return Overrides()
    except (AttributeError, RuntimeError, TypeError) as error:
        reason = f"does not take its kernels: {error}"
    message = f"faltung stays off, since PyTorch {torch.__version__} {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=4)
    return None
