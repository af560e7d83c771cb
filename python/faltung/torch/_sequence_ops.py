"""faltung::sequence_conv and sequence_conv_backward, for a layer whose first axis is causal.

They take a history, segments and an activation, and then fused_conv's other arguments. The second
returns those of dx, dw, db and dhistory that are wanted. It works the activation's input out again,
so that need not be kept.

The library's kernels give the values and the first derivatives. Higher ones, forward mode and vmap
join the sequences in PyTorch's operators, and go through faltung::conv.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from faltung._activation import NONE
from faltung._geometry import ZEROS, Geometry, output_sizes
from faltung._operations import SEQUENCE, SEQUENCE_BACKWARD
from faltung.torch import _calls, _composite, _custom_ops, _kernels, _private
from faltung.torch._custom_ops import GEOMETRY, in_pairs, library
from faltung.torch._double_backward import is_differentiated
from faltung.torch._layouts import Layout, is_channels_last
from faltung.torch._native import Switches
from faltung.torch._packing import Packing
from faltung.torch._prepare import prepare_native
from faltung.torch._prepared import Request
from faltung.torch._request import make_request

_MOST_CAUSAL_TAPS = 128
_SEQUENCE = "Tensor? bias, Tensor? history, Tensor? segments, str activation, float slope"

for _schema in (
    f"sequence_conv(Tensor x, Tensor w, {_SEQUENCE}, bool last, {GEOMETRY}) -> Tensor",
    f"sequence_conv_backward(Tensor x, Tensor w, Tensor dy, {_SEQUENCE}, bool[] wanted, "
    f"{GEOMETRY}) -> Tensor[]",
):
    library.define(_schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))

sequence_conv = torch.ops.faltung.sequence_conv.default
sequence_conv_backward = torch.ops.faltung.sequence_conv_backward.default


def is_causal_depthwise(x: Tensor, w: Tensor, geometry: Geometry) -> bool:
    """Whether one kernel gives all the gradients, through any activation. Padding is in pairs."""
    return (
        w.dim() == 3
        and not geometry.transposed
        and w.shape[0] == x.shape[1] == geometry.groups
        and 2 <= w.shape[2] <= _MOST_CAUSAL_TAPS
        and tuple(geometry.padding[0]) == (w.shape[2] - 1, 0)
        and (geometry.stride[0], geometry.dilation[0], geometry.padding_mode[0]) == (1, 1, ZEROS)
    )


def packings(x: Tensor, segments: Tensor | None, geometry: Geometry) -> tuple[Packing, Packing]:
    """x's and y's. A gap of whole strides leaves each segment's windows where they were."""
    (lead, _), stride, length = geometry.padding[0], geometry.stride[0], x.shape[2]
    gap = -(-lead // stride)
    y_offsets = segments if segments is None or stride == 1 else (segments + (stride - 1)) // stride
    return (
        Packing(segments, length, lead, gap * stride),
        Packing(y_offsets, (length + stride - 1) // stride, 0, gap),
    )


def _joined_geometry(geometry: Sequence[Any]) -> list[Any]:
    stride, counts, *rest = geometry
    return [stride, [0, 0, *counts[2:]], *rest]


def _joined(convolve: Callable[..., Tensor], *arguments: Any) -> Tensor:
    x, w, bias, history, segments, name, slope, _, *geometry = arguments
    if history is None and segments is None:
        return _composite.activate(convolve(x, w, bias, *geometry), name, slope)
    of_x, of_y = packings(x, segments, in_pairs(geometry))
    z = convolve(of_x.join(x, history), w, bias, *_joined_geometry(geometry))
    return _composite.activate(of_y.pack(z), name, slope)


def _joined_backward(
    convolve: Callable[..., Tensor], backward: Callable[..., Sequence[Tensor]], *arguments: Any
) -> list[Tensor]:
    x, w, dy, bias, history, segments, name, slope, wanted, *geometry = arguments
    if name != "none":
        z = _joined(convolve, x, w, bias, history, segments, *NONE, False, *geometry)
        dy = _composite.activation_gradient(dy, z, name, slope)
    if history is None and segments is None:
        return list(backward(x, w, dy, wanted[:3], *geometry))
    of_x, of_y = packings(x, segments, in_pairs(geometry))
    geometry = _joined_geometry(geometry)
    gradients = list(backward(of_x.join(x, history), w, of_y.join(dy), wanted[:3], *geometry))
    if wanted[3]:
        gradients.append(of_x.history(gradients[0]))
    return [of_x.pack(gradients[0]), *gradients[1:]] if wanted[0] else gradients


def _through_conv(*arguments: Any) -> Tensor:
    return _joined(_custom_ops.conv, *arguments)


def _through_conv_backward(*arguments: Any) -> list[Tensor]:
    return _joined_backward(_custom_ops.conv, _custom_ops.conv_backward, *arguments)


class _SequenceConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        ctx.save_for_backward(*arguments[:5])
        ctx.activation, ctx.geometry = arguments[5:7], arguments[8:]
        ctx.needs = [each is not None and each.requires_grad for each in arguments[:4]]
        with _private.below_autograd():
            return sequence_conv(*arguments)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, w, *others = ctx.saved_tensors
        wanted = [ctx.needs[0] or ctx.needs[3], *ctx.needs[1:]]  # dhistory comes only with dx.
        given = iter(
            sequence_conv_backward(x, w, dy, *others, *ctx.activation, wanted, *ctx.geometry)
        )
        gradients = [next(given) if want else None for want in wanted]
        return *gradients, *[None] * (4 + len(ctx.geometry))


def _under_autograd(*arguments: Any) -> Tensor:
    x, w, _, _, _, name, slope, _, *geometry = arguments
    if _private.in_forward_mode() or _custom_ops.is_counting_flops():
        return _through_conv(*arguments)
    if not is_differentiated(arguments[:4]):
        with _private.below_autograd():
            return sequence_conv(*arguments)
    if is_causal_depthwise(x, w, in_pairs(geometry)):
        return _SequenceConv.apply(*arguments)
    # Any other layer would pay for a second forward pass.
    z = _SequenceConv.apply(*arguments[:5], *NONE, *arguments[7:])
    return _composite.activate(z, name, slope)


def _backward_under_autograd(*arguments: Any) -> list[Tensor]:
    if is_differentiated(arguments[:5]) or _custom_ops.is_counting_flops():
        return _through_conv_backward(*arguments)
    with _private.below_autograd():
        return sequence_conv_backward(*arguments)


def _request(switches: Switches, *arguments: Any) -> Request:
    request = make_request(SEQUENCE, arguments[:5], in_pairs(arguments[8:]), [True], switches)
    return request._replace(activation=arguments[5:7], last=arguments[7])


def _backward_request(switches: Switches, *arguments: Any) -> Request:
    request = make_request(
        SEQUENCE_BACKWARD, arguments[:6], in_pairs(arguments[9:]), arguments[8], switches
    )
    return request._replace(activation=arguments[6:8])


def _fake(x: Tensor, w: Tensor, *arguments: Any) -> Tensor:
    last, *geometry = arguments[5:]
    return x.new_empty_strided(
        *Layout.dense(output_sizes(x.shape, w.shape, in_pairs(geometry)), last)
    )


def _backward_fake(x: Tensor, w: Tensor, dy: Tensor, *arguments: Any) -> list[Tensor]:
    bias, history, _, _, _, wanted, *_ = arguments
    return [
        x.new_empty_strided(*Layout.dense(like.shape, like.dim() > 1 and is_channels_last(like)))
        for like in itertools.compress((x, w, bias, history), wanted)
    ]


def _left(*arguments: Any) -> Tensor:
    return _fake(*arguments).copy_(_joined(_custom_ops.conv_in_pytorch, *arguments))


def _backward_left(*arguments: Any) -> list[Tensor]:
    theirs = _joined_backward(
        _custom_ops.conv_in_pytorch, _custom_ops.conv_backward_in_pytorch, *arguments
    )
    return [ours.copy_(each) for ours, each in zip(_backward_fake(*arguments), theirs, strict=True)]


def register() -> None:
    torch.library.register_fake(sequence_conv, _fake, lib=library)
    torch.library.register_fake(sequence_conv_backward, _backward_fake, lib=library)
    forward = _calls.make_kernel(range(5), _request, prepare_native, _left)
    all_four = _calls.make_kernel(range(6), _backward_request, prepare_native, _backward_left)

    def backward(*arguments: Any) -> list[Tensor]:
        return [gradient for gradient in all_four(*arguments) if gradient is not None]

    for device in ("CPU", "CUDA"):
        library.impl("sequence_conv", forward, device)
        _kernels.register(library, "sequence_conv_backward", device, backward)
    _kernels.register(library, "sequence_conv", "Autograd", _under_autograd)
    _kernels.register(library, "sequence_conv_backward", "Autograd", _backward_under_autograd)
    for key in ("FuncTorchDynamicLayerFrontMode", "Batched"):
        _kernels.register(library, "sequence_conv", key, _through_conv)
        _kernels.register(library, "sequence_conv_backward", key, _through_conv_backward)
