"""faltung's convolution in PyTorch's own operators, for whatever knows only those.

PyTorch pads both ends of an axis alike. What one end needs beyond that is added to x by a copy, or,
if the convolution is transposed, cut from its result.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from faltung._geometry import Geometry, Pair


def conv(x: Tensor, w: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    stride, pairs, dilation, transposed, output_padding, groups = geometry
    padding, margins = _split(pairs)
    if transposed:
        function: Any = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[len(pairs) - 1]
        return _cut(
            function(x, w, bias, stride, padding, output_padding, groups, dilation), margins
        )
    function = (F.conv1d, F.conv2d, F.conv3d)[len(pairs) - 1]
    return function(_widen(x, margins), w, bias, stride, padding, dilation, groups)


def conv_backward(
    x: Tensor, w: Tensor, dy: Tensor, wanted: Sequence[bool], geometry: Geometry
) -> list[Tensor]:
    """Of dx, dw and db, those that are wanted."""
    padding, margins = _split(geometry.padding)
    if geometry.transposed:
        dy = _widen(dy, margins)
    else:
        x = _widen(x, margins)
    dx, dw, db = torch.ops.aten.convolution_backward(
        dy, x, w, [dy.shape[1]], *geometry._replace(padding=padding), wanted
    )
    if wanted[0] and not geometry.transposed:
        dx = _cut(dx, margins)
    return [gradient for gradient, want in zip((dx, dw, db), wanted, strict=True) if want]


def pad(x: Tensor, pairs: Sequence[Pair], mode: str) -> Tensor:
    """Nothing here branches on a size, so a trace of it holds for any length."""
    if mode == "zeros":
        return torch.constant_pad_nd(x, [count for pair in pairs[::-1] for count in pair])
    for axis, (before, after) in enumerate(pairs, 2):
        extent = x.shape[axis]
        positions = torch.arange(extent + before + after, device=x.device) - before
        last = torch.zeros_like(positions) + (extent - 1)
        if mode == "replicate":
            sources = torch.minimum(positions.clamp(min=0), last)
        elif mode == "circular":
            sources = positions % (last + 1)
        else:
            sources = last - (positions.abs() % (2 * last).clamp(min=1) - last).abs()
        x = x.index_select(axis, sources)
    return x


def _split(pairs: Sequence[Pair]) -> tuple[list[int], list[Pair]]:
    """What the two ends of each axis share, and what is left."""
    shared = [min(pair) for pair in pairs]
    return shared, [(a - both, b - both) for (a, b), both in zip(pairs, shared, strict=True)]


def _widen(tensor: Tensor, margins: Sequence[Pair]) -> Tensor:
    return pad(tensor, margins, "zeros") if any(a + b > 0 for a, b in margins) else tensor


def _cut(tensor: Tensor, margins: Sequence[Pair]) -> Tensor:
    if not any(a + b > 0 for a, b in margins):
        return tensor
    return tensor[(..., *(slice(a, -b if b else None) for a, b in margins))].clone()
