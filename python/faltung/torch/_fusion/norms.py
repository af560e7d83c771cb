"""Finding a norm with the residual and the activation after it, and making them one operator.

Norms with fixed statistics are left alone. They are plain elementwise code, which Inductor runs at
the speed of memory, and can fuse with more.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx

from faltung._core import Statistics
from faltung.torch._fusion import nodes, norm_ops
from faltung.torch._fusion.nodes import value_of

_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_NORMS = (F.batch_norm, F.instance_norm, F.group_norm, torch.group_norm)


class _Norm(NamedTuple):
    x: fx.Node
    weight: Any
    bias: Any
    running_mean: Any
    running_var: Any
    statistics: int
    groups: int  # Zero for one in each channel.
    momentum: float
    eps: float


def fuse(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if norm := _norm_of(node):
            _fuse_from(node, norm)
        elif node.op == "get_attr" and node.users and _is_checkpointed(node):
            inner = getattr(graph.owning_module, str(node.target))
            fuse(inner.graph)
            inner.recompile()


def take_in_sums(graph: fx.Graph) -> None:
    """A result with two users gets the sum of two gradients, which the backward pass can add."""
    for node in graph.find_nodes(op="call_function", target=norm_ops.norm_backward):
        total: Any = node.args[0]
        is_sum = total.target is torch.ops.aten.add.Tensor and not total.kwargs
        if not is_sum or len(total.users) > 1 or node.args[1] is not None:
            continue
        # Inductor would have to write out a term that it can work out on the way.
        if all(nodes.are_alike(value_of(t), value_of(total)) and _is_stored(t) for t in total.args):
            node.args = (*total.args, *node.args[2:])
            graph.erase_node(total)


def _is_stored(node: fx.Node) -> bool:
    return node.op == "placeholder" or getattr(node.target, "__name__", "") == "getitem"


def _is_checkpointed(subgraph: fx.Node) -> bool:
    return all(str(user.target) == "tag_activation_checkpoint" for user in subgraph.users)


def _norm_of(node: fx.Node) -> _Norm | None:
    target = nodes.target_of(node)
    if target not in _NORMS:
        return None
    rest = {"running_mean": None, "running_var": None, "weight": None, "bias": None}
    if target is F.batch_norm:
        given = nodes.arguments_of(node, input=None, **rest, training=False, momentum=0.1, eps=1e-5)
        statistics, trains = Statistics.batch, given["training"] is True
    elif target is F.instance_norm:
        given = nodes.arguments_of(node, input=None, **rest, use_input_stats=True, momentum=0, eps=1e-5)
        statistics = Statistics.sample
        trains = given["use_input_stats"] is True and given["running_mean"] is None
    else:
        given = nodes.arguments_of(node, input=None, num_groups=0, weight=None, bias=None, eps=1e-5)
        statistics, trains = Statistics.sample, True
    norm = _Norm(
        *(given.get(name) for name in ("input", "weight", "bias", "running_mean", "running_var")),  # type: ignore[arg-type]
        statistics.value,
        given.get("num_groups", 0),
        given.get("momentum", 0.0),
        given["eps"],
    )
    return norm if trains and _is_plain(norm) else None


def _is_plain(norm: _Norm) -> bool:
    x = value_of(norm.x)
    if x is None or x.dtype not in _DTYPES or not 3 <= x.dim() <= 5:
        return False
    vectors = [value_of(each) for each in norm[1:5] if each is not None]
    dtypes = (x.dtype, torch.promote_types(x.dtype, torch.float32))
    return all(isinstance(number, int | float) for number in norm[5:]) and all(
        each is not None and each.dim() == 1 and each.dtype in dtypes for each in vectors
    )


def _fuse_from(first: fx.Node, norm: _Norm) -> None:
    x = value_of(norm.x)
    assert x is not None
    chain, residual, activation = [first], None, ("none", 0.0)
    if (after := nodes.only_user_next(first)) and (term := nodes.other_term(after, first)):
        other, is_overwritten = term
        # A norm's result is a new tensor, so if this is its only user, nobody sees it change.
        is_private = len(other.users) == 1 and other.target in (*_NORMS, norm_ops.fused_norm)
        if nodes.are_alike(value_of(other), x) and (is_private or not is_overwritten):
            residual = other
            chain.append(after)
    if (after := nodes.only_user_next(chain[-1])) and (found := nodes.activation_of(after)):
        activation = found
        chain.append(after)

    last = chain[-1]
    result = value_of(last)
    if result is None or not nodes.have_same_strides(result, x):
        return
    # Autocast runs some norms in f32. Their result may be as narrow as x if it is cast back anyway.
    if result.dtype != x.dtype and not all(_rounds_to(u, x.dtype) for u in nodes.real_users(last)):
        return
    with first.graph.inserting_after(last):
        fused = first.graph.call_function(norm_ops.fused_norm, (norm.x, residual, *norm[1:], *activation))
    fused.meta = last.meta | {"example_value": x}
    last.replace_all_uses_with(fused)
    for node in reversed(chain):
        first.graph.erase_node(node)


def _rounds_to(user: fx.Node, dtype: torch.dtype) -> bool:
    result = value_of(user)
    is_convolution = nodes.target_of(user) in nodes.CONVOLUTIONS + nodes.TRANSPOSED
    return is_convolution and result is not None and result.dtype == dtype
