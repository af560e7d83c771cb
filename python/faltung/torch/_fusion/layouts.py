"""Running a graph's convolutions channels-last, where dense layers are much faster.

Inductor does so too, but only in 2D, and by rules that were made for cuDNN. It keeps the strides of
the results that the user sees, and compiles the backward graph for those of the others.
"""

import math
from typing import Any

import torch
from torch import fx
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

from faltung._activation import NONE
from faltung._geometry import ZEROS
from faltung.torch._custom_ops import conv_backward, fused_conv
from faltung.torch._fusion import _private, nodes, norm_ops
from faltung.torch._fusion.layer_ops import prologue_conv, prologue_conv_backward
from faltung.torch._fusion.nodes import value_of
from faltung.torch._layouts import Layout, is_channels_last

DEVICES = ("cuda",)

aten = torch.ops.aten

LAYERS = (aten.convolution.default, fused_conv, prologue_conv)
# The gradients of upsampling and of padding, whose atomic additions are slow out of order.
_SCATTERS = (aten.index_put.default, aten._unsafe_index_put.default)
# The place of an argument, and then of those that should be laid out as it is.
_ALIKE: dict[Any, tuple[int, ...]] = {
    norm_ops.norm: (0, 1),
    norm_ops.norm_backward: (0, norm_ops.DY, norm_ops.MORE_DY),
    conv_backward: (0, 2),
    prologue_conv_backward: (0, 2),
    **dict.fromkeys(_SCATTERS, (2, 0)),
}
LAST = 6  # Among fused_conv's arguments.
# Depthwise filters with more taps are faster channels-first.
_MOST_DEPTHWISE_TAPS = 25
# With more nodes for each convolution, the graph is mostly something else.
_MOST_NODES = 100


def will_turn_last(joint: fx.Graph) -> bool:
    """Whether `prefer_channels_last` is going to change the forward half."""
    backward = _backward_half(joint)
    return _should_turn_last([node for node in joint.nodes if node not in backward])


def keep_strides_of_gradients(joint: fx.Graph) -> None:
    """Autograd would copy each that is not laid out as its parameter."""
    if not will_turn_last(joint):
        return
    (output,), backward = joint.find_nodes(op="output"), _backward_half(joint)
    for gradient in output.all_input_nodes:
        value = value_of(gradient)
        if gradient in backward and value is not None and value.dim() > 2 and value.is_contiguous():
            with joint.inserting_after(gradient):
                forced = nodes.call(gradient, _private.force_stride_order, gradient, value.stride())
            output.replace_input_with(gradient, forced)


def _backward_half(joint: fx.Graph) -> set[fx.Node]:
    half = {node for node in joint.find_nodes(op="placeholder") if "tangents" in node.name}
    for node in joint.nodes:
        if not half.isdisjoint(node.all_input_nodes):
            half.add(node)
    return half


def _should_turn_last(forward: list[fx.Node]) -> bool:
    layers = [node for node in forward if node.target in LAYERS]
    return (
        len(layers) > 1
        and len(forward) <= _MOST_NODES * len(layers)
        and all(map(_gains, layers))
        and not all(map(is_last, layers))
        and all(map(_keeps_its_meaning, forward))
    )


def prefer_channels_last(graph: fx.Graph) -> None:
    if not _should_turn_last(list(graph.nodes)):
        return
    for layer in [node for node in graph.nodes if node.target in LAYERS]:
        x, w, *rest = as_fused(layer)
        with graph.inserting_before(layer):
            layer.args = (
                forced_last(x),
                forced_last(w),
                *rest[: LAST - 2],
                True,
                *rest[LAST - 1 :],
            )
        if layer.target is aten.convolution.default:
            layer.target = fused_conv
    _propagate(graph)


def keep_channels_last(graph: fx.Graph) -> None:
    """Keeps Inductor's own code from choosing another order for what feeds such an operator."""
    scatters = False
    for node in list(graph.nodes):
        model, *others = [node.args[i] for i in _ALIKE.get(node.target, ())] or [None]
        value = value_of(model)
        if value is None or nodes.has_symbols(value) or not is_channels_last(value):
            continue
        for other in (each for each in others if isinstance(each, fx.Node)):
            if node.target not in _SCATTERS or (
                other.target is aten.full.default and other.meta["val"].dim() == value.dim()
            ):
                with graph.inserting_before(node):
                    node.replace_input_with(other, _force_last(other))
                scatters |= node.target in _SCATTERS
    if scatters and all(map(_keeps_its_meaning, graph.nodes)):
        _propagate(graph)


def _propagate(graph: fx.Graph) -> None:
    """Works out the strides of every node anew."""
    inputs = [node.meta["val"] for node in graph.find_nodes(op="placeholder")]
    with _private.enable_python_dispatcher():
        mode = _private.detect_fake_mode(inputs)
        propagation = FakeTensorProp(graph.owning_module, mode)  # type: ignore[arg-type]
        propagation.propagate_dont_convert_inputs(*inputs)  # type: ignore[no-untyped-call]


def _gains(layer: fx.Node) -> bool:
    x, w = map(value_of, layer.args[:2])
    if x is None or w is None or x.device.type not in DEVICES or x.dtype not in nodes.DTYPES:
        return False
    is_depthwise = w.shape[1] == 1 and x.shape[1] == w.shape[0] > 1
    return not (is_depthwise and math.prod(w.shape[2:]) > _MOST_DEPTHWISE_TAPS)


def is_last(layer: fx.Node) -> bool:
    return Layout.of(layer.meta["val"]).is_dense(last=True)


def _keeps_its_meaning(node: fx.Node) -> bool:
    """Whether it works on any strides, and has sizes that are known."""
    value = node.meta.get("val")
    if node.op == "placeholder":
        return isinstance(value, torch.Tensor) and not nodes.has_symbols(value)
    if isinstance(node.target, _private.HigherOrderOperator) or nodes.has_symbols(value):
        return False
    # Inductor makes a reshape of each plain view.
    return node.target is aten.view.default or not any(
        word in str(node.target) for word in ("as_strided", "view", "resize", "set_")
    )


def as_fused(layer: fx.Node) -> tuple[Any, ...]:
    """The arguments of one of the LAYERS, which begin as fused_conv's."""
    if layer.target is not aten.convolution.default:
        return layer.args
    arguments: Any = layer.args
    x, w, bias, *options = arguments
    return (x, w, bias, None, *NONE, is_channels_last(layer.meta["val"]), *geometry_of(x, *options))


def geometry_of(x: fx.Node, *options: Any) -> tuple[Any, ...]:
    """Those of aten::convolution, as faltung's operators take them."""
    rank = x.meta["val"].dim() - 2
    stride, padding, dilation, transposed, output_padding, groups = options
    stride, padding, dilation, output_padding = (
        each * (rank // len(each)) for each in (stride, padding, dilation, output_padding)
    )
    counts = [count for count in padding for _ in range(2)]
    return stride, counts, dilation, transposed, output_padding, groups, [ZEROS] * rank


def forced_last(node: Any) -> fx.Node:
    """Its other users get it so too, or the backward pass would keep a second copy."""
    if node.op == "placeholder":
        return _force_last(node)
    with node.graph.inserting_after(node):
        forced = _force_last(node)
    node.replace_all_uses_with(forced, lambda user: user is not forced)
    return forced


def _force_last(node: fx.Node) -> fx.Node:
    value = node.meta["val"]
    strides = Layout.dense(value.shape, last=True).strides
    forced = node.graph.call_function(_private.force_stride_order, (node, strides))
    forced.meta["val"] = value
    return forced
