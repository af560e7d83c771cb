"""faltung::sequence_conv and sequence_conv_backward, for a layer whose first axis is causal.

They take a history, segments and an activation, and then fused_conv's other arguments. The second
returns those of dx, dw, db and dhistory that are wanted. It works the activation's input out again,
so that need not be kept. Their derivatives are in _sequence_derivatives.py.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from faltung._activation import NONE
from faltung._geometry import ZEROS, Geometry, output_sizes
from faltung._operations import SEQUENCE, SEQUENCE_BACKWARD
from faltung.torch import _calls, _composite, _fakes, _kernels
from faltung.torch._custom_ops import GEOMETRY, in_pairs, library
from faltung.torch._layouts import Layout, is_channels_last
from faltung.torch._native import Switches
from faltung.torch._packing import convolve_joined, packings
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


def in_pytorch(*arguments: Any) -> Tensor:
    x, w, bias, history, segments, name, slope, _, *geometry = arguments
    z = convolve_joined(_composite.conv, x, w, bias, history, segments, in_pairs(geometry))
    return _composite.activate(z, name, slope)


def backward_in_pytorch(*arguments: Any) -> list[Tensor]:
    x, w, dy, bias, history, segments, name, slope, wanted, *geometry = arguments
    if name != "none":
        z = in_pytorch(x, w, bias, history, segments, *NONE, False, *geometry)
        dy = _composite.activation_gradient(dy, z, name, slope)
    of_x, of_y, joined = packings(x, segments, in_pairs(geometry))
    gradients = _composite.conv_backward(
        of_x.join(x, history), w, of_y.join(dy), wanted[:3], joined
    )
    if wanted[3]:
        gradients.append(of_x.history(gradients[0]))
    return [of_x.pack(gradients[0]), *gradients[1:]] if wanted[0] else gradients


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
    return _fake(*arguments).copy_(in_pytorch(*arguments))


def _backward_left(*arguments: Any) -> list[Tensor]:
    theirs = backward_in_pytorch(*arguments)
    return [ours.copy_(each) for ours, each in zip(_backward_fake(*arguments), theirs, strict=True)]


def register() -> None:
    _fakes.register(library, sequence_conv, _fake)
    _fakes.register(library, sequence_conv_backward, _backward_fake)
    forward = _calls.make_kernel(range(5), _request, prepare_native, _left)
    all_four = _calls.make_kernel(range(6), _backward_request, prepare_native, _backward_left)

    def backward(*arguments: Any) -> list[Tensor]:
        return [gradient for gradient in all_four(*arguments) if gradient is not None]

    for device in ("CPU", "CUDA"):
        library.impl("sequence_conv", forward, device)
        _kernels.register(library, "sequence_conv_backward", device, backward)
