"""Turning the drop-in on and off."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch

from faltung._core import ArgumentError
from faltung._policy import Policy, PolicyArguments, make_policy
from faltung._switch import Switch
from faltung.torch import _fusion, _metal_host, _norm_overrides, _overrides, _private, _report
from faltung.torch._dispatcher import Override, Overrides
from faltung.torch._native import drop_in

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Settings(NamedTuple):
    policy: Policy = Policy()
    norms: bool = True
    fuse: bool = True


# What has ever been in the dispatcher, by the function that lists it.
_made: dict[Callable[[], list[Override]], Overrides] = {}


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
            "estimate" times nothing, and "exhaustive" up to hundreds.
        deterministic: The same bits on every run. PyTorch's own switches turn this on too.
        math: A `faltung.Math`, which says whether TF32 and transforms may be used.
        max_workspace: The most scratch memory that one call may take, in bytes. 4 GiB by default.
        vendor: False allows only faltung's own kernels.
        solvers: Comma-separated patterns, such as "cuda.depthwise*,cuda.cudnn", of the solvers that
            may do the arithmetic. Empty allows all. Each must match a name in `faltung info`.
    """
    switch.set(_checked(norms, fuse, policy))


def disable() -> None:
    """Gives PyTorch its own convolutions and norms back."""
    switch.set(None)


@contextlib.contextmanager
def enabled(
    *, norms: bool = True, fuse: bool = True, **policy: Unpack[PolicyArguments]
) -> Iterator[None]:
    """`enable` for the length of a block, after which the earlier state returns.

    It holds for all threads. A backward pass uses whatever is in force when it runs, not what its
    forward pass used.
    """
    with switch.block(_checked(norms, fuse, policy)):
        yield


@contextlib.contextmanager
def disabled() -> Iterator[None]:
    """`disable` for the length of a block, in the same way. The report goes on afterwards."""
    with switch.block(None):
        yield


def _checked(norms: bool, fuse: bool, policy: PolicyArguments) -> Settings:
    for name, value in (("norms", norms), ("fuse", fuse)):
        if not isinstance(value, bool):
            raise ArgumentError(f"{name}: expected bool, got {value!r}")
    return Settings(make_policy(policy), norms, fuse)


def _apply(settings: Settings | None) -> None:
    wanted: list[Callable[[], list[Override]]] = []
    if settings:
        wanted.append(_overrides.overrides)
        if _metal_host.is_wanted():
            wanted.append(_overrides.metal_overrides)
        if settings.norms:
            wanted.append(_norm_overrides.overrides)
    if settings and not _install(wanted):
        settings, wanted = None, []
    drop_in.policy, drop_in.norms, drop_in.fuse = settings or (None, False, False)
    if drop_in.fuse:
        _fusion.watch_compiler()
    for listing, overrides in _made.items():
        if overrides.is_installed and listing not in wanted and Overrides.can_be_removed():
            overrides.remove()


def _install(listings: list[Callable[[], list[Override]]]) -> bool:
    reason = f"lacks {', '.join(_private.missing)}"
    try:
        if not _private.missing:
            for listing in listings:
                if listing not in _made:
                    _made[listing] = Overrides(listing())
                if not _made[listing].is_installed:
                    _made[listing].install()
            return True
    except (AttributeError, RuntimeError, TypeError) as error:
        reason = f"does not take its kernels: {error}"
    message = f"faltung stays off, since PyTorch {torch.__version__} {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=4)
    return False


switch = Switch(_apply, _report.start_afresh)
