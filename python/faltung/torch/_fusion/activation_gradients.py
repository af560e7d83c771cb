"""Moving the gradient of a ReLU or a leaky ReLU into the data pass of the convolution after it.

This is for models with no norm between the two. These activations keep the sign, so the data pass
can read the slope from the convolution's own x. By now their gradients have become selections.
"""

from typing import Any

import torch
from torch import fx

from faltung._activation import Named
from faltung.torch._fusion import layouts, nodes, prologues
from faltung.torch._fusion.layer_backward import Backward

aten = torch.ops.aten
_CAST = torch.ops.prims.convert_element_type.default


def move_into_convolutions(graph: fx.Graph, may_turn: bool) -> None:
    turns_last = may_turn and layouts.will_turn_last(graph)
    for selection in graph.find_nodes(op="call_function", target=aten.where.self):
        if found := _gradient_in(selection):
            _fuse(selection, *found, turns_last)


def _before_cast(node: Any) -> Any:
    """Only a cast to a wider type is looked through."""
    if not isinstance(node, fx.Node) or node.target is not _CAST:
        return node
    source: Any = node.args[0]
    is_wider = node.meta["val"].element_size() > source.meta["val"].element_size()
    return source if is_wider else node


def _gradient_in(selection: fx.Node) -> tuple[fx.Node, fx.Node, Named] | None:
    """What decides the slope, the gradient that arrives, and the activation."""
    arguments: Any = selection.args
    test, first, second = arguments
    if test.target is aten.le.Scalar and first.target is aten.full.default and first.args[1] == 0:
        arriving, readers, activation = second, {selection}, ("relu", 0.0)
    elif test.target is aten.gt.Scalar and second.target is aten.mul.Tensor:
        factor, slope = second.args
        if factor is not first or not isinstance(slope, float) or len(second.users) > 1:
            return None
        arriving, readers, activation = first, {selection, second}, ("leaky_relu", slope)
    else:
        return None
    dx = _before_cast(arriving)
    is_alone = set(arriving.users) == readers and (dx is arriving or len(dx.users) == 1)
    return (_before_cast(test.args[0]), dx, activation) if is_alone and test.args[1] == 0 else None


def _fuse(selection: fx.Node, x: fx.Node, dx: fx.Node, activation: Named, turns_last: bool) -> None:
    backward = Backward.of(dx.all_input_nodes[0]) if dx.all_input_nodes else None
    if backward is None or backward.gradients[0] is not dx or backward.x is not x:
        return
    last, *others = selection.users
    result = last if last.target is _CAST and not others else selection
    if (
        nodes.are_alike(dx.meta["val"], result.meta["val"])
        and prologues.is_worth_it(x, turns_last)
        and prologues.has_fused_kernels(backward.w, backward.geometry)
    ):
        result.replace_all_uses_with(backward.take_prologue(x, (None, *activation), False)[0])
