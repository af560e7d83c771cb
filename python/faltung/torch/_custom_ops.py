"""faltung::conv, conv_backward and fused_conv: the operators behind `faltung.torch.conv`.

They take a Geometry's fields, except that padding holds two counts for each axis: before and after.
Of dx, dw and db, the second returns just those that are wanted, since an operator cannot return
None. The third adds a residual and an activation, and is told whether y is to be channels-last.
Their derivatives are in _derivatives.py.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from faltung._geometry import Geometry, output_sizes
from faltung._operations import BACKWARD, FORWARD, FUSED
from faltung.torch import _calls, _composite, _fakes, _kernels, _private
from faltung.torch._layouts import Layout, layouts_like_inputs
from faltung.torch._native import Switches
from faltung.torch._prepare import prepare_native
from faltung.torch._prepared import Request
from faltung.torch._request import make_request

GEOMETRY = (
    "int[] stride, SymInt[] padding, int[] dilation, bool transposed, int[] output_padding, "
    "int groups, int[] padding_mode"
)
FUSED_ARGUMENTS = (
    "Tensor x, Tensor w, Tensor? bias, Tensor? residual, str activation, float slope, bool last, "
    + GEOMETRY
)

library = _kernels.new_library("faltung", "DEF")
for _schema in (
    f"conv(Tensor x, Tensor w, Tensor? bias, {GEOMETRY}) -> Tensor",
    f"conv_backward(Tensor x, Tensor w, Tensor dy, bool[] wanted, {GEOMETRY}) -> Tensor[]",
    f"fused_conv({FUSED_ARGUMENTS}) -> Tensor",
):
    # They take any strides, so Inductor is free to choose them.
    library.define(_schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))

conv = torch.ops.faltung.conv.default
conv_backward = torch.ops.faltung.conv_backward.default
fused_conv = torch.ops.faltung.fused_conv.default


def in_pairs(geometry: Sequence[Any]) -> Geometry:
    stride, counts, *rest = geometry
    return Geometry(stride, list(zip(counts[::2], counts[1::2], strict=True)), *rest)


def conv_in_pytorch(x: Tensor, w: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    return _composite.conv(x, w, bias, in_pairs(geometry))


def conv_backward_in_pytorch(
    x: Tensor, w: Tensor, dy: Tensor, wanted: list[bool], *geometry: Any
) -> list[Tensor]:
    return _composite.conv_backward(x, w, dy, wanted, in_pairs(geometry))


def fused_conv_apart(convolve: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """With the residual and the activation in PyTorch's operators."""
    x, w, bias, residual, activation, slope, _, *geometry = arguments
    y = convolve(x, w, bias, *geometry)
    return _composite.activate(y if residual is None else y + residual, activation, slope)


def is_counting_flops() -> bool:
    """FlopCounterMode takes an operator that it does not know to cost nothing."""
    modes = map(_private.dispatch_mode_at, range(_private.dispatch_mode_count()))
    return any(type(mode).__module__ == "torch.utils.flop_counter" for mode in modes)


def _conv_request(switches: Switches, *arguments: Any) -> Request:
    return make_request(FORWARD, arguments[:3], in_pairs(arguments[3:]), [True], switches)


def conv_backward_request(switches: Switches, *arguments: Any) -> Request:
    return make_request(BACKWARD, arguments[:3], in_pairs(arguments[4:]), arguments[3], switches)


def fused_conv_request(switches: Switches, *arguments: Any) -> Request:
    request = make_request(FUSED, arguments[:4], in_pairs(arguments[7:]), [True], switches)
    return request._replace(activation=arguments[4:6], last=arguments[6])


def fused_conv_left(*arguments: Any) -> Tensor:
    return fused_conv_fake(*arguments).copy_(fused_conv_apart(conv_in_pytorch, *arguments))


def _conv_left(*arguments: Any) -> Tensor:
    return _conv_fake(*arguments).copy_(conv_in_pytorch(*arguments))


def _conv_backward_left(*arguments: Any) -> list[Tensor]:
    pairs = zip(conv_backward_fake(*arguments), conv_backward_in_pytorch(*arguments), strict=True)
    return [ours.copy_(theirs) for ours, theirs in pairs]


def _layouts(x: Tensor, w: Tensor, geometry: Sequence[Any]) -> dict[str, Layout]:
    return layouts_like_inputs(x, w, output_sizes(x.shape, w.shape, in_pairs(geometry)))


def _conv_fake(x: Tensor, w: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    return x.new_empty_strided(*_layouts(x, w, geometry)["y"])


def fused_conv_fake(x: Tensor, w: Tensor, *arguments: Any) -> Tensor:
    last, *geometry = arguments[4:]
    return x.new_empty_strided(
        *Layout.dense(output_sizes(x.shape, w.shape, in_pairs(geometry)), last)
    )


def conv_backward_fake(
    x: Tensor, w: Tensor, dy: Tensor, wanted: list[bool], *geometry: Any
) -> list[Tensor]:
    layouts = _layouts(x, w, geometry)
    return [x.new_empty_strided(*layouts[n]) for n in itertools.compress(BACKWARD.outputs, wanted)]


def register() -> None:
    _fakes.register(library, conv, _conv_fake)
    _fakes.register(library, conv_backward, conv_backward_fake)
    _fakes.register(library, fused_conv, fused_conv_fake)
    fused = _calls.make_kernel(range(4), fused_conv_request, prepare_native, fused_conv_left)
    forward = _calls.make_kernel((0, 1, 2), _conv_request, prepare_native, _conv_left)
    all_three = _calls.make_kernel(
        (0, 1, 2), conv_backward_request, prepare_native, _conv_backward_left
    )

    def backward(*arguments: Any) -> list[Tensor]:
        return [gradient for gradient in all_three(*arguments) if gradient is not None]

    for device in ("CPU", "CUDA"):
        library.impl("conv", forward, device)
        library.impl("fused_conv", fused, device)
        _kernels.register(library, "conv_backward", device, backward)
