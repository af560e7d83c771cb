"""Running a forward graph's convolutions channels-last, where dense layers are much faster.

Inductor does so too, but only in 2D, and by rules that were made for cuDNN. It keeps the strides of
the results that the user sees, and compiles the backward graph for those of the others.
"""

import math
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._inductor import inductor_prims
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

from faltung._activation import NONE
from faltung._geometry import ZEROS
from faltung.torch._custom_ops import fused_conv
from faltung.torch._fusion import nodes
from faltung.torch._fusion.nodes import value_of
from faltung.torch._layouts import Layout

DEVICES = ("cuda",)

_CONVOLUTION = torch.ops.aten.convolution.default
_LAST = 6  # Among fused_conv's arguments.
# Depthwise filters with more taps are faster channels-first.
_MOST_DEPTHWISE_TAPS = 25
# With more nodes for each convolution, the graph is mostly something else.
_MOST_NODES = 100


def prefer_channels_last(graph: fx.Graph) -> None:
    layers = [node for node in graph.nodes if node.target in (_CONVOLUTION, fused_conv)]
    inputs = [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]
    if (
        len(layers) < 2
        or len(graph.nodes) > _MOST_NODES * len(layers)
        or not all(map(_gains, layers))
        or all(_is_last(layer) for layer in layers)
        or not all(map(_keeps_its_meaning, graph.nodes))
    ):
        return
    for layer in layers:
        x, w, *rest = _as_fused(layer)
        with graph.inserting_before(layer):
            layer.args = (_forced_last(x), _forced_last(w), *rest[: _LAST - 2], True, *rest[_LAST - 1 :])
        layer.target = fused_conv
    with enable_python_dispatcher():
        propagation = FakeTensorProp(graph.owning_module, detect_fake_mode(inputs))  # type: ignore[arg-type]
        propagation.propagate_dont_convert_inputs(*inputs)  # type: ignore[no-untyped-call]


def _gains(layer: fx.Node) -> bool:
    x, w = map(value_of, layer.args[:2])
    if x is None or w is None or x.device.type not in DEVICES or x.dtype not in nodes.DTYPES:
        return False
    is_depthwise = w.shape[1] == 1 and x.shape[1] == w.shape[0] > 1
    return x.dim() > 3 and not (is_depthwise and math.prod(w.shape[2:]) > _MOST_DEPTHWISE_TAPS)


def _is_last(layer: fx.Node) -> bool:
    return Layout.of(layer.meta["val"]).is_dense(last=True)


def _keeps_its_meaning(node: fx.Node) -> bool:
    """Whether it works on any strides, and has sizes that are known."""
    value = node.meta.get("val")
    if node.op == "placeholder":
        return isinstance(value, torch.Tensor) and not nodes.has_symbols(value)
    if isinstance(node.target, torch._ops.HigherOrderOperator) or nodes.has_symbols(value):
        return False
    return not any(word in str(node.target) for word in ("as_strided", "view", "resize", "set_"))


def _as_fused(layer: fx.Node) -> tuple[Any, ...]:
    if layer.target is fused_conv:
        return layer.args
    arguments: Any = layer.args
    x, w, bias, stride, padding, *rest = arguments
    rank = x.meta["val"].dim() - 2
    counts = [count for count in padding * (rank // len(padding)) for _ in range(2)]
    stride, dilation, output_padding = (each * (rank // len(each)) for each in (stride, rest[0], rest[2]))
    return x, w, bias, None, *NONE, True, stride, counts, dilation, rest[1], output_padding, rest[3], [ZEROS]


def _forced_last(node: Any) -> fx.Node:
    """Its other users get it so too, or the backward pass would keep a second copy."""
    strides = Layout.dense(node.meta["val"].shape, last=True).strides
    with node.graph.inserting_after(_last_input(node.graph) if node.op == "placeholder" else node):
        forced = node.graph.call_function(inductor_prims.force_stride_order, (node, strides))
    forced.meta["val"] = node.meta["val"]
    if node.op != "placeholder":
        node.replace_all_uses_with(forced, lambda user: user is not forced)
    return forced


def _last_input(graph: fx.Graph) -> fx.Node:
    return graph.find_nodes(op="placeholder")[-1]
