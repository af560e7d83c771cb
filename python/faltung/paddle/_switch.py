"""Turning the drop-in on and off."""

from __future__ import annotations

import json
import os
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from faltung import _core
from faltung._policy import Policy, PolicyArguments, make_policy
from faltung._report import Report, rows_of
from faltung._switch import Switch
from faltung.paddle._library import library

if TYPE_CHECKING:
    from typing_extensions import Unpack

# Paddle's flags. Its builds for the CPU lack them, so there they count as variables alone.
DETERMINISTIC = "FLAGS_cudnn_deterministic"
EXHAUSTIVE = "FLAGS_cudnn_exhaustive_search"

_shim = _core.Shim.of_paddle()


def enable(**policy: Unpack[PolicyArguments]) -> None:
    """Makes Paddle's convolutions on the CPU, and their gradients, run through faltung.

    The first use with a release of Paddle compiles a small library, which takes some seconds.

    Args:
        policy: As for `faltung.torch.enable`.

    Raises:
        faltung.UnsupportedError: There is no C++ compiler, or this release of Paddle does not fit.
            Paddle is then as it was.
    """
    _switch.set(_checked(policy))


def disable() -> None:
    """Gives Paddle its own convolutions back."""
    _switch.set(None)


def enabled(**policy: Unpack[PolicyArguments]) -> AbstractContextManager[None]:
    """`enable` for the length of a block, and for all threads."""
    return _switch.block(_checked(policy))


def disabled() -> AbstractContextManager[None]:
    """`disable` for the length of a block. The report goes on afterwards."""
    return _switch.block(None)


def report() -> Report:
    """What has run since faltung was last switched on, in the order in which it was first seen."""
    return Report(rows_of(_shim.report))


def _checked(arguments: PolicyArguments) -> Policy:
    policy = make_policy(arguments)
    library()
    return policy


def _apply(policy: Policy | None) -> None:
    if policy is None:
        if library.cache_info().currsize:
            library().faltung_set_policy(None, None, None)
        return
    # Importing Paddle sets this variable, to one unless the user has chosen.
    fields = policy.to_description() | {
        "threads": max(int(os.environ.get("OMP_NUM_THREADS", 1)), 1)
    }
    exhaustive = "" if policy.search else EXHAUSTIVE
    if _is_set(DETERMINISTIC):
        fields["deterministic"] = True
    if _is_set(exhaustive):
        fields["search"] = "exhaustive"
    texts = (json.dumps(fields)[1:-1], DETERMINISTIC, exhaustive)
    library().faltung_set_policy(*(text.removeprefix("FLAGS_").encode() for text in texts))


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true")


_switch = Switch(_apply, _shim.reset_counts)
