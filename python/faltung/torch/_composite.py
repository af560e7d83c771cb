"""faltung's convolution in PyTorch's own operators, for whatever knows only those.

PyTorch pads both ends of an axis alike. What one end needs beyond that is added to x by a copy, or,
if the convolution is transposed, cut from its result. Padding other than zeros is all in the copy.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from faltung._geometry import CIRCULAR, REPLICATE, ZEROS, Geometry, Pair


def conv(x: Tensor, w: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    stride, pairs, dilation, transposed, output_padding, groups, modes = geometry
    padding, margins = _split(geometry)
    if transposed:
        function: Any = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[len(pairs) - 1]
        return _cut(
            function(x, w, bias, stride, padding, output_padding, groups, dilation), margins
        )
    function = (F.conv1d, F.conv2d, F.conv3d)[len(pairs) - 1]
    return function(_widen(x, margins, modes), w, bias, stride, padding, dilation, groups)


def conv_backward(
    x: Tensor, w: Tensor, dy: Tensor, wanted: Sequence[bool], geometry: Geometry
) -> list[Tensor]:
    """Of dx, dw and db, those that are wanted."""
    (padding, margins), modes = _split(geometry), geometry.padding_mode
    if geometry.transposed:
        dy = _widen(dy, margins, modes)
    else:
        x = _widen(x, margins, modes)
    dx, dw, db = torch.ops.aten.convolution_backward(
        dy, x, w, [dy.shape[1]], *geometry._replace(padding=padding)[:-1], wanted
    )
    if wanted[0] and not geometry.transposed:
        dx = _fold(dx, margins, modes)
    return [gradient for gradient, want in zip((dx, dw, db), wanted, strict=True) if want]


def activate(z: Tensor, name: str, slope: float) -> Tensor:
    if name == "leaky_relu":
        return F.leaky_relu(z, slope)
    return z if name == "none" else getattr(F, name)(z)


def activation_gradient(dy: Tensor, z: Tensor, name: str, slope: float) -> Tensor:
    aten = torch.ops.aten
    if name == "relu":
        return aten.threshold_backward(dy, z, 0)
    if name == "relu6":
        return aten.hardtanh_backward(dy, z, 0, 6)
    if name == "leaky_relu":
        return aten.leaky_relu_backward(dy, z, slope, False)
    if name == "silu":  # PyTorch's operator for this has no derivative.
        gate = z.sigmoid()
        return dy * gate * (1 + z * (1 - gate))
    return dy if name == "none" else getattr(aten, f"{name}_backward")(dy, z)


def pad(x: Tensor, pairs: Sequence[Pair], modes: Sequence[int]) -> Tensor:
    """Nothing here branches on a size, so a trace of it holds for any length."""
    for axis, (pair, mode) in enumerate(zip(pairs, modes, strict=True), 2):
        if mode != ZEROS:
            x = x.index_select(axis, _sources(x.shape[axis], pair, mode, x.device))
    counts = [count for pair in _of_zeros(pairs, modes)[::-1] for count in pair]
    return torch.constant_pad_nd(x, counts) if ZEROS in modes else x


def _fold(gradient: Tensor, pairs: Sequence[Pair], modes: Sequence[int]) -> Tensor:
    """The gradient of `pad`'s input from that of its result."""
    for axis, (pair, mode) in enumerate(zip(pairs, modes, strict=True), 2):
        if mode != ZEROS:
            extent = gradient.shape[axis] - sum(pair)
            total = torch.zeros_like(gradient.narrow(axis, 0, extent))
            gradient = total.index_add(axis, _sources(extent, pair, mode, total.device), gradient)
    return _cut(gradient, _of_zeros(pairs, modes))


def _sources(extent: int, pair: Pair, mode: int, device: torch.device) -> Tensor:
    """For each position of a padded axis, the one whose value it has."""
    positions = torch.arange(extent + pair[0] + pair[1], device=device) - pair[0]
    last = torch.zeros_like(positions) + (extent - 1)
    if mode == REPLICATE:
        return torch.minimum(positions.clamp(min=0), last)
    if mode == CIRCULAR:
        return positions % (last + 1)
    return last - (positions.abs() % (2 * last).clamp(min=1) - last).abs()


def _of_zeros(pairs: Sequence[Pair], modes: Sequence[int]) -> list[Pair]:
    return [pair if mode == ZEROS else (0, 0) for pair, mode in zip(pairs, modes, strict=True)]


def _split(geometry: Geometry) -> tuple[list[int], list[Pair]]:
    """The zeros that the two ends of each axis share, and what is left."""
    pairs = geometry.padding
    shared = [min(pair) for pair in _of_zeros(pairs, geometry.padding_mode)]
    return shared, [(a - both, b - both) for (a, b), both in zip(pairs, shared, strict=True)]


def _widen(tensor: Tensor, margins: Sequence[Pair], modes: Sequence[int]) -> Tensor:
    return pad(tensor, margins, modes) if any(a + b > 0 for a, b in margins) else tensor


def _cut(tensor: Tensor, margins: Sequence[Pair]) -> Tensor:
    if not any(a + b > 0 for a, b in margins):
        return tensor
    return tensor[(..., *(slice(a, -b if b else None) for a, b in margins))].clone()
