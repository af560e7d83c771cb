"""XLA's one convolution as one of faltung's three passes.

With stride s, input dilation L, filter dilation d and leading padding lo, XLA joins position i of
lhs, r of rhs and o of the result wherever

    i*L = o*s + r*d - lo

faltung's passes join x, w and y where

    x = y*stride + w*dilation - pad

So whichever of i, o and r has a factor of one can play x, and the other two play y and w. The
kernels expect small filters, and a batch that lies outermost.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

# A network's filters have no more, up to the 32x32 patches of a vision transformer.
_MOST_TAPS = 1024


class Layer(NamedTuple):
    """The layer to which a pass belongs.

    At a stride of one, JAX's gradient for x is a forward pass with the two channel counts swapped.
    """

    in_channels: int  # Of one group, as the next is.
    out_channels: int
    groups: int
    kernel: Sequence[int]
    stride: Sequence[int]
    dilation: Sequence[int]
    is_channels_last: bool


class Target(NamedTuple):
    """What runs the passes."""

    # From the layer, a description without dtype and policy, the result's shape and two operands.
    call: Callable[..., Array]
    # Whether the filter's axes must lie in the order of x's, as vendors' GPU kernels need them.
    needs_filter_like_x: bool


class Refused(Exception):  # noqa: N818
    """The convolution stays with XLA, for this reason."""


class _View(NamedTuple):
    """An array as one of faltung's tensors. One that is yet to be written has only a shape."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]  # Where its two leading axes lie, and then its spatial ones.
    array: Array | None = None

    @property
    def sizes(self) -> list[int]:
        return [self.shape[axis] for axis in self.axes]

    @property
    def extents(self) -> list[int]:
        return self.sizes[2:]

    def described(self, name: str) -> dict[str, Any]:
        strides = [math.prod(self.shape[axis + 1 :]) for axis in self.axes]
        return {"name": name, "sizes": self.sizes, "strides": strides}

    def swapped(self) -> "_View":
        return self._replace(axes=(self.axes[1], self.axes[0], *self.axes[2:]))

    def holding(self, array: Array) -> "_View":
        return _View(array.shape, self.axes, array)

    def in_order(self, axes: tuple[int, ...]) -> "_View":
        """The same tensor, or its shape, transposed so that its axes lie there."""
        shape = tuple(self.sizes[axes.index(place)] for place in range(len(axes)))
        array = None if self.array is None else jnp.moveaxis(self.array, self.axes, axes)
        return _View(shape, axes, array)

    def regrouped(self, groups: int) -> "_View":
        """Its shape with the groups moved from the first leading axis to the second."""
        shape, (first, second, *_) = list(self.shape), self.axes
        shape[first], shape[second] = shape[first] // groups, shape[second] * groups
        return _View(tuple(shape), self.axes)


class _Windows(NamedTuple):
    stride: Sequence[int]
    dilation: Sequence[int]
    pad: Sequence[int]  # It may be negative.
    groups: int


