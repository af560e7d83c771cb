"""Turning the drop-in on and off."""

from __future__ import annotations

import warnings
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

import jax
import numpy as np

from faltung import _core
from faltung._frameworks import framework_of
from faltung._policy import Policy, PolicyArguments, make_policy
from faltung._report import Report, rows_of
from faltung._switch import Switch
from faltung.jax import _gpu, _lowering

if TYPE_CHECKING:
    from typing_extensions import Unpack


def enable(**policy: Unpack[PolicyArguments]) -> None:
    """Makes `lax.conv_general_dilated`, and so every convolution of JAX's, run through faltung.

    What faltung does not cover stays with XLA. A compiled function is compiled once more. If this
    release of JAX lacks something that faltung needs, it warns and changes nothing.

    Args:
        policy: As for `faltung.torch.enable`.
    """
    _switch.set(make_policy(policy))


def disable() -> None:
    """Gives XLA its convolutions back."""
    _switch.set(None)


def enabled(**policy: Unpack[PolicyArguments]) -> AbstractContextManager[None]:
    """`enable` for the length of a block, and for all threads."""
    return _switch.block(make_policy(policy))


def disabled() -> AbstractContextManager[None]:
    """`disable` for the length of a block. The report goes on afterwards."""
    return _switch.block(None)


def report() -> Report:
    """What has finished since faltung was last switched on.

    A convolution that stays with XLA counts once each time that it is compiled.
    """
    return Report(rows_of(_lowering.shim.report))


def wait() -> None:
    """Returns once every layer that has run is tuned, so that later calls run the winners."""
    for gpu in _gpu.devices():
        # This sum is queued behind the programs that were started earlier.
        array = (jax.device_put(np.zeros(1, "f4"), gpu) + 1).block_until_ready()
        _core.finish_tuning(_core.Device.cuda(gpu.local_hardware_id), framework_of(array).borrow, 0)
    _core.finish_tuning(_core.Device.cpu(), framework_of(np.zeros(1)).borrow, 0)


def _apply(policy: Policy | None) -> None:
    try:
        _lowering.installed().set_global(policy)
    except (AttributeError, ImportError, KeyError, jax.errors.JaxRuntimeError) as error:
        if policy:
            message = f"faltung stays off, since JAX {jax.__version__} does not fit: {error!r}"
            warnings.warn(message, RuntimeWarning, stacklevel=4)


_switch = Switch(_apply, _lowering.shim.reset_counts)
