"""Stride, dilation and padding, from the forms in which callers give them.

torch.compile traces this file, with sizes that may be symbols. Under torch.jit.trace they are
tensors. So nothing here branches on the extent of an input.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from faltung import _core
from faltung._activation import NONE, Named
from faltung._core import ArgumentError

PerAxis = int | Sequence[int]
Padding = int | str | Sequence[int | str | Sequence[int]]
PaddingMode = str | Sequence[str]
Pair = tuple[int, int]

_WORDS = ("valid", "same", "causal")
_MODES = ("zeros", "reflect", "replicate", "circular")
ZEROS, REFLECT, REPLICATE, CIRCULAR = range(4)


class Geometry(NamedTuple):
    """One entry for each spatial axis. The first six are aten::convolution's arguments."""

    stride: Sequence[int]
    padding: Sequence[Any]  # A (before, after) pair or a word.
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int
    padding_mode: Sequence[int] = (ZEROS,)  # One may stand for all.

    def to_core(
        self, accumulate: bool = False, activation: Named = NONE, prologue: Named = NONE
    ) -> _core.Options:
        return _core.Options(
            **self._asdict(),
            accumulate=accumulate,
            activation=_core.Activation(*activation),
            prologue=_core.Activation(*prologue),
        )


def make_geometry(
    w_sizes: Sequence[int],
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    transposed: bool,
    output_padding: PerAxis,
    groups: int,
    padding_mode: PaddingMode,
) -> Geometry:
    rank = len(w_sizes) - 2
    if not 1 <= rank <= 3:
        raise ArgumentError(f"w: expected 3 to 5 axes, got {list(w_sizes)}")
    return Geometry(
        stride=[_count("stride", v, 1) for v in _per_axis("stride", stride, rank)],
        padding=[_axis_padding(v) for v in _per_axis("padding", padding, rank)],
        dilation=[_count("dilation", v, 1) for v in _per_axis("dilation", dilation, rank)],
        transposed=bool(transposed),
        output_padding=[
            _count("output_padding", v, 0)
            for v in _per_axis("output_padding", output_padding, rank)
        ],
        groups=_count("groups", groups, 1),
        padding_mode=[_mode(v, transposed) for v in _per_axis("padding_mode", padding_mode, rank)],
    )


def with_counts(geometry: Geometry, extents: Sequence[int], kernel: Sequence[int]) -> Geometry:
    """The same geometry with each word turned into counts, for an input of these extents."""
    padding, output_padding = list(geometry.padding), list(geometry.output_padding)
    for axis, word in enumerate(geometry.padding):
        if not isinstance(word, str):
            continue
        if output_padding[axis]:
            raise ArgumentError(
                f"output_padding: expected 0 with {word!r} padding, got {output_padding[axis]}"
            )
        stride = geometry.stride[axis]
        span = geometry.dilation[axis] * (kernel[axis] - 1) + 1
        if geometry.transposed:
            total = max(span - stride, 0)
            before = total // 2 if word == "same" else 0
            output_padding[axis] = max(stride - span, 0)
        elif word == "same":
            total = span - 1
            if stride > 1 and span > 1:
                total = total - (extents[axis] - 1) % stride
                total = total if span >= stride else (total + abs(total)) // 2  # Or else zero.
            before = total // 2
        else:
            total = before = span - 1
        padding[axis] = (before, total - before)
    stride_, _, dilation, transposed, _, groups, modes = geometry
    return Geometry(stride_, padding, dilation, transposed, output_padding, groups, modes)


def output_sizes(x_sizes: Sequence[int], w_sizes: Sequence[int], geometry: Geometry) -> list[int]:
    """For padding in pairs. Unlike the library's, this takes symbols, and checks nothing."""
    strides, pairs, dilations, transposed, output_padding, groups, _ = geometry
    sizes = [x_sizes[0], w_sizes[1] * groups if transposed else w_sizes[0]]
    for axis, (before, after) in enumerate(pairs):
        span = dilations[axis] * (w_sizes[2 + axis] - 1) + 1
        extent, stride, padding = x_sizes[2 + axis], strides[axis], before + after
        if transposed:
            sizes.append((extent - 1) * stride + span - padding + output_padding[axis])
        else:
            sizes.append((extent + padding - span) // stride + 1)
    return sizes


def history_length(w_sizes: Sequence[int], geometry: Geometry) -> int:
    return geometry.dilation[0] * (w_sizes[2] - 1)


def checked_offsets(segments: Any, length: int) -> list[int]:
    """Of segments that the host can see."""
    try:
        # Under torch.compile a symbolic length passes for an int, and `index` would fix its value.
        offsets = [each if isinstance(each, int) else operator.index(each) for each in segments]
    except TypeError:
        raise ArgumentError(f"segments: expected a row of integers, got {segments!r:.80}") from None
    if len(offsets) < 2:
        raise ArgumentError(f"segments: expected at least two offsets, got {len(offsets)}")
    if (offsets[0], offsets[-1]) != (0, length):
        raise ArgumentError(
            f"segments: expected offsets from 0 to x's length, {length}, "
            f"got {offsets[0]} to {offsets[-1]}"
        )
    for i in range(1, len(offsets)):
        if offsets[i] < offsets[i - 1]:
            raise ArgumentError(
                f"segments: expected offsets that never fall, "
                f"got {offsets[i]} after {offsets[i - 1]}"
            )
    return offsets


def _per_axis(name: str, value: Any, rank: int) -> list[Any]:
    values = list(value) if isinstance(value, (tuple, list)) else [value]
    if len(values) not in (1, rank):
        hint = "; a pair is written [(before, after)]" if name == "padding" and rank == 1 else ""
        raise ArgumentError(
            f"{name}: expected one value, or one for each of {rank} spatial axes, got {value}{hint}"
        )
    return values * (rank // len(values))


def _count(name: str, value: Any, least: int) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        count = -1
    if not least <= count <= 2**60:
        raise ArgumentError(f"{name}: expected an integer from {least} to 2^60, got {value!r}")
    return count


def _mode(word: Any, transposed: bool) -> int:
    known = _MODES[:1] if transposed else _MODES
    if not isinstance(word, str) or word.lower() not in known:
        expected = "'zeros' for a transposed convolution" if transposed else f"one of {_MODES}"
        raise ArgumentError(f"padding_mode: expected {expected}, got {word!r}")
    return known.index(word.lower())


def _axis_padding(value: Any) -> Pair | str:
    if isinstance(value, str):
        if value.lower() not in _WORDS:
            raise ArgumentError(f"padding: expected one of the words {_WORDS}, got {value!r}")
        return (0, 0) if value.lower() == "valid" else value.lower()
    pair = value if isinstance(value, (tuple, list)) else (value, value)
    if len(pair) != 2:
        raise ArgumentError(f"padding: expected a (before, after) pair, got {value}")
    return _count("padding", pair[0], 0), _count("padding", pair[1], 0)