def convolve(
    target: Target, lhs: Array, rhs: Array, shape: tuple[int, ...], options: dict[str, Any]
) -> Array:
    """`options` are the parameters of `lax.conv_general_dilated_p`."""
    lhs_axes, rhs_axes, out_axes = map(tuple, options["dimension_numbers"])
    left, right = _View(lhs.shape, lhs_axes, lhs), _View(rhs.shape, rhs_axes, rhs)
    out = _View(shape, out_axes)
    stride, spacing, dilation = (
        [int(each) for each in options[name]]
        for name in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    pad = [int(before) for before, _ in options["padding"]]
    groups, batch_groups = int(options["feature_group_count"]), int(options["batch_group_count"])
    is_like_a_weight_pass = batch_groups > 1 or (groups == 1 and _writes_a_filter(left, right, out))

    if max(spacing) == 1 and is_like_a_weight_pass:
        windows = _Windows(dilation, stride, pad, batch_groups)
        return _run(target, windows, left.swapped(), out.swapped(), right.swapped())
    if max(spacing) == 1:
        return _run(target, _Windows(stride, dilation, pad, groups), left, right, out)

    # In the other two cases, the index that plays w runs backwards.
    if max(dilation) == 1 and (is_like_a_weight_pass or (groups == 1 and max(stride) > 1)):
        windows = _Windows(spacing, stride, _reversed(pad, out, stride), batch_groups)
        w = out.swapped().regrouped(batch_groups).swapped()
        w = w.holding(_run(target, windows, right.swapped(), w, left.swapped()))
        return _flipped_and_regrouped(w, batch_groups)
    if max(stride) == 1 and batch_groups == 1:
        windows = _Windows(spacing, dilation, _reversed(pad, right, dilation), groups)
        w = right.holding(_flipped_and_regrouped(right, groups)).swapped()
        return _run(target, windows, out, w, left)
    raise Refused("its input is dilated, and neither its filter nor its result is dense")


def _writes_a_filter(left: _View, right: _View, out: _View) -> bool:
    """Whether the result is better taken for w than the right operand is."""
    taps, outputs = math.prod(right.extents), math.prod(out.extents)
    if max(taps, outputs) > _MOST_TAPS:
        return taps > outputs
    # A patch may well be larger than the grid of patches. But a filter's gradient sums over the
    # batch, which is outermost.
    return left.axes[1] == right.axes[1] == 0


def _reversed(pad: Sequence[int], w: _View, dilation: Sequence[int]) -> list[int]:
    return [(taps - 1) * d - lo for taps, d, lo in zip(w.extents, dilation, pad, strict=True)]


def _flipped_and_regrouped(view: _View, groups: int) -> Array:
    assert view.array is not None
    (first, second, *spatial), shape = view.axes, view.shape
    split = lax.rev(view.array, spatial).reshape(*shape[:first], groups, -1, *shape[first + 1 :])
    return jnp.moveaxis(split, first, second).reshape(view.regrouped(groups).shape)


def _run(target: Target, windows: _Windows, x: _View, w: _View, y: _View) -> Array:
    """Writes the one that has no array."""
    rank, groups = len(x.shape), windows.groups
    last = x.axes[1] == rank - 1
    channels = (w.sizes[1], w.sizes[0] // groups)
    layer = Layer(*channels, groups, w.extents, windows.stride, windows.dilation, last)
    call = functools.partial(target.call, layer)
    if not target.needs_filter_like_x:
        return _run_as_it_lies(call, windows, x, w, y)
    # XLA can fuse this copy with the cast or the flip that a filter often goes through anyway.
    like_x = w.in_order((0, rank - 1, *range(1, rank - 1)) if last else tuple(range(rank)))
    result = _run_as_it_lies(call, windows, x, like_x, y)
    return jnp.moveaxis(result, like_x.axes, w.axes) if w.array is None else result


def _run_as_it_lies(
    call: Callable[..., Array], windows: _Windows, x: _View, w: _View, y: _View
) -> Array:
    padding, unread = [], [(0, 0)] * len(x.shape)
    axes = zip(x.axes[2:], x.extents, w.extents, y.extents, *windows[:3], strict=True)
    for axis, extent, taps, count, stride, dilation, before in axes:
        after = (count - 1) * stride + (taps - 1) * dilation + 1 - before - extent
        padding.append((max(before, 0), max(after, 0)))
        # faltung has no negative padding, but a remainder of less than a stride needs none.
        unread[axis] = (max(-before, 0), -after if after <= -stride else 0)
    shape = tuple(size - sum(ends) for size, ends in zip(x.shape, unread, strict=True))
    if min(shape) < 1:
        raise Refused("its windows meet only padding")
    if x.array is not None:
        x = x.holding(_padded(x.array, [(-before, -after) for before, after in unread]))

    if y.array is None:
        operation, tensors = "forward", {"x": x, "w": w, "y": y}
    elif w.array is None:
        operation, tensors = "backward", {"x": x, "dy": y, "dw": w}
    else:
        operation, tensors = "backward", {"w": w, "dy": y, "dx": x._replace(shape=shape)}
    description = {
        "operation": operation,
        "tensors": [view.described(name) for name, view in tensors.items()],
        "stride": windows.stride,
        "padding": padding,
        "dilation": windows.dilation,
        "output_padding": [0],
        "groups": windows.groups,
        "transposed": False,
    }
    first, second, written = tensors.values()
    result = call(description, written.shape, first.array, second.array)
    return _padded(result, unread) if x.array is None else result


def _padded(array: Array, counts: Sequence[tuple[int, int]]) -> Array:
    if not any(map(any, counts)):
        return array
    return lax.pad(array, jnp.zeros((), array.dtype), [(*ends, 0) for ends in counts])
