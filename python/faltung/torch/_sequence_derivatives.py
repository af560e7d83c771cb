"""The derivatives of the operators for sequences, in both modes, and their rules for vmap.

Without its activation, sequence_conv is linear in w, and in x and the history together. So each
derivative is made of the two operators again, which gives every order with no joined copy.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from faltung._activation import NONE
from faltung._geometry import output_sizes
from faltung.torch import _composite, _custom_ops, _private, _sequence_ops
from faltung.torch._custom_ops import in_pairs
from faltung.torch._derivatives import Gradients, Kernel, merge, register_rules, split, spread
from faltung.torch._double_backward import from_first_order, is_differentiated
from faltung.torch._layouts import is_channels_last
from faltung.torch._sequence_ops import is_causal_depthwise, sequence_conv, sequence_conv_backward

# For the segments, the activation and its slope, `last` or `wanted`, and the geometry.
_NO_OTHER_GRADIENTS = (None,) * 11


class _SequenceConv(Function):
    """Only `backward` takes an activation."""

    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        with _private.below_autograd():
            counted = _custom_ops.is_counting_flops()
            return (_sequence_ops.in_pytorch if counted else sequence_conv)(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.activation, ctx.geometry = inputs[5:7], inputs[8:]
        ctx.save_for_backward(*inputs[:5])
        ctx.save_for_forward(*inputs[:5])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> Gradients:
        if dy is None:
            return None, None, None, None, *_NO_OTHER_GRADIENTS
        x, w, *others = ctx.saved_tensors
        wanted = ctx.needs_input_grad[:4]
        gradients = _gradients((x, w, dy, *others), ctx.activation, wanted, ctx.geometry)
        return *gradients, *_NO_OTHER_GRADIENTS

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor | None:
        x, w, *others = ctx.saved_tensors
        # Only y's sizes matter, for when the bias alone has a tangent.
        y = x.new_empty(()).expand(output_sizes(x.shape, w.shape, in_pairs(ctx.geometry)))
        return _second_order((x, w, y, *others), tangents[:4], (True, False, False), ctx.geometry)[
            0
        ]

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[Tensor, int]:
        size = info.batch_size
        if size == 0 or axes[4] is not None:
            return torch.vmap(_sequence_ops.in_pytorch, tuple(axes))(*arguments), 0
        return split(sequence_conv(*_as_groups(arguments, axes, size, (1, 0, 0, 1))), size, 1), 1


class _SequenceConvBackward(Function):
    """Only `forward` takes an activation."""

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        with _private.below_autograd():
            counted = _custom_ops.is_counting_flops()
            operator = _sequence_ops.backward_in_pytorch if counted else sequence_conv_backward
            return tuple(operator(*arguments))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.wanted, ctx.geometry = inputs[8], inputs[9:]
        ctx.save_for_backward(*inputs[:6])
        ctx.save_for_forward(*inputs[:6])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *arriving: Tensor) -> Gradients:
        needs_x, needs_w, needs_dy, _, needs_history = ctx.needs_input_grad[:5]
        ddy, dx, dw, dhistory = _second_order(
            ctx.saved_tensors,
            spread(arriving, ctx.wanted),
            (needs_dy, needs_x or needs_history, needs_w),
            ctx.geometry,
        )
        return dx, dw, ddy, None, dhistory, *_NO_OTHER_GRADIENTS

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor, ...]:
        x, w, dy, bias, history, segments = inputs = ctx.saved_tensors
        x_dot, w_dot, dy_dot, _, history_dot = tangents[:5]
        _, dx, dw, dhistory = _second_order(
            inputs, (x_dot, w_dot, None, history_dot), (False, *ctx.wanted[:2]), ctx.geometry
        )
        terms: list[Any] = [(dx, dw, None, dhistory)]
        if dy_dot is not None:
            inputs = (x, w, dy_dot, bias, history, segments)
            terms.append(_gradients(inputs, NONE, ctx.wanted, ctx.geometry))
        return tuple(
            sum((term[i] for term in terms if term[i] is not None), dy.new_zeros(like.shape))
            for i, like in enumerate((x, w, bias, history))
            if ctx.wanted[i]
        )

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
        size = info.batch_size
        if size == 0 or axes[5] is not None:
            mapped = torch.vmap(_sequence_ops.backward_in_pytorch, tuple(axes))(*arguments)
            return tuple(mapped), (0,) * len(mapped)
        gradients = sequence_conv_backward(*_as_groups(arguments, axes, size, (1, 0, 1, 0, 1)))
        places = tuple(itertools.compress((1, 0, 0, 1), arguments[8]))
        return tuple(split(g, size, at) for g, at in zip(gradients, places, strict=True)), places


def _as_groups(
    arguments: Sequence[Any], axes: Sequence[Any], size: int, places: Sequence[int]
) -> list[Any]:
    """Turns the mapped axis into more groups, which lie along `places` in the leading tensors."""
    tensors = [
        None if tensor is None else merge(tensor, mapped, size, place)
        for tensor, mapped, place in zip(arguments, axes, places, strict=False)
    ]
    *others, groups, modes = arguments[len(places) :]
    return [*tensors, *others, groups * size, modes]


def _gradients(
    inputs: Sequence[Any], activation: Sequence[Any], wanted: Sequence[bool], geometry: Any
) -> Gradients:
    """dx, dw, db and dhistory, from the backward operator's six tensors."""
    wanted = [wanted[0] or wanted[3], *wanted[1:]]  # dhistory comes only with dx.
    return spread(sequence_conv_backward(*inputs, *activation, wanted, *geometry), wanted)


