"""Finding a norm with the residual and the activation after it, and making them one operator.

Norms with fixed statistics are left alone. They are plain elementwise code, which Inductor runs at
the speed of memory, and can fuse with more.
"""

import itertools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx

from faltung._core import Statistics
from faltung.torch._fusion import nodes, norm_ops
from faltung.torch._fusion.nodes import value_of
from faltung.torch._layouts import Layout, is_channels_last

aten = torch.ops.aten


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


def take_in_sums(graph: fx.Graph) -> None:
    """A result with two users gets the sum of two gradients, which the backward pass can add."""
    for node in graph.find_nodes(op="call_function", target=norm_ops.norm_backward):
        total: Any = node.args[0]
        is_sum = total.target is aten.add.Tensor and not total.kwargs
        if not is_sum or len(total.users) > 1 or node.args[1] is not None:
            continue
        # Inductor would have to write out a term that it can work out on the way.
        if all(nodes.are_alike(value_of(t), value_of(total)) and _is_stored(t) for t in total.args):
            node.args = (*total.args, *node.args[2:])
            graph.erase_node(total)


def take_in_updates(graph: fx.Graph) -> None:
    """Spares each batch norm a kernel, unless something else reads its running statistics."""
    for node in graph.find_nodes(op="call_function", target=norm_ops.norm):
        results = {user.args[1]: user for user in node.users}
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


def takes_mean_away(node: fx.Node, x: fx.Node) -> bool:
    """Whether it is a fused norm that a shift of each channel of x makes no difference to."""
    if node.target is not norm_ops.fused_norm or node.args[1] is x:
        return False
    return _Norm(*node.args[:1], *node.args[2:10]).groups == 0  # type: ignore[arg-type]


def _is_stored(node: fx.Node) -> bool:
    return node.op == "placeholder" or getattr(node.target, "__name__", "") == "getitem"


def _norm_of(node: fx.Node) -> _Norm | None:
    target = nodes.target_of(node)
    if target not in nodes.NORMS:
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
    if x is None or x.dtype not in nodes.DTYPES or not 3 <= x.dim() <= 5:
        return False
    vectors = [value_of(each) for each in norm[1:5] if each is not None]
    dtypes = (x.dtype, torch.promote_types(x.dtype, torch.float32))
    return all(isinstance(number, int | float) for number in norm[5:]) and all(
        each is not None and each.dim() == 1 and each.dtype in dtypes for each in vectors
    )


def _fuse_from(first: fx.Node, norm: _Norm) -> None:
    x = value_of(norm.x)
    assert x is not None
    epilogue = nodes.epilogue_of(first, x)
    last = epilogue.nodes[-1]
    result = value_of(last)
    if result is None:
        return
    # PyTorch's result may be in f32 under autocast, or channels-first on a GPU. Ours is like x,
    # which only a convolution that would make it so anyway does not notice.
    layout = Layout.dense(x.shape, is_channels_last(x))
    is_like_x = result.dtype == x.dtype and nodes.have_same_strides(Layout.of(result), layout)
    if not is_like_x and not all(_makes_like(user, x) for user in nodes.real_users(last)):
        return
    arguments = (norm.x, epilogue.residual, *norm[1:], *epilogue.activation)
    epilogue.replace_with(norm_ops.fused_norm, arguments, x)


def _makes_like(user: fx.Node, x: torch.Tensor) -> bool:
    result = value_of(user)
    if result is None or nodes.target_of(user) not in nodes.CONVOLUTIONS + nodes.TRANSPOSED:
        return False
    return (result.dtype, is_channels_last(result)) == (x.dtype, is_channels_last(x))
