"""With both graphs in one: moving a norm's work on each element into the convolution after it.

    forward     statistics -> y = activation(norm(x)) -> convolution
    backward    sums and dx <- y's gradient <- the convolution's data pass

The data pass can go back through the activation and add up the norm's sums, which saves a pass over
the tensor. If the other two passes take the prologue as well, y is never written, and two more are
saved. That has to be settled here, before it is decided what the forward graph keeps.
"""

import math
import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from faltung._activation import NONE, Named
from faltung._geometry import ZEROS, Geometry
from faltung.torch._custom_ops import in_pairs
from faltung.torch._fusion import layer_ops, layouts, nodes, norm_ops
from faltung.torch._fusion.layer_backward import Backward
from faltung.torch._fusion.nodes import value_of
from faltung.torch._layouts import is_channels_last

# The sums lose the digits of a mean that is far from zero, but never those that these have.
DTYPES = (torch.bfloat16, torch.float16)
# A smaller tensor stays in the cache, and a pass over it costs less than the launches in its place.
LEAST_BYTES = 12e6
# Tiles overlap, so a larger window repeats the prologue too often.
_MOST_TAPS = 9
# Multiply-adds for each element of x, up to which a dense layer's kernel has time for a prologue.
_MOST_PRODUCTS = 600
_MOST_DEPTHWISE_TAPS = 25
_SMOOTH = ("silu", "gelu")

aten = torch.ops.aten


def move_into_convolutions(graph: fx.Graph, may_turn: bool) -> None:
    turns_last = may_turn and layouts.will_turn_last(graph)
    for norm in graph.find_nodes(op="call_function", target=norm_ops.norm):
        y = nodes.results_of(norm).get(0)
        is_plain = norm.args[1] is None and norm.args[norm_ops.APPLY]
        if y is not None and is_plain and is_worth_it(norm.args[0], turns_last):
            _fuse(norm, y)


def is_worth_it(node: Any, turns_last: bool) -> bool:
    x = value_of(node)
    return (
        x is not None
        and x.device.type in layouts.DEVICES
        and x.dtype in DTYPES
        and not statically_known_true(x.numel() * x.element_size() < LEAST_BYTES)
        and (turns_last or is_channels_last(x))
    )


def has_fused_kernels(weight: fx.Node, options: tuple[Any, ...]) -> bool:
    """Those of cuda.depthwise_pixels, or of cuda.wgmma."""
    w, geometry = weight.meta["val"], in_pairs(options)
    if geometry.transposed or nodes.has_symbols(w) or set(geometry.padding_mode) != {ZEROS}:
        return False
    if geometry.groups > 1:
        return w.shape[1] == 1 and math.prod(w.shape[2:]) <= _MOST_DEPTHWISE_TAPS
    is_wide = all(count >= 16 and count % 8 == 0 for count in w.shape[:2])
    return is_wide and (not w.is_cuda or torch.cuda.get_device_capability(w.device) == (9, 0))


def _has_time_for(activation: Named, w: Tensor, geometry: Geometry) -> bool:
    """Whether the prologue costs the forward and the weight pass less than it saves."""
    is_strided, is_small = max(geometry.stride) > 1, math.prod(w.shape[2:]) <= _MOST_TAPS
    if geometry.groups > 1:
        return is_small or is_strided
    is_light = activation[0] not in _SMOOTH and w.numel() / w.shape[1] <= _MOST_PRODUCTS
    return is_small and is_light and not is_strided


def _fuse(norm: fx.Node, y: fx.Node) -> None:
    layer, *later = sorted(y.users)
    if layer.target not in layouts.LAYERS or layer.args[0] is not y or layer.args.count(y) > 1:
        return
    arguments = layouts.as_fused(layer)
    if not has_fused_kernels(arguments[1], arguments[layouts.LAST + 1 :]):
        return
    w, geometry = arguments[1].meta["val"], in_pairs(arguments[layouts.LAST + 1 :])
    backward = Backward.of(later[0]) if len(later) == 1 else None
    norm_backward = backward and _norm_behind(backward, norm)
    if later and not norm_backward:
        return

    activation: Any = norm.args[norm_ops.ACTIVATION : norm_ops.APPLY]
    is_whole = _has_time_for(activation, w, geometry)
    if not is_whole and not backward:
        return
    with layer.graph.inserting_before(layer):
        prologue = (_affine_of(norm, w.shape[1] * geometry.groups), *activation)
    if backward and norm_backward:
        *_, sums = backward.take_prologue(norm.args[0], prologue, is_whole)
        norm_backward.update_arg(norm_ops.SUMS, sums)
        name, slope = NONE
        norm_backward.update_arg(norm_ops.ACTIVATION, name)
        norm_backward.update_arg(norm_ops.ACTIVATION + 1, slope)
    if is_whole:
        _rewrite_forward(norm, y, layer, (*arguments[1:], *prologue))


def _norm_behind(backward: Backward, norm: fx.Node) -> fx.Node | None:
    """The norm's backward pass, if it alone reads the layer's dx and wants one itself."""
    dx, y = backward.gradients[0], nodes.results_of(norm)[0]
    if dx is None or len(dx.users) != 1 or backward.x is not y:
        return None
    (user,) = dx.users
    if user.target is not norm_ops.norm_backward or user.args[:4] != norm.args[:4]:
        return None
    wanted: Any = user.args[-1]
    return user if wanted[0] and user.args[norm_ops.DY] is dx else None


def _affine_of(norm: fx.Node, channels: int) -> fx.Node:
    """The scale and the shift for each channel, or each sample and channel."""
    (weight, bias), results = norm.args[2:4], nodes.results_of(norm)
    groups: Any = norm.args[norm_ops.GROUPS] or channels

    def call(target: Any, *arguments: Any) -> fx.Node:
        return nodes.call(norm, target, *arguments)

    mean, invstd = (
        call(aten.unsqueeze.default, results.get(i) or call(operator.getitem, norm, i), -1)
        for i in (1, 2)
    )
    rank = mean.meta["val"].dim()
    scale = call(aten.expand.default, invstd, [*[-1] * (rank - 1), channels // groups])
    if weight is not None:
        scale = call(aten.mul.Tensor, scale, call(aten.view.default, weight, [groups, -1]))
    shift = call(aten.neg.default, call(aten.mul.Tensor, mean, scale))
    if bias is not None:
        shift = call(aten.add.Tensor, shift, call(aten.view.default, bias, [groups, -1]))
    both = call(aten.cat.default, [scale, shift])
    return call(aten.view.default, both, [2, *[-1] * (rank - 2), channels])


def _rewrite_forward(norm: fx.Node, y: fx.Node, layer: fx.Node, rest: tuple[Any, ...]) -> None:
    with layer.graph.inserting_before(layer):
        layer.replace_all_uses_with(nodes.call(layer, layer_ops.prologue_conv, norm.args[0], *rest))
    for old in (layer, y):
        old.graph.erase_node(old)
    bare = (norm.args[0], None, None, None, *norm.args[norm_ops.STATISTICS : norm_ops.ACTIVATION])
    with norm.graph.inserting_before(norm):
        norm.replace_all_uses_with(nodes.call(norm, norm_ops.norm, *bare, *NONE, False, None))
    norm.graph.erase_node(norm)
