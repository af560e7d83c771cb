"""faltung::conv and faltung::conv_backward, the operators behind `faltung.torch.conv`.

The derivative of each is made of the two again, which gives every order. Their geometry is that of
aten::convolution, except that padding holds two counts for each axis: before and after.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from faltung._operations import BACKWARD, FORWARD, Operation
from faltung.torch import _calls, _double_backward, _switch
from faltung.torch._layouts import Layout, layouts_like_inputs
from faltung.torch._prepare import prepare_native

_GEOMETRY = (
    "int[] stride, SymInt[] padding, int[] dilation, bool transposed, int[] output_padding, "
    "int groups"
)
_NO_GEOMETRY_GRADIENTS = (None,) * 6


@torch.library.custom_op(
    "faltung::conv",
    mutates_args=(),
    schema=f"(Tensor x, Tensor w, Tensor? bias, {_GEOMETRY}) -> Tensor",
)
def conv(x: Tensor, w: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    return _run(FORWARD, (x, w, bias), geometry, [True])[0]


@torch.library.custom_op(
    "faltung::conv_backward",
    mutates_args=(),
    schema=f"(Tensor x, Tensor w, Tensor dy, bool[] wanted, {_GEOMETRY}) -> Tensor[]",
)
def _conv_backward(
    x: Tensor, w: Tensor, dy: Tensor, wanted: list[bool], *geometry: Any
) -> list[Tensor]:
    """Of dx, dw and db, just those that are wanted: an operator cannot return None."""
    return _run(BACKWARD, (x, w, dy), geometry, wanted)


def _run(
    operation: Operation, inputs: tuple[Any, ...], geometry: Sequence[Any], wanted: Sequence[bool]
) -> list[Tensor]:
    stride, counts, *rest = geometry
    geometry = (stride, list(zip(counts[::2], counts[1::2], strict=True)), *rest)
    results = _calls.run(prepare_native, operation, inputs, geometry, wanted, _switch.policy())
    return [result for result in results or () if result is not None]


def _layouts(x: Tensor, w: Tensor, geometry: Sequence[Any]) -> dict[str, Layout]:
    """For torch.compile, whose sizes may be symbols that the library cannot take."""
    strides, counts, dilations, transposed, output_padding, groups = geometry
    y_sizes = [x.shape[0], w.shape[1] * groups if transposed else w.shape[0]]
    for axis, (stride, dilation) in enumerate(zip(strides, dilations, strict=True)):
        span = dilation * (w.shape[2 + axis] - 1) + 1
        extent, padding = x.shape[2 + axis], counts[2 * axis] + counts[2 * axis + 1]
        if transposed:
            y_sizes.append((extent - 1) * stride + span - padding + output_padding[axis])
        else:
            y_sizes.append((extent + padding - span) // stride + 1)
    return layouts_like_inputs(x, w, y_sizes)


@conv.register_fake
def _(x: Tensor, w: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    return x.new_empty_strided(*_layouts(x, w, geometry)["y"])


@_conv_backward.register_fake
def _(x: Tensor, w: Tensor, dy: Tensor, wanted: list[bool], *geometry: Any) -> list[Tensor]:
    layouts = _layouts(x, w, geometry)
    kinds = [kind for kind, want in zip(("x", "w", "bias"), wanted, strict=True) if want]
    return [x.new_empty_strided(*layouts[kind]) for kind in kinds]


def _spread(values: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    remaining = iter(values)
    return [next(remaining) if want else None for want in wanted]


def _gradients(
    x: Tensor, w: Tensor, dy: Tensor, wanted: list[bool], geometry: Sequence[Any]
) -> Any:
    return _spread(_conv_backward(x, w, dy, wanted, *geometry), wanted)


def _remember_conv(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    x, w, bias, *ctx.geometry = inputs
    ctx.has_bias = bias is not None
    ctx.save_for_backward(x, w)


def _derive_conv(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, w = ctx.saved_tensors
    wanted = [*ctx.needs_input_grad[:2], ctx.has_bias and ctx.needs_input_grad[2]]
    return *_gradients(x, w, dy, wanted, ctx.geometry), *_NO_GEOMETRY_GRADIENTS


def _remember_backward(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    x, w, dy, ctx.wanted, *ctx.geometry = inputs
    ctx.save_for_backward(x, w, dy)
    ctx.set_materialize_grads(False)


def _derive_backward(ctx: Any, arriving: list[Tensor]) -> tuple[Tensor | None, ...]:
    needs_x, needs_w, needs_dy = ctx.needs_input_grad[:3]
    ddy, dx, dw = _double_backward.from_first_order(
        lambda x, w, bias: conv(x, w, bias, *ctx.geometry),
        lambda x, w, dy, wanted: _gradients(x, w, dy, wanted, ctx.geometry),
        (*ctx.saved_tensors, *_spread(arriving, ctx.wanted)),
        (needs_dy, needs_x, needs_w),
    )
    return dx, dw, ddy, None, *_NO_GEOMETRY_GRADIENTS


conv.register_autograd(_derive_conv, setup_context=_remember_conv)
_conv_backward.register_autograd(_derive_backward, setup_context=_remember_backward)
