"""After autograd: having a convolution work out the moments for the norm that follows it.

That spares the norm one of its two passes over x. Only channels-last GPU kernels keep moments, so
other layers are left alone.
"""

import operator
from typing import Any

from torch import fx

from faltung._activation import NONE
from faltung._core import Statistics
from faltung.torch._fusion import layer_ops, layouts, nodes, norm_ops
from faltung.torch._fusion.nodes import has_symbols, value_of
from faltung.torch._layouts import Layout, is_channels_last


def move_into_convolutions(graph: fx.Graph) -> None:
    for norm in graph.find_nodes(op="call_function", target=norm_ops.norm):
        layer: Any = norm.args[0]
        if _gains(layer):
            per_sample = norm.args[norm_ops.STATISTICS] == Statistics.sample.value
            norm.update_arg(norm_ops.MOMENTS, _add_moments(layer, per_sample))


def _gains(layer: fx.Node) -> bool:
    if layer.target not in layouts.LAYERS:
        return False
    y = value_of(layer)
    return y is not None and y.device.type in layouts.DEVICES and is_channels_last(y)


def _add_moments(layer: fx.Node, per_sample: bool) -> fx.Node:
    """Returns the node of the moments."""
    x, w, *rest = layouts.as_fused(layer)
    if layer.target is not layer_ops.prologue_conv:
        rest += [None, *NONE]
    with layer.graph.inserting_before(layer):
        arguments = (_kept_last(x), _kept_last(w), *rest, per_sample)
        both = nodes.call(layer, layer_ops.conv_and_moments, *arguments)
        y, moments = (nodes.call(layer, operator.getitem, both, i) for i in range(2))
    layer.replace_all_uses_with(y)
    layer.graph.erase_node(layer)
    return moments


def _kept_last(node: fx.Node) -> fx.Node:
    """Inductor would otherwise be free to choose another order for it."""
    value = node.meta["val"]
    is_last = not has_symbols(value) and Layout.of(value).is_dense(last=True)
    return layouts.forced_last(node) if is_last else node
