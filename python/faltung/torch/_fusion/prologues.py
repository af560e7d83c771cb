"""With both graphs in one: moving a norm's work on each element into the convolution after it.

    forward     statistics -> y = activation(norm(x)) -> convolution
    backward    sums and dx <- y's gradient <- the convolution's data pass

The data pass can go back through the activation and add up the norm's sums, which saves a pass over
the tensor. If the other two passes take the prologue as well, y is never written, and two more are
saved. That has to be settled here, before it is decided what the forward graph keeps.
"""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from faltung._activation import NONE, Named
from faltung._geometry import ZEROS, Geometry
from faltung.torch._custom_ops import conv_backward, in_pairs
from faltung.torch._fusion import layer_ops, layouts, nodes, norm_ops
from faltung.torch._fusion.nodes import value_of
from faltung.torch._layouts import is_channels_last

# The sums lose the digits of a mean that is far from zero, but never those that these have.
DTYPES = (torch.bfloat16, torch.float16)
# A smaller tensor stays in the cache, and a pass over it costs less than the launches in its place.
LEAST_BYTES = 12e6
# Multiply-adds for each element of x, up to which a dense layer's kernel has time for a prologue.
_MOST_PRODUCTS = 600
_MOST_DEPTHWISE_TAPS = 25
_SMOOTH = ("silu", "gelu")

aten = torch.ops.aten


class _Backward(NamedTuple):
    """A layer's backward pass, in either spelling."""

    node: fx.Node
    x_w_dy: tuple[Any, ...]
    gradients: list[fx.Node | None]  # dx, dw and db, as far as they are used.

    @classmethod
    def of(cls, node: fx.Node) -> "_Backward | None":
        if node.target is aten.convolution_backward.default:
            (dy, x, w, *_), results = node.args, nodes.results_of(node)
            return cls(node, (x, w, dy), [results.get(i) for i in range(3)])
        if node.target is not conv_backward:
            return None
        wanted: Any = node.args[3]
        results = nodes.results_of(node)
        used = [results.get(sum(wanted[:i])) if wanted[i] else None for i in range(3)]
        return cls(node, node.args[:3], used)


def move_into_convolutions(graph: fx.Graph, may_turn: bool) -> None:
    turns_last = may_turn and layouts.will_turn_last(_forward_nodes(graph))
    for norm in graph.find_nodes(op="call_function", target=norm_ops.norm):
        x, y = value_of(norm.args[0]), nodes.results_of(norm).get(0)
        if x is None or y is None or norm.args[1] is not None or not norm.args[norm_ops.APPLY]:
            continue
        if _is_worth_it(x) and (turns_last or is_channels_last(x)):
            _fuse(norm, y)


def _forward_nodes(graph: fx.Graph) -> list[fx.Node]:
    backward = {node for node in graph.find_nodes(op="placeholder") if "tangents" in node.name}
    for node in graph.nodes:
        if not backward.isdisjoint(node.all_input_nodes):
            backward.add(node)
    return [node for node in graph.nodes if node not in backward]


def _is_worth_it(x: Tensor) -> bool:
    return (
        x.device.type in layouts.DEVICES
        and x.dtype in DTYPES
        and not statically_known_true(x.numel() * x.element_size() < LEAST_BYTES)
    )


def _fuse(norm: fx.Node, y: fx.Node) -> None:
    layer, *later = sorted(y.users)
    if layer.target not in layouts.LAYERS or layer.args[0] is not y or layer.args.count(y) > 1:
        return
    arguments = layouts.as_fused(layer)
    w, geometry = arguments[1].meta["val"], arguments[layouts.LAST + 1 :]
    if not _has_fused_kernels(w, in_pairs(geometry)):
        return
    backward = _Backward.of(later[0]) if len(later) == 1 else None
    norm_backward = backward and _norm_behind(backward, norm)
    if later and not norm_backward:
        return

    activation: Any = norm.args[norm_ops.ACTIVATION : norm_ops.APPLY]
    is_whole = _has_time_for(activation, w, in_pairs(geometry))
    if not is_whole and not backward:
        return
    with layer.graph.inserting_before(layer):
        prologue = (_affine_of(norm, w.shape[1] * in_pairs(geometry).groups), *activation)
    if backward and norm_backward:
        _rewrite_backward(backward, norm_backward, (*geometry, *prologue), is_whole)
    if is_whole:
        _rewrite_forward(norm, y, layer, (*arguments[1:], *prologue))


def _has_fused_kernels(w: Tensor, geometry: Geometry) -> bool:
    """Those of cuda.depthwise_pixels, or of cuda.wgmma."""
    if (
        geometry.transposed
        or nodes.has_symbols(w)
        or any(m != ZEROS for m in geometry.padding_mode)
    ):
        return False
    if geometry.groups > 1:
        return w.shape[1] == 1 and math.prod(w.shape[2:]) <= _MOST_DEPTHWISE_TAPS
    is_wide = all(count >= 16 and count % 8 == 0 for count in w.shape[:2])
    return is_wide and (not w.is_cuda or torch.cuda.get_device_capability(w.device) == (9, 0))


def _has_time_for(activation: Named, w: Tensor, geometry: Geometry) -> bool:
    """Whether the prologue costs two passes less than it saves."""
    if geometry.groups > 1:
        return True
    products = w.numel() / w.shape[1] * (3 if activation[0] in _SMOOTH else 1)
    return max(geometry.stride) == 1 and products <= _MOST_PRODUCTS


def _norm_behind(backward: _Backward, norm: fx.Node) -> fx.Node | None:
    """The norm's backward pass, if it alone reads the layer's dx and wants one itself."""
    dx, y = backward.gradients[0], nodes.results_of(norm)[0]
    if dx is None or len(dx.users) != 1 or backward.x_w_dy[0] is not y:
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


def _rewrite_backward(
    backward: _Backward, norm_backward: fx.Node, rest: tuple[Any, ...], is_whole: bool
) -> None:
    """Unless `is_whole`, the old node stays for the gradients of the weight and the bias."""
    old, (y, w, dy), gradients = backward
    taken = gradients if is_whole else [gradients[0], None, None]
    wanted, kept = [each is not None for each in taken], [each for each in taken if each]
    with old.graph.inserting_before(old):
        new = nodes.call(
            old, layer_ops.prologue_conv_backward, norm_backward.args[0], w, dy, wanted, *rest
        )
        for i, gradient in enumerate(kept):
            gradient.replace_all_uses_with(nodes.call(gradient, operator.getitem, new, i))
            old.graph.erase_node(gradient)
        sums = nodes.call(old, operator.getitem, new, len(kept))

        left = [each for each in gradients if each and each not in kept]
        if left:
            wanted = [each in left for each in gradients]
            others = nodes.call(old, conv_backward, y, w, dy, wanted, *rest[:-3])
        for i, gradient in enumerate(left):
            gradient.replace_all_uses_with(nodes.call(gradient, operator.getitem, others, i))
            old.graph.erase_node(gradient)
    old.graph.erase_node(old)

    norm_backward.update_arg(norm_ops.SUMS, sums)
    for i, none in enumerate(NONE):
        norm_backward.update_arg(norm_ops.ACTIVATION + i, none)
