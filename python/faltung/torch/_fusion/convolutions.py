"""Finding a convolution with the padding before it and what follows it, and making them one.

Inductor would split the bias off and fuse it with whatever comes next. That costs nothing if the
next is elementwise code of its own, and else a pass over the tensor.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from faltung._activation import NONE, has_slope_in_result
from faltung._geometry import ZEROS, Geometry
from faltung.torch import _custom_ops, _fallback
from faltung.torch._fusion import nodes, norms
from faltung.torch._fusion.fused_norm import fused_norm
from faltung.torch._fusion.nodes import value_of
from faltung.torch._layouts import Layout, is_channels_last
from faltung.torch._sequence_ops import is_causal_depthwise

_ALL = nodes.CONVOLUTIONS + nodes.TRANSPOSED

# It is faltung::fused_conv with what autocast would do, and all in one node that can be cached.
_custom_ops.library.define(
    "autocast_conv(Tensor x, Tensor w, Tensor? bias, Tensor? residual, ScalarType dtype, "
    f"bool bias_cancels, str activation, float slope, bool last, {_custom_ops.GEOMETRY}) -> Tensor"
)
_autocast_conv = torch.ops.faltung.autocast_conv.default


class _ZeroGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bias: Tensor, x: Tensor) -> Tensor:
        ctx.like = bias.shape, bias.dtype
        return x.clone()

    @staticmethod
    def backward(ctx: Any, dx: Tensor) -> tuple[Tensor, Tensor]:
        return dx.new_zeros(ctx.like[0], dtype=ctx.like[1]), dx


def _convolve(x: Tensor, w: Tensor, bias: Any, residual: Any, *arguments: Any) -> Tensor:
    """x and y are copied for the reason that fused_norm.py gives."""
    dtype, bias_cancels, name, slope, last, *geometry = arguments
    cast = None if bias is None else (bias.detach() if bias_cancels else bias).to(dtype)
    tensors = (x.clone().to(dtype), w.to(dtype), cast, residual)
    y = _custom_ops.fused_conv(*tensors, name, slope, last or is_channels_last(x), *geometry)
    y = y if last else y.contiguous()  # Inductor folds this into the code that reads y.
    return _ZeroGradient.apply(bias, y) if bias_cancels else y.clone()  # type: ignore[no-untyped-call]


_custom_ops.library.impl("autocast_conv", _convolve, "CompositeImplicitAutograd")


def fuse(graph: fx.Graph) -> None:
    # From the end, so that each node's users have become what they will be.
    for node in reversed([node for node in graph.nodes if nodes.target_of(node) in _ALL]):
        _fuse_around(node)


def _fuse_around(node: fx.Node) -> None:
    given, y = _arguments_of(node), value_of(node)
    if given is None or y is None or not _is_for_faltung(given, y):
        return
    if cut := _causal_slice(node, given):
        _fuse_causal(node, cut, given, y)
        return
    pad, counts, modes = _padding_before(node, given)
    epilogue = nodes.epilogue_of(node, y)
    recomputes = epilogue.residual is None and _is_causal_depthwise(node, given, counts, modes)
    if y.requires_grad and not has_slope_in_result(*epilogue.activation) and not recomputes:
        epilogue = epilogue._replace(nodes=epilogue.nodes[:-1], activation=NONE)
    last = epilogue.nodes[-1]
    result, layout = value_of(last), Layout.dense(y.shape, is_channels_last(y))
    if (
        result is None
        or result.dtype != y.dtype
        or not nodes.have_same_strides(Layout.of(result), layout)
    ):
        return

    is_stored = any(
        user.target in (fused_norm, _autocast_conv, torch.cat, *_ALL) for user in last.users
    )
    # On the CPU Inductor leaves the bias where it is.
    keeps_bias = given["bias"] is not None and is_stored and y.is_cuda
    # PyTorch has no channels-last sequences, and would transpose one before and after.
    is_transposed = is_channels_last(value_of(given["input"])) and not is_channels_last(y)  # type: ignore[arg-type]
    if not (pad or keeps_bias or is_transposed or len(epilogue.nodes) > 1):
        return
    # Such a bias's gradient is zero, for which no pass over the tensor is needed.
    bias_cancels = (
        given["bias"] is not None
        and last is node
        and all(norms.takes_mean_away(user, node) for user in node.users)
    )
    x = pad.args[0] if pad else given["input"]
    geometry = (given["stride"], counts, given["dilation"], node.target in nodes.TRANSPOSED)
    arguments = (
        *(x, given["weight"], given["bias"], epilogue.residual, y.dtype, bias_cancels),
        *(*epilogue.activation, is_channels_last(y)),
        *(*geometry, given["output_padding"], given["groups"], modes),
    )
    epilogue.replace_with(_autocast_conv, arguments, result)
    if pad:
        pad.graph.erase_node(pad)


def _causal_slice(node: fx.Node, given: dict[str, Any]) -> fx.Node | None:
    """The one user of a causal depthwise filter that is padded at both ends, if it cuts one off."""
    x, (before, *_) = value_of(given["input"]), given["padding"]
    if len(node.users) != 1 or not _is_causal_depthwise(node, given, [before, 0], [ZEROS]):
        return None
    (user,) = node.users
    kept = value_of(user)
    if x is None or kept is None or not nodes.takes_a_prefix(user):
        return None
    return user if nodes.are_equal(kept.shape, x.shape) else None


def _is_causal_depthwise(
    node: fx.Node, given: dict[str, Any], counts: list[int], modes: list[int]
) -> bool:
    x, w = value_of(given["input"]), value_of(given["weight"])
    if node.target is not torch.conv1d or x is None or w is None or nodes.has_symbols(w):
        return False
    rest = (given["dilation"], False, [0], given["groups"], modes)
    return is_causal_depthwise(x, w, Geometry(given["stride"], [(counts[0], counts[1])], *rest))


def _fuse_causal(node: fx.Node, cut: fx.Node, given: dict[str, Any], y: Tensor) -> None:
    """The fused node takes the convolution's place, since sizes may be worked out after that."""
    chain, activation = [node, cut], NONE
    if len(cut.users) == 1 and (found := nodes.activation_of(next(iter(cut.users)))):
        chain, activation = [*chain, *cut.users], found
    # Models turn the result back to (batch, length, channels), and need no copy for that.
    last = is_channels_last(given["input"].meta["example_value"]) and nodes.is_only_turned(
        chain[-1]
    )
    geometry = ([1], [given["padding"][0], 0], [1], False, [0], given["groups"], [ZEROS])
    tensors = (given["input"], given["weight"], given["bias"], None)
    with node.graph.inserting_before(node):
        fused = node.graph.call_function(
            _autocast_conv, (*tensors, y.dtype, False, *activation, last, *geometry)
        )
    fused.meta = chain[-1].meta | {"is_new_tensor": True}
    chain[-1].replace_all_uses_with(fused)
    for each in reversed(chain):
        node.graph.erase_node(each)


