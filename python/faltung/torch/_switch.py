"""Turning the drop-in on and off, from any thread."""

from __future__ import annotations

import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch

from faltung._core import ArgumentError
from faltung._policy import Policy, PolicyArguments, make_policy
from faltung.torch import _fusion, _norm_overrides, _overrides, _private, _report
from faltung.torch._dispatcher import Override, Overrides
from faltung.torch._native import drop_in

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Settings(NamedTuple):
    policy: Policy = Policy()
    norms: bool = True
    fuse: bool = True


@dataclass(eq=False)
class _Block:
    settings: Settings | None  # None is off.


# The program itself, and then each open `with` block. The latest is in force. Blocks of several
# threads may end in any order.
_blocks = [_Block(None)]
# What is in the dispatcher, by the function that lists it.
_installed: dict[Callable[[], list[Override]], Overrides] = {}
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def enable(*, norms: bool = True, fuse: bool = True, **policy: Unpack[PolicyArguments]) -> None:
    """Makes PyTorch's convolutions and norms, and their gradients, run through faltung.

    Results keep the sizes, dtype and strides that PyTorch gives them. What faltung does not cover
    still goes to PyTorch. Calling this again replaces the policy. If this release of PyTorch lacks
    something that faltung needs, it warns and changes nothing.

    Args:
        norms: False leaves batch, instance and group norm to PyTorch.
        fuse: False leaves the graphs of `torch.compile` as they are.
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
    checked = _checked(norms, fuse, policy)
    with _lock:
        _start_report()
        _blocks[-1].settings = checked
        _apply()


def disable() -> None:
    """Gives PyTorch its own convolutions and norms back."""
    with _lock:
        _blocks[-1].settings = None
        _apply()


@contextlib.contextmanager
def enabled(
    *, norms: bool = True, fuse: bool = True, **policy: Unpack[PolicyArguments]
) -> Iterator[None]:
    """`enable` for the length of a block, after which the earlier state returns.

    It holds for all threads. A backward pass uses whatever is in force when it runs, not what its
    forward pass used.
    """
    checked = _checked(norms, fuse, policy)
    _start_report()
    with under(checked):
        yield


@contextlib.contextmanager
def disabled() -> Iterator[None]:
    """`disable` for the length of a block, in the same way. The report goes on afterwards."""
    with under(None):
        yield


@contextlib.contextmanager
def under(settings: Settings | None) -> Iterator[None]:
    block = _Block(settings)
    try:
        with _lock:
            _blocks.append(block)
            _apply()
        yield
    finally:
        with _lock:
            _blocks.remove(block)
            _apply()


def in_force() -> Settings | None:
    return _blocks[-1].settings


def _checked(norms: bool, fuse: bool, policy: PolicyArguments) -> Settings:
    for name, value in (("norms", norms), ("fuse", fuse)):
        if not isinstance(value, bool):
            raise ArgumentError(f"{name}: expected bool, got {value!r}")
    return Settings(make_policy(policy), norms, fuse)


def _start_report() -> None:
    if not any(block.settings for block in _blocks):
        _report.start_afresh()


def _apply() -> None:
    settings = in_force()
    wanted: list[Callable[[], list[Override]]] = []
    if settings:
        wanted.append(_overrides.overrides)
        if settings.norms:
            wanted.append(_norm_overrides.overrides)
    if settings and not _install(wanted):
        settings, wanted = None, []
    drop_in.policy, drop_in.norms, drop_in.fuse = settings or (None, False, False)
    if drop_in.fuse:
        _fusion.watch_compiler()
    for listing in [each for each in _installed if each not in wanted]:
        if Overrides.can_be_removed():
            _installed.pop(listing).remove()


def _install(listings: list[Callable[[], list[Override]]]) -> bool:
    reason = f"lacks {', '.join(_private.missing)}"
    try:
        if not _private.missing:
            for listing in listings:
                if listing not in _installed:
                    _installed[listing] = Overrides(listing())
            return True
    except (AttributeError, RuntimeError, TypeError) as error:
        reason = f"does not take its kernels: {error}"
    message = f"faltung stays off, since PyTorch {torch.__version__} {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=4)
    return False
