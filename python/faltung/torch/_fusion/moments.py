"""After autograd: having a convolution work out the moments for the batch norm that follows it.

That spares the norm one of its two passes over x. Only channels-last GPU kernels keep moments, so
other layers are left alone.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from faltung._core import Statistics
from faltung._operations import WITH_MOMENTS
from faltung.torch import _calls, _custom_ops
from faltung.torch._fusion import layouts, norm_ops
from faltung.torch._fusion.nodes import has_symbols, value_of
from faltung.torch._layouts import Layout, is_channels_last
from faltung.torch._native import Switches
from faltung.torch._prepare import prepare_native
from faltung.torch._prepared import Request

# It is faltung::fused_conv, with y's mean and variance as a second result.
norm_ops.library.define(
    f"conv_and_moments({_custom_ops.FUSED_ARGUMENTS}) -> (Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout),
)
conv_and_moments = torch.ops.faltung.conv_and_moments.default


def move_into_convolutions(graph: fx.Graph) -> None:
    for norm in graph.find_nodes(op="call_function", target=norm_ops.norm):
        layer: Any = norm.args[0]
        if norm.args[norm_ops.STATISTICS] == Statistics.batch.value and _gains(layer):
            norm.update_arg(norm_ops.MOMENTS, _add_moments(layer))


def _gains(layer: fx.Node) -> bool:
    if layer.target not in layouts.LAYERS:
        return False
    y = value_of(layer)
    return y is not None and y.device.type in layouts.DEVICES and is_channels_last(y)


def _add_moments(layer: fx.Node) -> fx.Node:
    """Returns the node of the moments."""
    x, w, *rest = layouts.as_fused(layer)
    graph, value = layer.graph, layer.meta["val"]
    with value.fake_mode:
        values = value, _empty_moments(value)
    with graph.inserting_before(layer):
        both = graph.call_function(conv_and_moments, (_kept_last(x), _kept_last(w), *rest))
        y, moments = (graph.call_function(operator.getitem, (both, i)) for i in range(2))
    both.meta["val"], y.meta, moments.meta["val"] = values, layer.meta, values[1]
    layer.replace_all_uses_with(y)
    graph.erase_node(layer)
    return moments


def _kept_last(node: fx.Node) -> fx.Node:
    """Inductor would otherwise be free to choose another order for it."""
    value = node.meta["val"]
    is_last = not has_symbols(value) and Layout.of(value).is_dense(last=True)
    return layouts.forced_last(node) if is_last else node


def _empty_moments(y: Tensor) -> Tensor:
    return y.new_empty(2, y.shape[1], dtype=torch.promote_types(y.dtype, torch.float32))


def _fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    y = _custom_ops.fused_conv_fake(*arguments)
    return y, _empty_moments(y)


def _left(*arguments: Any) -> tuple[Tensor, Tensor]:
    y = _custom_ops.fused_conv_left(*arguments)
    moments = _empty_moments(y)
    variance, mean = torch.var_mean(y.to(moments.dtype), [0, *range(2, y.dim())], correction=0)
    return y, torch.stack([mean, variance], out=moments)


def _request(switches: Switches, *arguments: Any) -> Request:
    request = _custom_ops.fused_conv_request(switches, *arguments)
    return request._replace(operation=WITH_MOMENTS, wanted=[True, True])


def _register() -> None:
    torch.library.register_fake(conv_and_moments, _fake, lib=norm_ops.library)
    kernel = _calls.make_kernel(range(4), _request, prepare_native, _left)
    for device in ("CPU", "CUDA"):
        norm_ops.library.impl("conv_and_moments", kernel, device)


_register()
