"""Convolution and its derivatives on the arrays of NumPy, PyTorch, CuPy, JAX and others."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from faltung._activation import Activation
from faltung._array_call import run
from faltung._geometry import Padding, PaddingMode, PerAxis
from faltung._operations import DOUBLE_BACKWARD, FUSED, SEGMENTS_BACKWARD, SEQUENCE_BACKWARD, STREAM
from faltung._policy import PolicyArguments

if TYPE_CHECKING:
    from typing_extensions import Unpack

Array = TypeVar("Array")
Channels = Literal["first", "last"]


def conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: PaddingMode = "zeros",
    activation: Activation = None,
    residual: Array | None = None,
    history: Array | None = None,
    return_history: bool = False,
    segments: Array | Sequence[int] | None = None,
    channels: Channels = "first",
    out: Array | None = None,
    accumulate: bool = False,
    **policy: Unpack[PolicyArguments],
) -> Array | Any:
    """Convolves over one, two or three spatial axes, as neural networks do: w is not flipped.

    The arrays are all of one library, dtype and device, and may have any strides and alignment.
    They are not copied, unless their bytes are swapped or their strides are not whole elements.
    On a GPU the work is queued on that library's current stream. The GIL is released meanwhile.

    Args:
        x: (batch, channels, *spatial). The batch axis may be left out.
        w: (output channels, channels / groups, *kernel).
        bias: One value for each output channel.
        stride: One integer, or one for each spatial axis.
        padding: An integer, "valid", "same" or "causal"; or for each spatial axis one of those or a
            (before, after) pair.
        dilation: One integer, or one for each spatial axis.
        groups: The channels are split into this many convolutions side by side.
        padding_mode: "zeros", "reflect", "replicate" or "circular", or one for each spatial axis.
        activation: Of the result: "relu", "relu6", "silu", "gelu", "hardswish", or
            ("leaky_relu", slope).
        residual: An array of the result's sizes, which is added before the activation.
        history: The span - 1 positions before x on the first spatial axis, which must be causal.
            They take the place of its padding.
        return_history: Also return the history for the piece that follows x.
        segments: The offsets, from 0 to the length, of sequences that lie end to end on that axis,
            at batch 1. No window crosses one, and a history has a row for each sequence.
        channels: "last" moves the second axis of every array to the end, so that x is
            (batch, *spatial, channels) and w is (output channels, *kernel, channels / groups).
        out: The array to write, instead of a new one.
        accumulate: Add to `out` instead of overwriting it. Not with an activation or a residual.
        **policy: search, deterministic, math, max_workspace, vendor and solvers, as in
            `faltung.torch.enable`.

    Returns:
        An array of x's kind, (batch, output channels, *spatial). With `return_history`, a pair of
        that and the next history.

    Raises:
        ArgumentError: Names the bad argument. Nothing has been written.
        UnsupportedError: No solver that the policy allows takes the problem, or a driver or a
            library is missing.
    """
    geometry = (stride, padding, dilation, False, 0, groups, padding_mode)
    options = (geometry, channels, accumulate, activation, policy)
    outputs = {} if out is None else {"y": out}
    if history is None and segments is None and not return_history:
        return run(FUSED, (x, w, bias, residual), ("y",), outputs, options)[0]
    wanted = STREAM.outputs if return_history else ("y",)
    results = run(STREAM, (x, w, bias, residual, history, segments), wanted, outputs, options)
    return results if return_history else results[0]


def conv_transpose(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: PaddingMode = "zeros",
    activation: Activation = None,
    residual: Array | None = None,
    channels: Channels = "first",
    out: Array | None = None,
    accumulate: bool = False,
    **policy: Unpack[PolicyArguments],
) -> Array:
    """The transpose of `conv`, which spreads each input position over a window of the output.

    The arguments are those of `conv`, without the three for sequences, and except:

    Args:
        w: (channels, output channels / groups, *kernel).
        padding: What is cut from the output. "same" and "causal" leave `stride` times the input.
        output_padding: More outputs at the far end, fewer than the stride or the dilation.
        padding_mode: Only "zeros".
    """
    geometry = (stride, padding, dilation, True, output_padding, groups, padding_mode)
    options = (geometry, channels, accumulate, activation, policy)
    outputs = {} if out is None else {"y": out}
    return run(FUSED, (x, w, bias, residual), ("y",), outputs, options)[0]


def conv_backward(
    x: Array,
    w: Array,
    dy: Array,
    *,
    wanted: Collection[Literal["dx", "dw", "db", "dhistory"]] | None = None,
    transposed: bool = False,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: PaddingMode = "zeros",
    activation: Activation = None,
    bias: Array | None = None,
    history: Array | None = None,
    segments: Array | Sequence[int] | None = None,
    channels: Channels = "first",
    out: Mapping[str, Array] | None = None,
    accumulate: bool = False,
    **policy: Unpack[PolicyArguments],
) -> tuple[Array, ...]:
    """The gradients of `conv`, or of `conv_transpose` if `transposed`, whose arguments it takes.

    Args:
        dy: The gradient at the convolution's result, after any activation.
        wanted: The names of the results to compute. By default those in `out`, or else all. Only a
            call with a history has "dhistory", and it comes only with "dx".
        activation: Its input is worked out again, so the call must get the `bias` and the `history`
            that `conv` had. Not for a transposed convolution, or for one that had a residual.
        out: Arrays to write, by the result's name, such as `{"dw": total}`.

    Returns:
        (dx, dw, db), or with a history (dx, dw, db, dhistory), with None for those that were not
        wanted. With an activation and no bias, db is left out of the default.
    """
    geometry = (stride, padding, dilation, transposed, output_padding, groups, padding_mode)
    options = (geometry, channels, accumulate, activation, policy)
    if wanted is None and not out and bias is None and activation is not None:
        wanted = ("dx", "dw") if history is None else ("dx", "dw", "dhistory")
    operation = SEGMENTS_BACKWARD if history is None else SEQUENCE_BACKWARD
    return run(operation, (x, w, dy, bias, history, segments), wanted, out or {}, options)


def conv_double_backward(
    x: Array,
    w: Array,
    dy: Array,
    ddx: Array | None = None,
    ddw: Array | None = None,
    ddb: Array | None = None,
    *,
    wanted: Collection[Literal["ddy", "dx", "dw"]] | None = None,
    transposed: bool = False,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: PaddingMode = "zeros",
    channels: Channels = "first",
    out: Mapping[str, Array] | None = None,
    accumulate: bool = False,
    **policy: Unpack[PolicyArguments],
) -> tuple[Array, ...]:
    """The gradients of `conv_backward`, whose arguments it takes, but no activation or sequences.

    Args:
        ddx, ddw, ddb: The gradients at `conv_backward`'s three results. None counts as zero.

    Returns:
        (ddy, dx, dw), the gradients at dy, x and w, with None for those that were not wanted.
    """
    geometry = (stride, padding, dilation, transposed, output_padding, groups, padding_mode)
    return run(
        DOUBLE_BACKWARD,
        (x, w, dy, ddx, ddw, ddb),
        wanted,
        out or {},
        (geometry, channels, accumulate, None, policy),
    )
