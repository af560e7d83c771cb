"""The library's three operations, by the names and the order of their tensors."""

from dataclasses import dataclass

from torch import Tensor

from faltung import _core

Results = tuple[Tensor | None, ...]


@dataclass(frozen=True, eq=False)
class Operation:
    kind: _core.Operation
    inputs: tuple[str, ...]  # x and w come first.
    outputs: tuple[str, ...]


FORWARD = Operation(_core.Operation.forward, ("x", "w", "bias"), ("y",))
BACKWARD = Operation(_core.Operation.backward, ("x", "w", "dy"), ("dx", "dw", "db"))
DOUBLE_BACKWARD = Operation(
    _core.Operation.double_backward, ("x", "w", "dy", "ddx", "ddw", "ddb"), ("ddy", "dx", "dw")
)
