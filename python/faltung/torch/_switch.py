"""Turning the drop-in on and off."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from faltung._policy import Policy, PolicyArguments, make_policy
from faltung.torch import _calls, _private
from faltung.torch._overrides import Overrides

if TYPE_CHECKING:
    from typing_extensions import Unpack

_overrides: Overrides | None = None


def enable(**policy: Unpack[PolicyArguments]) -> None:
    """Makes every PyTorch convolution in the process, and its gradients, run through faltung.

    Results keep the sizes, dtype and strides that PyTorch gives them. What faltung does not cover
    still goes to PyTorch. Calling this again replaces the policy. Neither this nor `disable` may be
    called while another thread is running a convolution. If this release of PyTorch lacks something
    that faltung needs, it warns and changes nothing.

    Args:
        search: "estimate" times nothing. "measure", the default, times a short list of kernels when
            it first meets a layer. "exhaustive" times all that have a chance.
        deterministic: The same bits on every run. PyTorch's own switches turn this on too.
        math: A `faltung.Math`, which says whether TF32 and transforms may be used.
        max_workspace: The most scratch memory that one call may take, in bytes. 4 GiB by default.
        vendor: False allows only faltung's own kernels.
        solvers: Comma-separated patterns, such as "cuda.depthwise*,cuda.cudnn", of the solvers that
            may do the arithmetic. Empty allows all. Each must match a name in `faltung info`.
    """
    _switch_to(make_policy(policy))


def disable() -> None:
    """Gives PyTorch its own convolutions back."""
    _switch_to(None)


@contextlib.contextmanager
def enabled(**policy: Unpack[PolicyArguments]) -> Iterator[None]:
    """`enable` for the length of a block, after which the earlier state returns.

    A backward pass uses whatever is in force when it runs, not what its forward pass used.
    """
    before = _overrides.policy if _overrides else None
    enable(**policy)
    try:
        yield
    finally:
        _switch_to(before)


def policy() -> Policy:
    """The policy in force, or the default one while the drop-in is off."""
    return _overrides.policy if _overrides else Policy()


def _switch_to(policy: Policy | None) -> None:
    global _overrides
    if policy is None:
        if _overrides:
            _overrides.remove()
        _overrides = None
    elif _overrides:
        _overrides.policy = policy
    elif _private.missing:
        _stay_off(f"lacks {', '.join(_private.missing)}")
    else:
        _calls.start_afresh()
        try:
            _overrides = Overrides(policy)
        except (AttributeError, RuntimeError, TypeError) as error:
            _stay_off(f"does not take its kernels: {error}")


def _stay_off(reason: str) -> None:
    message = f"faltung stays off, since PyTorch {torch.__version__} {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=4)
