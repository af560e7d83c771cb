"""Finding a norm with the residual and the activation after it, and making them one operator.

Norms with fixed statistics are left alone. They are plain elementwise code, which Inductor runs at
the speed of memory, and can fuse with more.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from faltung._core import Statistics
from faltung.torch._fusion import nodes
from faltung.torch._fusion.fused_norm import fused_norm
from faltung.torch._fusion.nodes import value_of
from faltung.torch._layouts import Layout, is_channels_last


class _Norm(NamedTuple):
    x: fx.Node
    parameters: tuple[Any, Any]  # The weight and the bias.
    running: tuple[Any, Any]
    statistics: Statistics
    groups: int  # Zero for one in each channel.
    momentum: float
    eps: float


def fuse(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if norm := _norm_of(node):
            _fuse_from(node, norm)


def takes_mean_away(node: fx.Node, x: fx.Node) -> bool:
    """Whether it is a fused norm that a shift of each channel of x makes no difference to."""
    if node.target is not fused_norm:
        return False
    _, residual, _, _, _, groups, *_ = node.args
    return residual is not x and not groups


def _norm_of(node: fx.Node) -> _Norm | None:
    target = nodes.target_of(node)
    if target not in nodes.NORMS:
        return None
    rest = {"running_mean": None, "running_var": None, "weight": None, "bias": None}
    if target is F.batch_norm:
        given = nodes.arguments_of(node, input=None, **rest, training=False, momentum=0.1, eps=1e-5)
        statistics, trains = Statistics.batch, given["training"] is True
    elif target is F.instance_norm:
        given = nodes.arguments_of(
            node, input=None, **rest, use_input_stats=True, momentum=0, eps=1e-5
        )
        statistics = Statistics.sample
        trains = given["use_input_stats"] is True and given["running_mean"] is None
    else:
        given = nodes.arguments_of(node, input=None, num_groups=0, weight=None, bias=None, eps=1e-5)
        statistics, trains = Statistics.sample, True
    norm = _Norm(
        given["input"],
        (given["weight"], given["bias"]),
        (given.get("running_mean"), given.get("running_var")),
        statistics,
        given.get("num_groups", 0),
        given.get("momentum", 0.0),
        given["eps"],
    )
    return norm if trains and _is_plain(norm) else None


def _is_plain(norm: _Norm) -> bool:
    x = value_of(norm.x)
    if x is None or x.dtype not in nodes.DTYPES or not 3 <= x.dim() <= 5:
        return False
    if not statically_known_true(x.numel() > 0):  # PyTorch then keeps the running statistics.
        return False
    vectors = [value_of(each) for each in norm.parameters + norm.running if each is not None]
    dtypes = (x.dtype, torch.promote_types(x.dtype, torch.float32))
    return all(isinstance(number, int | float) for number in norm[-3:]) and all(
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
    if not is_like_x and not all(_makes_like(user, x) for user in last.users):
        return
    options = (norm.statistics.value, norm.groups, norm.eps, *epilogue.activation)
    # Where only Inductor's own code reads the result, it need not be written or kept at all.
    inline = not any(map(nodes.needs_it_stored, last.users))
    terms = (norm.x, epilogue.residual, *norm.parameters)
    epilogue.replace_with(fused_norm, (*terms, *options, inline, *norm.running, norm.momentum), x)


def _makes_like(user: fx.Node, x: torch.Tensor) -> bool:
    result = value_of(user)
    if result is None or nodes.target_of(user) not in nodes.CONVOLUTIONS + nodes.TRANSPOSED:
        return False
    return (result.dtype, is_channels_last(result)) == (x.dtype, is_channels_last(x))
