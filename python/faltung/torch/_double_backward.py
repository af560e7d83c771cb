"""The double backward in terms of a convolution and its backward, which autograd can follow."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from faltung.torch import _private


def from_first_order(
    forward: Callable[[Tensor, Tensor, Tensor | None], Tensor],
    backward: Callable[[Tensor, Tensor, Tensor, list[bool]], Sequence[Tensor | None]],
    inputs: Sequence[Any],
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    """ddy, dx and dw. One that has no term is None, which autograd reads as zero."""
    x, w, dy, ddx, ddw, ddb = inputs
    want_ddy, want_dx, want_dw = with_terms(inputs, wanted)
    ddy = dx = dw = None
    if want_ddy:
        pairs = [(a, b) for a, b in ((ddx, w), (x, ddw)) if a is not None and b is not None]
        if pairs:
            ddy = forward(*pairs[0], ddb)
        else:
            ddy = ddb.reshape(-1, *[1] * (dy.dim() - 2)).expand(dy.shape)
        if len(pairs) == 2:
            ddy = ddy + forward(*pairs[1], None)
    if want_dx:
        dx = backward(x, ddw, dy, [True, False, False])[0]
    if want_dw:
        dw = backward(ddx, w, dy, [False, True, False])[1]
    return ddy, dx, dw


def with_terms(inputs: Sequence[Tensor | None], wanted: Sequence[bool]) -> list[bool]:
    """Which of ddy, dx and dw are wanted and not an empty sum."""
    ddx, ddw, ddb = (tensor is not None for tensor in inputs[3:])
    return [wanted[0] and (ddx or ddw or ddb), wanted[1] and ddw, wanted[2] and ddx]


def is_differentiated(inputs: Sequence[Tensor | None]) -> bool:
    """Whether autograd must see what is done to these, in either mode."""
    return _private.in_forward_mode() or (
        torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)
    )
