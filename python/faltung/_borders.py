"""Reflected, replicated and circular padding, as a copy that is made before the convolution.

A padded axis is a row of runs, each a slice of the input that may be reversed or repeated. Padding
joins the runs. Its gradient adds them back one after another, and so has the same bits every time.
Only functions that NumPy, PyTorch, CuPy and JAX all have are used; `xp` is one of those modules.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from faltung._core import ArgumentError
from faltung._geometry import Pair

Index = tuple[slice, ...]


class _Run(NamedTuple):
    start: int
    stop: int
    length: int  # More than stop - start where one position is repeated.
    backwards: bool


def pad(xp: Any, x: Any, first_axis: int, padding: Sequence[Pair], mode: str) -> Any:
    for offset, pair in enumerate(padding):
        axis = first_axis + offset
        pieces = []
        for run in _runs(x.shape[axis], pair, mode):
            piece = x[_along(axis, run.start, run.stop)]
            piece = xp.flip(piece, (axis,)) if run.backwards else piece
            pieces.append(
                xp.broadcast_to(piece, (*x.shape[:axis], run.length, *x.shape[axis + 1 :]))
            )
        x = xp.concatenate(pieces, axis) if len(pieces) > 1 else x
    return x


def fold(
    xp: Any,
    add_at: Callable[[Any, Index, Any], Any],
    gradient: Any,
    first_axis: int,
    padding: Sequence[Pair],
    mode: str,
) -> Any:
    """The gradient of `pad`'s input from that of its result."""
    for offset, (before, after) in enumerate(padding):
        axis = first_axis + offset
        extent = gradient.shape[axis] - before - after
        total = xp.zeros_like(gradient[_along(axis, 0, extent)])
        position = 0
        for run in _runs(extent, (before, after), mode):
            piece = gradient[_along(axis, position, position + run.length)]
            piece = xp.flip(piece, (axis,)) if run.backwards else piece
            if run.length > run.stop - run.start:
                piece = piece.sum(axis=axis, keepdims=True)
            total = add_at(total, _along(axis, run.start, run.stop), piece)
            position += run.length
        gradient = total
    return gradient


def _along(axis: int, start: int, stop: int) -> Index:
    return (*[slice(None)] * axis, slice(start, stop))


def _runs(extent: int, padding: Pair, mode: str) -> list[_Run]:
    if extent == 0 and padding[0] + padding[1] > 0:
        raise ArgumentError(
            f"x: expected some elements along each axis to pad by {mode!r}, got none"
        )
    leading = _margin(extent, padding[0], mode)
    mirrored = [_Run(extent - r.stop, extent - r.start, r.length, r.backwards) for r in leading]
    return [*mirrored[::-1], _Run(0, extent, extent, False), *_margin(extent, padding[1], mode)]


def _margin(extent: int, width: int, mode: str) -> list[_Run]:
    """The runs after the end of an axis."""
    if mode == "replicate" or extent == 1:
        return [_Run(extent - 1, extent, width, False)] if width > 0 else []
    runs: list[_Run] = []
    while width > 0:
        length = min(width, extent if mode == "circular" else extent - 1)
        backwards = mode == "reflect" and len(runs) % 2 == 0
        start = 0 if mode == "circular" else extent - 1 - length if backwards else 1
        runs.append(_Run(start, start + length, length, backwards))
        width -= length
    return runs
