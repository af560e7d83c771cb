"""What a caller allows the planner, as the keyword arguments that every entry point takes."""

import sys
from typing import Literal, NamedTuple, TypedDict

from faltung import _core
from faltung._core import ArgumentError

Search = Literal["estimate", "measure", "exhaustive", "background"]


class Math(NamedTuple):
    """The arithmetic shortcuts that a plan may take.

    Attributes:
        tf32: Whether f32 operands may be rounded to ten mantissa bits. None means no, except that
            `faltung.torch` follows PyTorch's setting, and `faltung.jax` on a GPU the call's
            precision, in layers whose groups have several input and several output channels.
        transforms: Whether Winograd's transform, or a vendor's of any kind, may be used. Their
            rounding errors cross windows, so whole numbers and zeros do not stay exact.
    """

    tf32: bool | None = None
    transforms: bool = False


class PolicyArguments(TypedDict, total=False):
    search: Search
    deterministic: bool
    math: Math
    max_workspace: int
    vendor: bool
    solvers: str


class Policy(NamedTuple):
    search: Search | Literal[""] = ""  # Empty is "measure", unless a drop-in chooses otherwise.
    deterministic: bool = False
    math: Math = Math()
    max_workspace: int = _core.DEFAULT_MAX_WORKSPACE
    vendor: bool = True
    solvers: str = ""

    def to_core(self) -> _core.Policy:
        return _core.Policy(
            search=_core.Search[self.search or "measure"],
            deterministic=self.deterministic,
            tf32=bool(self.math.tf32),
            transforms=bool(self.math.transforms),
            max_workspace=self.max_workspace,
            vendor=self.vendor,
            solvers=self.solvers,
        )

    def to_description(self) -> dict[str, str | int]:
        """Its part of the text that python/binding/description.hpp defines."""
        fields = {name: value for name, value in self._asdict().items() if name != "math"}
        return fields | {
            "search": self.search or "measure",
            "transforms": bool(self.math.transforms),
        }


def make_policy(arguments: PolicyArguments) -> Policy:
    """Checks a caller's keywords now, and not at the first convolution."""
    for name, value in arguments.items():
        if name not in Policy._fields:
            raise TypeError(
                f"unexpected argument {name!r}: a policy has {', '.join(Policy._fields)}"
            )
        kind = type(Policy._field_defaults[name])
        if not isinstance(value, kind):
            expected = "faltung.Math" if kind is Math else kind.__name__
            raise ArgumentError(f"{name}: expected {expected}, got {value!r}")

    policy = Policy(**arguments)
    if "search" in arguments and policy.search not in _core.Search.__members__:
        raise ArgumentError(
            "search: expected 'estimate', 'measure', 'exhaustive' or 'background', "
            f"got {policy.search!r}"
        )
    if not 0 <= policy.max_workspace < 2**64:
        raise ArgumentError(f"max_workspace: expected a count of bytes, got {policy.max_workspace}")
    if policy.solvers:
        _core.check_solver_patterns(policy.solvers)
    return policy._replace(max_workspace=min(policy.max_workspace, sys.maxsize))
