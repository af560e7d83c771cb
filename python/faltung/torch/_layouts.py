"""The strides that PyTorch's own results would have. Models and torch.compile rely on them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Layout = tuple[tuple[int, ...], tuple[int, ...]]  # Sizes and strides.


def result_layouts(
    x: Tensor, w: Tensor, bias: Tensor | None, y_sizes: Sequence[int], geometry: Sequence[Any]
) -> dict[str, Layout]:
    """The layout of every result that any operation has, by its name."""
    last = _is_channels_last(x, w, bias, geometry)
    y = dense_layout(y_sizes, last)
    return {
        "y": y,
        "ddy": y,
        "dx": dense_layout(x.shape, last),
        "dw": dense_layout(w.shape, last),
        "db": ((y_sizes[1],), (1,)),
    }


def dense_layout(sizes: Sequence[int], channels_last: bool) -> Layout:
    axes = range(len(sizes))
    strides = [0] * len(sizes)
    step = 1
    for axis in reversed([0, *axes[2:], 1] if channels_last else axes):
        strides[axis] = step
        step *= max(sizes[axis], 1)
    return tuple(sizes), tuple(strides)


def _is_channels_last(x: Tensor, w: Tensor, bias: Tensor | None, geometry: Sequence[Any]) -> bool:
    """The answer depends on the backend that PyTorch would pick, so this asks its own selection."""
    if x.dim() == 3 and not x.is_contiguous():
        x = x.new_empty(x.shape)  # PyTorch runs a sequence as a channels-first image of one row.
    backend = torch._C._select_conv_backend(x, w, bias, *geometry)
    if x.dim() == 3:
        x, w = x.unsqueeze(2), w.unsqueeze(2)
    memory_format = torch._C._conv_determine_backend_memory_format(x, w, backend)
    return bool(memory_format != torch.contiguous_format)