def _second_order(
    inputs: Sequence[Any], arriving: Sequence[Any], wanted: Sequence[bool], geometry: Any
) -> Gradients:
    """ddy, dx, dw and dhistory, from what arrives at dx, dw, db and dhistory.

    It is a plain convolution's double backward, in which x and its history are one pair.
    """
    x, w, dy, _, history, segments = inputs
    ddx, ddw, ddb, ddhistory = arriving

    def forward(pair: Any, w: Tensor, bias: Tensor | None) -> Tensor:
        last = is_channels_last(x)
        return sequence_conv(pair[0], w, bias, pair[1], segments, *NONE, last, *geometry)

    def backward(pair: Any, w: Tensor, dy: Tensor, wanted: list[bool]) -> Sequence[Any]:
        wanted = [*wanted, wanted[0] and history is not None]
        tensors = (pair[0], w, dy, None, pair[1], segments)
        dx, dw, _, dhistory = _gradients(tensors, NONE, wanted, geometry)
        return (dx, dhistory), dw

    if ddx is None and ddhistory is not None:
        ddx = torch.zeros_like(x)
    factors = ((x, history), w, dy, None if ddx is None else (ddx, ddhistory), ddw, ddb)
    results: Any = from_first_order(forward, backward, factors, wanted)
    dx, dhistory = results[1] or (None, None)
    return results[0], dx, results[2], dhistory


def _around_forward(kernel: Kernel) -> Kernel:
    """Leaves the activation to PyTorch's operators wherever the rules above cannot take it."""

    def call(*arguments: Any) -> Tensor:
        x, w, _, _, _, name, slope, _, *geometry = arguments
        is_transformed = _private.in_forward_mode() or _private.func_transforms()
        # Any layer but the causal filter would pay for a second forward pass in its backward one.
        if not is_transformed and (
            not is_differentiated(arguments[:4]) or is_causal_depthwise(x, w, in_pairs(geometry))
        ):
            return kernel(*arguments)
        return _composite.activate(kernel(*arguments[:5], *NONE, *arguments[7:]), name, slope)

    return call


def _around_backward(kernel: Kernel) -> Kernel:
    """Does the same for the activation's gradient."""

    def call(*arguments: Any) -> Any:
        x, w, dy, bias, history, segments, name, slope, wanted, *geometry = arguments
        if name == "none" or not (is_differentiated(arguments[:5]) or _private.func_transforms()):
            return kernel(*arguments)
        z = sequence_conv(x, w, bias, history, segments, *NONE, is_channels_last(x), *geometry)
        dz = _composite.activation_gradient(dy, z, name, slope)
        return kernel(x, w, dz, bias, history, segments, *NONE, wanted, *geometry)

    return call


def register() -> None:
    register_rules("sequence_conv", _SequenceConv, _sequence_ops.in_pytorch, 4, _around_forward)
    register_rules(
        "sequence_conv_backward",
        _SequenceConvBackward,
        _sequence_ops.backward_in_pytorch,
        5,
        _around_backward,
    )
