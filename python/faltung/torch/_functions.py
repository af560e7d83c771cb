"""Differentiable convolutions with the forms of padding that PyTorch lacks."""

import torch
from torch import Tensor

from faltung import _borders
from faltung._core import ArgumentError
from faltung._geometry import (
    Geometry,
    Padding,
    PerAxis,
    check_padding_mode,
    make_geometry,
    with_counts,
)
from faltung.torch import _custom_ops
from faltung.torch._layouts import is_channels_last


def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
) -> Tensor:
    """`faltung.conv` for autograd, to any order, and for autocast and torch.compile.

    The result is channels-last if x is. This runs through faltung whether or not the drop-in is on,
    under the drop-in's policy if it is.
    """
    geometry = make_geometry(
        w.shape, stride=stride, padding=padding, dilation=dilation, groups=groups
    )
    return _convolve(x, w, bias, geometry, padding_mode)


def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
) -> Tensor:
    """`faltung.conv_transpose`, in the same way as `faltung.torch.conv`."""
    geometry = make_geometry(
        w.shape,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        transposed=True,
        output_padding=output_padding,
    )
    return _convolve(x, w, bias, geometry, padding_mode)


def _convolve(x: Tensor, w: Tensor, bias: Tensor | None, geometry: Geometry, mode: str) -> Tensor:
    if x.dim() == w.dim() - 1:
        return _convolve(x.unsqueeze(0), w, bias, geometry, mode).squeeze(0)
    if x.dim() != w.dim():
        raise ArgumentError(
            f"x: expected {w.dim()} axes, as w has, or one fewer without a batch, got {x.dim()}"
        )
    x, w, bias = _autocast(x), _autocast(w), None if bias is None else _autocast(bias)

    mode = check_padding_mode(mode, geometry.transposed)
    stride, padding, *rest = with_counts(geometry, x.shape[2:], w.shape[2:])
    if mode == "zeros":
        counts = [count for pair in padding for count in pair]
    else:
        counts = [0, 0] * len(padding)
        if is_channels_last(x):
            x = _borders.pad(torch, x.movedim(1, -1), 1, padding, mode).contiguous().movedim(-1, 1)
        else:
            x = _borders.pad(torch, x, 2, padding, mode).contiguous()
    return _custom_ops.conv(x, w, bias, stride, counts, *rest)


def _autocast(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    if (
        device in ("cpu", "cuda")
        and torch.is_autocast_enabled(device)
        and tensor.dtype != torch.float64
    ):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor
