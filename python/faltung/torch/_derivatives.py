"""The derivatives of faltung's operators, in both modes, and their rules for vmap.

Each is made of conv and conv_backward again, which gives every order.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from faltung._activation import NONE, has_slope_in_result
from faltung._geometry import output_sizes
from faltung.torch import _composite, _custom_ops, _double_backward, _kernels, _private
from faltung.torch._custom_ops import conv, conv_backward, fused_conv, in_pairs
from faltung.torch._sequence_ops import is_causal_depthwise, sequence_conv

Gradients = tuple[Tensor | None, ...]
Kernel = Callable[..., Any]

_NO_GEOMETRY_GRADIENTS = (None,) * 7


class _Conv(Function):
    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        with _private.below_autograd():
            counted = _custom_ops.is_counting_flops()
            return (_custom_ops.conv_in_pytorch if counted else conv)(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        x, w, bias, *ctx.geometry = inputs
        ctx.has_bias = bias is not None
        ctx.save_for_backward(x, w)
        ctx.save_for_forward(x, w)
        ctx.set_materialize_grads(False)  # A product with zeros would cost time, and make Inf NaN.

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> Gradients:
        if dy is None:
            return None, None, None, *_NO_GEOMETRY_GRADIENTS
        x, w = ctx.saved_tensors
        wanted = [*ctx.needs_input_grad[:2], ctx.has_bias and ctx.needs_input_grad[2]]
        return *_gradients(x, w, dy, wanted, ctx.geometry), *_NO_GEOMETRY_GRADIENTS

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor | None:
        x, w = ctx.saved_tensors
        # Only y's sizes matter, for when the bias alone has a tangent.
        y = x.new_empty(()).expand(output_sizes(x.shape, w.shape, in_pairs(ctx.geometry)))
        return _second_order((x, w, y, *tangents[:3]), (True, False, False), ctx.geometry)[0]

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[Tensor, int]:
        x, w, bias, *geometry, groups, modes = arguments
        size = info.batch_size
        if size == 0:
            return torch.vmap(_custom_ops.conv_in_pytorch, tuple(axes))(*arguments), 0
        if axes[1] is None and axes[2] is None:
            y = conv(merge(x, axes[0], size, 0), w, bias, *geometry, groups, modes)
            return split(y, size, 0), 0
        x, w = merge(x, axes[0], size, 1), merge(w, axes[1], size, 0)
        bias = None if bias is None else merge(bias, axes[2], size, 0)
        return split(conv(x, w, bias, *geometry, groups * size, modes), size, 1), 1


class _ConvBackward(Function):
    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        with _private.below_autograd():
            counted = _custom_ops.is_counting_flops()
            operator = _custom_ops.conv_backward_in_pytorch if counted else conv_backward
            return tuple(operator(*arguments))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        x, w, dy, ctx.wanted, *ctx.geometry = inputs
        ctx.save_for_backward(x, w, dy)
        ctx.save_for_forward(x, w, dy)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *arriving: Tensor) -> Gradients:
        needs_x, needs_w, needs_dy = ctx.needs_input_grad[:3]
        inputs = (*ctx.saved_tensors, *spread(arriving, ctx.wanted))
        ddy, dx, dw = _second_order(inputs, (needs_dy, needs_x, needs_w), ctx.geometry)
        return dx, dw, ddy, None, *_NO_GEOMETRY_GRADIENTS

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor, ...]:
        x, w, dy = ctx.saved_tensors
        x_dot, w_dot, dy_dot = tangents[:3]
        inputs, wanted = (x, w, dy, x_dot, w_dot, None), ctx.wanted
        terms: list[Any] = [(*_second_order(inputs, (False, *wanted[:2]), ctx.geometry)[1:], None)]
        if dy_dot is not None:
            terms.append(_gradients(x, w, dy_dot, wanted, ctx.geometry))
        sizes = (x.shape, w.shape, dy.shape[1:2])
        return tuple(
            sum((term[i] for term in terms if term[i] is not None), dy.new_zeros(sizes[i]))
            for i in range(3)
            if wanted[i]
        )

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
        x, w, dy, wanted, *geometry, groups, modes = arguments
        size = info.batch_size
        if size == 0:
            empty = torch.vmap(_custom_ops.conv_backward_in_pytorch, tuple(axes))(*arguments)
            return tuple(empty), (0,) * len(empty)
        x, dy = merge(x, axes[0], size, 1), merge(dy, axes[2], size, 1)
        w = merge(w, axes[1], size, 0)
        gradients = conv_backward(x, w, dy, wanted, *geometry, groups * size, modes)
        places = tuple(itertools.compress((1, 0, 0), wanted))
        return tuple(split(g, size, at) for g, at in zip(gradients, places, strict=True)), places


class _FusedConv(Function):
    """For an activation whose slope can be read from its result."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        x, w, bias, residual, name, slope, _, *ctx.geometry = arguments
        with _private.below_autograd():
            y = fused_conv(*arguments)
        ctx.activation = name, slope
        ctx.wanted = [each is not None and each.requires_grad for each in (x, w, bias, residual)]
        ctx.save_for_backward(x, w, None if name == "none" else y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        x, w, y = ctx.saved_tensors
        dz = _composite.activation_gradient(dy, y, *ctx.activation)
        wanted = ctx.wanted[:3]
        gradients = _gradients(x, w, dz, wanted, ctx.geometry) if any(wanted) else (None,) * 3
        return *gradients, dz if ctx.wanted[3] else None, None, None, None, *_NO_GEOMETRY_GRADIENTS


def _fused_under_autograd(*arguments: Any) -> Tensor:
    name, slope = arguments[4:6]
    if _private.in_forward_mode() or _custom_ops.is_counting_flops():
        return _custom_ops.fused_conv_apart(conv, *arguments)
    if not _double_backward.is_differentiated(arguments[:4]):
        with _private.below_autograd():
            return fused_conv(*arguments)
    if has_slope_in_result(name, slope):
        return _FusedConv.apply(*arguments)  # type: ignore[no-untyped-call]
    x, w, bias, residual = arguments[:4]
    if residual is None and is_causal_depthwise(x, w, in_pairs(arguments[7:])):
        return sequence_conv(x, w, bias, None, None, *arguments[4:])
    z = _FusedConv.apply(*arguments[:4], *NONE, *arguments[6:])  # type: ignore[no-untyped-call]
    return _composite.activate(z, name, slope)


def merge(tensor: Tensor, mapped: int | None, size: int, axis: int) -> Tensor:
    """Makes the mapped axis the outer part of another: more samples, or more groups."""
    if mapped is None:
        tensor, mapped = tensor.expand(size, *tensor.shape), 0
    return tensor.movedim(mapped, axis).flatten(axis, axis + 1)


def split(tensor: Tensor, size: int, axis: int) -> Tensor:
    return tensor.unflatten(axis, (size, tensor.shape[axis] // size))


def spread(values: Sequence[Tensor], wanted: Sequence[bool]) -> Gradients:
    remaining = iter(values)
    return tuple(next(remaining) if want else None for want in wanted)


def _gradients(
    x: Tensor, w: Tensor, dy: Tensor, wanted: list[bool], geometry: Sequence[Any]
) -> Gradients:
    return spread(conv_backward(x, w, dy, wanted, *geometry), wanted)


def _second_order(
    inputs: Sequence[Any], wanted: Sequence[bool], geometry: Sequence[Any]
) -> Gradients:
    return _double_backward.from_first_order(
        lambda x, w, bias: conv(x, w, bias, *geometry),
        lambda x, w, dy, wanted: _gradients(x, w, dy, wanted, geometry),
        inputs,
        wanted,
    )


def register_rules(
    name: str,
    function: Any,
    in_pytorch: Kernel,
    differentiable: int = 3,
    around: Callable[[Kernel], Kernel] = lambda kernel: kernel,
) -> None:
    """Gives an operator a Function's derivatives, for its first `differentiable` arguments.

    `around` may wrap the kernels that apply the Function.
    """

    def forward(ctx: Any, *arguments: Any) -> Any:
        function.setup_context(ctx, arguments, None)
        return function.forward(*arguments)

    # torch.func needs a `setup_context`. Elsewhere that only makes each call inspect a signature.
    methods = {"forward": forward, "backward": function.backward, "jvp": function.jvp}
    quick: Any = type(
        function.__name__, (Function,), {n: staticmethod(f) for n, f in methods.items()}
    )
    _kernels.make_exit_safe(quick)

    def under_autograd(*arguments: Any) -> Any:
        if _double_backward.is_differentiated(arguments[:differentiable]):
            return quick.apply(*arguments)
        return function.forward(*arguments)

    def under_transforms(*arguments: Any) -> Any:
        # PyTorch cannot functionalize a Function, nor take the tangent of its tangent.
        transforms = [_private.transform_of(each).name for each in _private.func_transforms()]
        if "Functionalize" in transforms or transforms.count("Jvp") > 1:
            return in_pytorch(*arguments)
        return function.apply(*arguments)

    library = _custom_ops.library
    _kernels.register(library, name, "Autograd", around(under_autograd))
    _kernels.register(library, name, "FuncTorchDynamicLayerFrontMode", around(under_transforms))
    # This is the older vmap, behind `is_grads_batched` and `vectorize=True`.
    _kernels.register(library, name, "Batched", in_pytorch)


def register() -> None:
    register_rules("conv", _Conv, _custom_ops.conv_in_pytorch)
    register_rules("conv_backward", _ConvBackward, _custom_ops.conv_backward_in_pytorch)
    _kernels.make_exit_safe(_FusedConv)
    _kernels.register(_custom_ops.library, "fused_conv", "Autograd", _fused_under_autograd)

    def apart(*arguments: Any) -> Tensor:
        return _custom_ops.fused_conv_apart(conv, *arguments)

    for key in ("FuncTorchDynamicLayerFrontMode", "Batched"):
        _kernels.register(_custom_ops.library, "fused_conv", key, apart)
