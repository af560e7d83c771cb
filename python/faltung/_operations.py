"""The library's three operations, by the names and the order of their tensors."""

from dataclasses import dataclass

from faltung import _core


@dataclass(frozen=True, eq=False)
class Operation:
    kind: _core.Operation
    inputs: tuple[str, ...]  # x and w come first.
    outputs: tuple[str, ...]


FORWARD = Operation(_core.Operation.forward, ("x", "w", "bias"), ("y",))
FUSED = Operation(_core.Operation.forward, ("x", "w", "bias", "residual"), ("y",))
BACKWARD = Operation(_core.Operation.backward, ("x", "w", "dy"), ("dx", "dw", "db"))
# These three stand between two norms.
WITH_PROLOGUE = Operation(_core.Operation.forward, (*FUSED.inputs, "affine"), ("y",))
WITH_MOMENTS = Operation(_core.Operation.forward, WITH_PROLOGUE.inputs, ("y", "moments"))
PROLOGUE_BACKWARD = Operation(
    _core.Operation.backward, (*BACKWARD.inputs, "affine"), (*BACKWARD.outputs, "daffine")
)
# These four take sequences.
STREAM = Operation(
    _core.Operation.forward, (*FUSED.inputs, "history", "segments"), ("y", "next_history")
)
SEQUENCE = Operation(_core.Operation.forward, (*FORWARD.inputs, "history", "segments"), ("y",))
SEQUENCE_BACKWARD = Operation(
    _core.Operation.backward,
    (*BACKWARD.inputs, "bias", "history", "segments"),
    (*BACKWARD.outputs, "dhistory"),
)
SEGMENTS_BACKWARD = Operation(_core.Operation.backward, SEQUENCE_BACKWARD.inputs, BACKWARD.outputs)
DOUBLE_BACKWARD = Operation(
    _core.Operation.double_backward, ("x", "w", "dy", "ddx", "ddw", "ddb"), ("ddy", "dx", "dw")
)

# Each tensor has the sizes of one of the forward operation's.
SHAPED_LIKE = {
    **dict.fromkeys(["x", "dx", "ddx"], "x"),
    **dict.fromkeys(["w", "dw", "ddw"], "w"),
    **dict.fromkeys(["y", "dy", "ddy", "residual"], "y"),
    **dict.fromkeys(["bias", "db", "ddb"], "bias"),
    **dict.fromkeys(["history", "next_history", "dhistory"], "history"),
    "segments": "segments",
    "affine": "affine",
}
