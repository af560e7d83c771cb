"""Reading the nodes of a graph that Dynamo has made, in which a function has many spellings."""

import operator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols, statically_known_true, sym_eq

from faltung._activation import NONE, Named
from faltung._geometry import CIRCULAR, REFLECT, REPLICATE, ZEROS
from faltung.torch._fusion._private import (
    FakeTensor,
    detect_fake_mode,
    enable_python_dispatcher,
    native_pad,
)
from faltung.torch._layouts import Layout

CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
PADS = (F.pad, native_pad)
NORMS = (F.batch_norm, F.instance_norm, F.group_norm, torch.group_norm)
DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
TRANSPOSED = (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)

_PLAIN_ACTIVATIONS = {
    **dict.fromkeys([F.relu, torch.relu, torch.relu_, "relu", "relu_"], "relu"),
    F.relu6: "relu6",
    F.silu: "silu",
    F.hardswish: "hardswish",
}
_MODES = {"reflect": REFLECT, "replicate": REPLICATE, "circular": CIRCULAR}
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
    value = (
        node.meta.get("example_value", node.meta.get("val")) if isinstance(node, fx.Node) else None
    )
    is_plain = type(value) is FakeTensor and value.layout == torch.strided
    return value if is_plain and value.device.type in ("cpu", "cuda") else None  # type: ignore[union-attr]


def call(like: fx.Node, target: Any, *arguments: Any) -> fx.Node:
    """Adds a node to a graph of operators. The compiler takes it to belong where `like` does."""
    node = like.graph.call_function(target, arguments)
    values: Any = fx.map_arg(arguments, lambda each: each.meta["val"])
    with detect_fake_mode([like.meta["val"]]), enable_python_dispatcher():  # type: ignore[union-attr]
        node.meta = like.meta | {"val": target(*values)}
    for stale in ("tensor_meta", "eager_input_vals"):
        node.meta.pop(stale, None)
    return node


def results_of(node: fx.Node) -> dict[Any, fx.Node]:
    """Those that are used, by their index, of an operator that has several."""
    return {user.args[1]: user for user in node.users}


def has_symbols(value: Any) -> bool:
    return isinstance(value, torch.Tensor | torch.SymInt) and bool(free_symbols(value))


def are_alike(a: FakeTensor | None, b: FakeTensor | None) -> bool:
    if a is None or b is None or (a.dtype, a.device, a.dim()) != (b.dtype, b.device, b.dim()):
        return False
    return are_equal(a.shape, b.shape)


def are_equal(a: torch.Size, b: torch.Size) -> bool:
    return statically_known_true(sym_eq(tuple(a), tuple(b)))


def have_same_strides(a: Layout, b: Layout) -> bool:
    return all(
        statically_known_true(size == 1) or statically_known_true(one == other)
        for size, one, other in zip(*a, b.strides, strict=True)
    )


def only_user_next(node: fx.Node) -> fx.Node | None:
    """The node's one user, if nothing runs between the two. They can then become one."""
    after = node.next
    while after.op in ("placeholder", "get_attr"):
        after = after.next
    return after if list(node.users) == [after] else None


def takes_a_prefix(node: fx.Node) -> bool:
    """Whether it slices a tensor, and starts each axis at its first element, with none left out."""
    if target_of(node) in ("narrow", torch.narrow):
        return arguments_of(node, input=None, dim=0, start=None)["start"] == 0
    if target_of(node) is not operator.getitem or not isinstance(node.args[1], tuple):
        return False
    return all(
        each is ...
        or (isinstance(each, slice) and each.start in (None, 0) and each.step in (None, 1))
        for each in node.args[1]
    )


def is_only_turned(node: fx.Node) -> bool:
    """Whether its one user swaps the last two of three axes, for one user that sees no strides."""
    if len(node.users) != 1:
        return False
    (user,) = node.users
    axes = [axis % 3 for axis in user.args[1:] if isinstance(axis, int)]
    turns = (target_of(user) in ("transpose", torch.transpose) and sorted(axes) == [1, 2]) or (
        target_of(user) == "permute" and axes == [0, 2, 1]
    )
    return turns and len(user.users) == 1 and next(iter(user.users)).op != "output"


def activation_of(node: fx.Node) -> Named | None:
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


def _other_term(node: fx.Node, term: fx.Node) -> tuple[fx.Node, bool] | None:
    """If the node adds another tensor to `term`: that one, and whether it is overwritten."""
    target = target_of(node)
    if target not in _ADDITIONS + _ADDITIONS_IN_PLACE or node.kwargs or len(node.args) != 2:
        return None
    first, second = node.args
    other = second if first is term else first
    if not isinstance(other, fx.Node) or other is term:
        return None
    return other, other is first and target in _ADDITIONS_IN_PLACE


class Epilogue(NamedTuple):
    """What follows a convolution or a norm."""

    nodes: list[fx.Node]  # That one first.
    residual: fx.Node | None
    activation: Named

    def replace_with(self, function: Any, arguments: tuple[Any, ...], value: FakeTensor) -> None:
        last = self.nodes[-1]
        with last.graph.inserting_after(last):
            fused = last.graph.call_function(function, arguments)
        fused.meta = last.meta | {"example_value": value, "is_new_tensor": True}
        last.replace_all_uses_with(fused)
        for node in reversed(self.nodes):
            fused.graph.erase_node(node)


def epilogue_of(first: fx.Node, like: FakeTensor) -> Epilogue:
    """The residual must be `like` that."""
    chain, residual, activation = [first], None, NONE
    if (after := only_user_next(first)) and (term := _other_term(after, first)):
        other, is_overwritten = term
        is_new = other.meta.get("is_new_tensor") or target_of(other) in NORMS + CONVOLUTIONS
        # If a new tensor has no other user, nobody sees it change.
        is_hidden = not is_overwritten or (is_new and len(other.users) == 1)
        if is_hidden and are_alike(value_of(other), like):
            residual = other
            chain.append(after)
    if (after := only_user_next(chain[-1])) and (found := activation_of(after)):
        activation = found
        chain.append(after)
    return Epilogue(chain, residual, activation)


def needs_it_stored(user: fx.Node) -> bool:
    """Whether this user is, or may become part of, an operator that reads its input from memory."""
    if target_of(user) in PADS:
        return padding_mode_of(user) is not None
    readers = CONVOLUTIONS + TRANSPOSED + NORMS + _ADDITIONS + _ADDITIONS_IN_PLACE
    return user.op == "output" or target_of(user) in readers


def padding_mode_of(pad: fx.Node) -> int | None:
    """None for an `F.pad` that no convolution should take in."""
    given, result = (
        arguments_of(pad, input=None, pad=(), mode="constant", value=None),
        value_of(pad),
    )
    if given["mode"] == "constant":
        return None if given["value"] else ZEROS
    # On a GPU, folding a border costs a dense data pass more than Inductor's copies do.
    is_quick = given["mode"] == "circular" or (result is not None and result.is_cpu)
    return _MODES.get(given["mode"]) if is_quick else None


def remove_idle_dropouts(graph: fx.Graph) -> None:
    """One that drops nothing returns its input, and would part a norm from its activation."""
    for node in [node for node in graph.nodes if target_of(node) in _DROPOUTS]:
        given = arguments_of(node, input=None, p=0.5, training=True)
        if given["p"] == 0 or given["training"] is False:
            node.replace_all_uses_with(given["input"])
            graph.erase_node(node)
