"""The sizes and strides of results, for each of x, w, y and the bias."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

Layout = tuple[tuple[int, ...], tuple[int, ...]]  # Sizes and strides.


def layouts_like_pytorch(
    x: Tensor, w: Tensor, bias: Tensor | None, y_sizes: Sequence[int], geometry: Sequence[Any]
) -> dict[str, Layout]:
    """Those that PyTorch's own results would have. Models and torch.compile rely on them."""
    last = _pytorch_picks_channels_last(x, w, bias, geometry)
    sizes = {"x": x.shape, "w": w.shape, "y": y_sizes, "bias": y_sizes[1:2]}
    layouts = {kind: _dense(each, last) for kind, each in sizes.items()}
    if last and x.is_cuda and _stays_channels_first(x):
        layouts["w"] = _dense(w.shape, False)  # Its cuDNN path goes by x alone for this gradient.
    return layouts


def layouts_like_inputs(x: Tensor, w: Tensor, y_sizes: Sequence[int]) -> dict[str, Layout]:
    return {
        "x": _dense(x.shape, is_channels_last(x)),
        "w": _dense(w.shape, is_channels_last(w)),
        "y": _dense(y_sizes, is_channels_last(x)),
        "bias": _dense(y_sizes[1:2], False),
    }


def is_channels_last(tensor: Tensor) -> bool:
    return bool(tensor.stride(1) == 1 and math.prod(tensor.shape[2:]) > 1)


def _dense(sizes: Sequence[int], channels_last: bool) -> Layout:
    axes = range(len(sizes))
    strides = [0] * len(sizes)
    step: Any = 1
    for axis in reversed([0, *axes[2:], *axes[1:2]] if channels_last else axes):
        strides[axis] = step
        step *= torch.sym_max(sizes[axis], 1)
    return tuple(sizes), tuple(strides)


def _stays_channels_first(x: Tensor) -> bool:
    """Whether x lies in both orders, as with one channel, and its strides tell of the first."""
    in_both = x.is_contiguous() and x.movedim(1, -1).is_contiguous()
    return bool(in_both and suggest_memory_format(x) == torch.contiguous_format)


def _pytorch_picks_channels_last(
    x: Tensor, w: Tensor, bias: Tensor | None, geometry: Sequence[Any]
) -> bool:
    """The answer depends on the backend that PyTorch would pick, so this asks its own selection."""
    if x.dim() == 3 and not x.is_contiguous():
        x = x.new_empty(x.shape)  # PyTorch runs a sequence as a channels-first image of one row.
    backend = torch._C._select_conv_backend(x, w, bias, *geometry)
    if x.dim() == 3:
        x, w = x.unsqueeze(2), w.unsqueeze(2)
    memory_format = torch._C._conv_determine_backend_memory_format(x, w, backend)
    return bool(memory_format != torch.contiguous_format)