def _arguments_of(node: fx.Node) -> dict[str, Any] | None:
    """With a list for each option of the axes. None if one is a word, or not a constant."""
    start = {"input": None, "weight": None, "bias": None, "stride": 1, "padding": 0}
    if node.target in nodes.TRANSPOSED:
        given = nodes.arguments_of(node, **start, output_padding=0, groups=1, dilation=1)
    else:
        given = nodes.arguments_of(node, **start, dilation=1, groups=1, output_padding=0)
    rank = _ALL.index(nodes.target_of(node)) % 3 + 1
    for name in ("stride", "padding", "dilation", "output_padding"):
        values = list(given[name]) if isinstance(given[name], tuple | list) else [given[name]]
        if not all(isinstance(each, int) for each in values):
            return None
        given[name] = values * (rank // len(values))
    return given if isinstance(given["groups"], int) else None


def _is_for_faltung(given: dict[str, Any], y: Tensor) -> bool:
    tensors = [
        value_of(given[name]) for name in ("input", "weight", "bias") if given[name] is not None
    ]
    # With AMX the drop-in leaves dense layers to PyTorch, which these operators cannot.
    if y.is_cpu and _fallback.has_amx_for(y.dtype):
        return False
    has_batch = y.dim() == len(given["stride"]) + 2
    return has_batch and y.dtype in nodes.DTYPES and all(each is not None for each in tensors)


class _Padding(NamedTuple):
    pad: fx.Node | None  # An `F.pad` that can go.
    counts: list[int]  # Before and after each axis.
    modes: list[int]


def _padding_before(node: fx.Node, given: dict[str, Any]) -> _Padding:
    own, pad = given["padding"], given["input"]
    alone = _Padding(None, [count for count in own for _ in range(2)], [ZEROS] * len(own))
    if nodes.target_of(pad) not in nodes.PADS or nodes.only_user_next(pad) is not node:
        return alone
    extra, mode = nodes.arguments_of(pad, input=None, pad=())["pad"], nodes.padding_mode_of(pad)
    is_plain = isinstance(extra, tuple | list) and all(isinstance(n, int) and n >= 0 for n in extra)
    if not is_plain or mode is None or len(extra) > len(alone.counts) or not pad.args:
        return alone
    if node.target in nodes.TRANSPOSED:
        return alone
    counts, modes = list(alone.counts), list(alone.modes)
    for i, count in enumerate(extra):
        axis = len(own) - 1 - i // 2  # F.pad lists the last axis first.
        if count and mode != ZEROS and own[axis]:
            return alone  # An axis has only one mode.
        counts[2 * axis + i % 2] += count
        modes[axis] = mode if count else modes[axis]
    return _Padding(pad, counts, modes)
