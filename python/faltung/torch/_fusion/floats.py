"""Under `dynamic=True` a module's floats are inputs of the graph, but a kernel needs constants."""

import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.fx.experimental.symbolic_shapes import free_symbols, guard_scalar


def make_constant(module: fx.GraphModule) -> None:
    """Writes out those that Dynamo guards on, such as a norm's eps.

    This must come before the compile caches are asked, so that their keys hold the values.
    """
    items = module.graph.find_nodes(op="call_method", target="item")
    for node in items:
        value = node.meta.get("example_value")
        # A value that comes from a tensor's data has no guard.
        if not isinstance(value, torch.SymFloat) or node.meta.get("unbacked_bindings"):
            continue
        # A guard holds for the rest of the process. A leaky ReLU's slope gets none, since a program
        # may change that, and would then compile each time.
        if not free_symbols(value) or any(map(_is_relu6, node.users)):
            node.replace_all_uses_with(guard_scalar(value))  # type: ignore[arg-type]
            module.graph.erase_node(node)
    if items:
        module.recompile()


def _is_relu6(node: fx.Node) -> bool:
    modules = node.meta.get("nn_module_stack", {}).values()
    return node.target is F.hardtanh and any(kind is nn.ReLU6 for _, kind in modules)
