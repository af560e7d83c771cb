"""Reading the nodes of a graph that Dynamo has made, in which a function has many spellings."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

Activation = tuple[str, float]  # A name and a slope.

CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
TRANSPOSED = (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)

_PLAIN_ACTIVATIONS = {
    **dict.fromkeys([F.relu, torch.relu, torch.relu_, "relu", "relu_"], "relu"),
    F.relu6: "relu6",
    F.silu: "silu",
    F.hardswish: "hardswish",
}
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)
_ADDITIONS = (operator.add, torch.add, "add")
_ADDITIONS_IN_PLACE = (operator.iadd, "add_")


def target_of(node: fx.Node) -> Any:
    """A function, a method's name, or None."""
    return node.target if node.op in ("call_function", "call_method") else None


def arguments_of(node: fx.Node, **defaults: Any) -> dict[str, Any]:
    """By name. The defaults are given in the order of the function's parameters."""
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def value_of(node: Any) -> FakeTensor | None:
    """What stands for the node's result, if that is a plain tensor on a device of faltung's."""
    value = node.meta.get("example_value", node.meta.get("val")) if isinstance(node, fx.Node) else None
    is_plain = type(value) is FakeTensor and value.layout == torch.strided
    return value if is_plain and value.device.type in ("cpu", "cuda") else None  # type: ignore[union-attr]


def are_alike(a: FakeTensor | None, b: FakeTensor | None) -> bool:
    if a is None or b is None or (a.dtype, a.device, a.dim()) != (b.dtype, b.device, b.dim()):
        return False
    return statically_known_true(sym_eq(tuple(a.shape), tuple(b.shape)))


def have_same_strides(a: FakeTensor, b: FakeTensor) -> bool:
    return all(
        statically_known_true(size == 1) or statically_known_true(one == other)
        for size, one, other in zip(a.shape, a.stride(), b.stride(), strict=True)
    )


def only_user_next(node: fx.Node) -> fx.Node | None:
    """The node's one user, if nothing runs between the two. They can then become one."""
    after = node.next
    while after.op in ("placeholder", "get_attr"):
        after = after.next
    return after if list(node.users) == [after] else None


def activation_of(node: fx.Node) -> Activation | None:
    target = target_of(node)
    if target in _PLAIN_ACTIVATIONS:
        return _PLAIN_ACTIVATIONS[target], 0.0
    if target in (F.leaky_relu, F.leaky_relu_):
        slope = arguments_of(node, input=None, negative_slope=0.01)["negative_slope"]
        return ("leaky_relu", float(slope)) if isinstance(slope, int | float) else None
    if target in (F.hardtanh, F.hardtanh_):
        _, low, high, *_ = arguments_of(node, input=None, min_val=-1, max_val=1).values()
        return ("relu6", 0.0) if (low, high) == (0, 6) else None
    if target is F.gelu and node.kwargs.get("approximate", "none") == "none":
        return "gelu", 0.0
    return None


def other_term(node: fx.Node, term: fx.Node) -> tuple[fx.Node, bool] | None:
    """If the node adds another tensor to `term`: that one, and whether it is overwritten."""
    target = target_of(node)
    if target not in _ADDITIONS + _ADDITIONS_IN_PLACE or node.kwargs or len(node.args) != 2:
        return None
    first, second = node.args
    other = second if first is term else first
    if not isinstance(other, fx.Node) or other is term:
        return None
    return other, other is first and target in _ADDITIONS_IN_PLACE


def real_users(node: fx.Node) -> Iterator[fx.Node]:
    """Its users, looking through each dropout that drops nothing."""
    for user in node.users:
        given = arguments_of(user, input=None, p=0.5, training=True)
        if target_of(user) in _DROPOUTS and (given["p"] == 0 or given["training"] is False):
            yield from real_users(user)
        else:
            yield user
