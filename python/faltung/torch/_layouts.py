"""Sizes and strides, and what PyTorch's operations make of them, without any tensor.

An axis of extent one may have any stride, so a layout can be dense in both orders. PyTorch then
tells the two apart by those strides, and so they are tracked too.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Layout(NamedTuple):
    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(tensor: Tensor) -> "Layout":
        return Layout(tuple(tensor.shape), tensor.stride())

    @staticmethod
    def dense(sizes: Sequence[int], last: bool = False) -> "Layout":
        """That of a new tensor, with its channels first or last."""
        return _packed(sizes, _inside_out(len(sizes), last))

    def is_dense(self, last: bool = False) -> bool:
        return self._is_like(Layout.dense(self.sizes, last))

    def suggests_last(self) -> bool:
        """Whether `suggest_memory_format` says channels-last: the strides grow in that order."""
        least = self.strides[1]
        if least == 0 or len(self.sizes) < 4:
            return False
        for axis in _inside_out(len(self.sizes), last=True):
            if self.strides[axis] < least or (axis == 0 and least == self.strides[1]):
                return False
            least = self.strides[axis] * self.sizes[axis]
        return True

    def contiguous(self, last: bool = False) -> "Layout":
        return self if self.is_dense(last) else Layout.dense(self.sizes, last)

    def to(self, last: bool) -> "Layout":
        return self if self.suggests_last() == last else Layout.dense(self.sizes, last)

    def resized(self, axis: int, size: int) -> "Layout":
        """The same strides, as `narrow` keeps them."""
        return Layout((*self.sizes[:axis], size, *self.sizes[axis + 1 :]), self.strides)

    def swapped(self) -> "Layout":
        """`transpose(0, 1)`."""
        return Layout(*((each[1], each[0], *each[2:]) for each in self))

    def with_row(self) -> "Layout":
        """`unsqueeze(2)`, by which a sequence becomes an image of one row."""
        (*outer, length), (*steps, step) = self
        return Layout((*outer, 1, length), (*steps, length * step, step))

    def without_row(self) -> "Layout":
        return Layout(*((*each[:2], each[3]) for each in self))

    def joined(self, axis: int, count: int) -> "Layout":
        """`torch.cat` of several like this."""
        sizes = self.resized(axis, self.sizes[axis] * count).sizes
        return Layout.dense(sizes, self.suggests_last())

    def plus(self, other: "Layout") -> "Layout":
        """That of a sum. Two axes are ordered by the first term that tells them apart."""
        if self.is_dense() and other.is_dense():
            return Layout.dense(self.sizes)
        if len(self.sizes) == 4 and self.is_dense(last=True) and other.is_dense(last=True):
            return Layout.dense(self.sizes, last=True)
        return self.like() if self == other else self._in_order_with(other)

    def like(self) -> "Layout":
        """`empty_like`."""
        by_stride = sorted(range(len(self.sizes)), key=self.strides.__getitem__)
        return self if self._is_like(_packed(self.sizes, by_stride)) else self._in_order_with(self)

    def _in_order_with(self, other: "Layout") -> "Layout":
        def compare(a: int, b: int) -> int:
            for strides in (self.strides, other.strides):
                if strides[a] and strides[b]:
                    if strides[a] != strides[b]:
                        return strides[a] - strides[b]
                    if self.sizes[a] > self.sizes[b]:
                        return 1
            return 0

        # This order is not total, so the result depends on sorting by insertion, as PyTorch does.
        axes = _inside_out(len(self.sizes), last=False)
        for moving in range(1, len(axes)):
            for place in reversed(range(moving)):
                order = compare(axes[place], axes[moving])
                if order < 0:
                    break
                if order > 0:
                    axes[place], axes[moving], moving = axes[moving], axes[place], place
        return _packed(self.sizes, axes)

    def _is_like(self, other: "Layout") -> bool:
        return all(size == 1 or a == b for size, a, b in zip(*self, other.strides, strict=True))


def _inside_out(rank: int, last: bool) -> list[int]:
    axes = range(rank)
    return ([0, *axes[2:], *axes[1:2]] if last else list(axes))[::-1]


def _packed(sizes: Sequence[int], inside_out: Sequence[int]) -> Layout:
    strides = [0] * len(sizes)
    step: Any = 1
    for axis in inside_out:
        strides[axis] = step
        step *= torch.sym_max(sizes[axis], 1)
    return Layout(tuple(sizes), tuple(strides))


def is_channels_last(tensor: Tensor) -> bool:
    return bool(tensor.stride(1) == 1 and math.prod(tensor.shape[2:]) > 1)


def layouts_like_inputs(
    x: Tensor, w: Tensor, y_sizes: Sequence[int], last: bool | None = None
) -> dict[str, Layout]:
    """Of the results of faltung's own operators. The sizes may be symbols."""
    return {
        "y": Layout.dense(y_sizes, is_channels_last(x) if last is None else last),
        "dx": Layout.dense(x.shape, is_channels_last(x)),
        "dw": Layout.dense(w.shape, is_channels_last(w)),
        "db": Layout.dense(y_sizes[1:2]),
    }
