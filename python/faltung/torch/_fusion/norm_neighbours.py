"""After autograd: giving a norm's operators the small jobs that have come to lie around them."""

import itertools
from typing import Any

import torch
from torch import fx

from faltung.torch._fusion import nodes, norm_ops
from faltung.torch._fusion.nodes import value_of
from faltung.torch._fusion.norm_ops import DY, MORE_DY

aten = torch.ops.aten


def take_in_sums(graph: fx.Graph) -> None:
    """A result with two users gets the sum of two gradients, which the backward pass can add."""
    for node in graph.find_nodes(op="call_function", target=norm_ops.norm_backward):
        total: Any = node.args[DY]
        is_sum = total.target is aten.add.Tensor and not total.kwargs
        if not is_sum or len(total.users) > 1 or node.args[MORE_DY] is not None:
            continue
        # Inductor would have to write out a term that it can work out on the way.
        if all(nodes.are_alike(value_of(t), value_of(total)) and _is_stored(t) for t in total.args):
            node.args = (*node.args[:DY], *total.args, *node.args[MORE_DY + 1 :])
            graph.erase_node(total)


def take_in_updates(graph: fx.Graph) -> None:
    """Spares each batch norm a kernel, unless something else reads its running statistics."""
    for node in graph.find_nodes(op="call_function", target=norm_ops.norm):
        results = nodes.results_of(node)
        updates = [_update_by(results[i]) for i in (1, 3) if i in results]
        if len(updates) < 2 or not all(updates):
            continue
        (copy, _, _, step), (other, *_) = updates
        node.target = norm_ops.norm_and_update
        node.args = (*node.args, copy.args[0], other.args[0], step.args[1])
        for old in itertools.chain(*updates):
            graph.erase_node(old)


def _update_by(statistic: fx.Node) -> list[Any]:
    """The nodes of `running.copy_(running * keep + statistic * momentum)`, outermost first."""
    for step in (user for user in statistic.users if user.target is aten.mul.Tensor):
        total = _only_user(step, aten.add.Tensor)
        copy = total and _only_user(total, aten.copy_.default)
        if copy and not copy.users:
            running, kept = copy.args[0], total.args[0]
            if _only_user(kept, aten.add.Tensor) and set(running.users) == {kept, copy}:
                return [copy, total, kept, step]
    return []


def _only_user(node: Any, target: Any) -> Any:
    user, *others = node.users or [None]
    return user if user and not others and user.target is target else None


def _is_stored(node: fx.Node) -> bool:
    return node.op == "placeholder" or getattr(node.target, "__name__", "") == "getitem"
