"""An activation, from the forms in which callers give one. torch.compile traces this file."""

from typing import Any

from faltung._core import ArgumentError

Activation = str | tuple[str, float] | None
Named = tuple[str, float]  # A name, and a slope that is zero unless it is leaky_relu.

NONE: Named = ("none", 0.0)

_NAMES = ("relu", "relu6", "leaky_relu", "silu", "gelu", "hardswish")
_USUAL_SLOPE = 0.01


def make_activation(given: Any) -> Named:
    if given is None:
        return NONE
    name, *rest = given if isinstance(given, (tuple, list)) and given else (given,)
    name = name.lower() if isinstance(name, str) else name
    if name in _NAMES and not rest:
        return name, _USUAL_SLOPE if name == "leaky_relu" else 0.0
    if (
        name == "leaky_relu"
        and len(rest) == 1
        and isinstance(rest[0], (int, float))
        and abs(rest[0]) < float("inf")
    ):
        return name, float(rest[0])
    raise ArgumentError(
        f"activation: expected None, one of {_NAMES}, or ('leaky_relu', slope), got {given!r}"
    )


def has_slope_in_result(name: str, slope: float) -> bool:
    """Whether its derivative can be read from its result, so that its input need not be kept."""
    return name in ("none", "relu", "relu6") or (name == "leaky_relu" and slope >= 0)
