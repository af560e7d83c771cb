"""Differentiable convolutions with what PyTorch lacks: more paddings, an epilogue, sequences."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from faltung._activation import NONE, Activation, Named, make_activation
from faltung._core import ArgumentError
from faltung._geometry import (
    REPLICATE,
    Geometry,
    Padding,
    PaddingMode,
    PerAxis,
    make_geometry,
    with_counts,
)
from faltung.torch import (
    _composite,
    _custom_ops,
    _derivatives,
    _private,
    _sequence_derivatives,
    _sequence_ops,
)
from faltung.torch._layouts import is_channels_last
from faltung.torch._packing import convolve_joined, packings
from faltung.torch._sequence_checks import causal_geometry, check_history, offsets_for
from faltung.torch._sequence_ops import sequence_conv

_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_HAS_OPERATORS = not _private.missing
if _HAS_OPERATORS:
    _custom_ops.register()
    _derivatives.register()
    _sequence_ops.register()
    _sequence_derivatives.register()


def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: PaddingMode = "zeros",
    activation: Activation = None,
    residual: Tensor | None = None,
    history: Tensor | None = None,
    return_history: bool = False,
    segments: Tensor | Sequence[int] | None = None,
) -> Tensor | Any:
    """`faltung.conv` for wherever `F.conv2d` works: autograd, torch.func, compilers and exporters.

    The result is channels-last if x is. This runs through faltung whether or not the drop-in is on,
    under the drop-in's policy if it is. Traces, exports, and tensors that faltung has no kernels
    for get PyTorch's own operators instead.
    """
    if any(isinstance(tensor, Proxy) for tensor in (x, w, bias, residual, history, segments)):
        options: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation}
        options |= {"groups": groups, "activation": activation, "residual": residual}
        options |= {"history": history, "return_history": return_history, "segments": segments}
        return _record(conv, x, w, bias, padding_mode=padding_mode, **options)
    geometry = make_geometry(w.shape, stride, padding, dilation, False, 0, groups, padding_mode)
    layer = (x, w, bias, residual, make_activation(activation), geometry)
    if history is None and segments is None and not return_history:
        return _with_epilogue(*layer)
    return _in_sequence(*layer, history, segments, return_history)


def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: PaddingMode = "zeros",
    activation: Activation = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`faltung.conv_transpose`, in the same way as `faltung.torch.conv`."""
    if any(isinstance(tensor, Proxy) for tensor in (x, w, bias, residual)):
        options: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation}
        options |= {"groups": groups, "activation": activation, "residual": residual}
        options |= {"output_padding": output_padding, "padding_mode": padding_mode}
        return _record(conv_transpose, x, w, bias, **options)
    rest = (output_padding, groups, padding_mode)
    geometry = make_geometry(w.shape, stride, padding, dilation, True, *rest)
    return _with_epilogue(x, w, bias, residual, make_activation(activation), geometry)


def _record(function: Any, *tensors: Any, **options: Any) -> Tensor:
    """torch.fx.symbolic_trace knows no sizes, so the whole call becomes one node."""
    return handle_torch_function(function, (*tensors, *options.values()), *tensors, **options)


def _with_epilogue(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: Named,
    geometry: Geometry,
) -> Tensor:
    if residual is None and activation == NONE:
        return _convolve(x, w, bias, geometry)
    given = [each for each in (x, w, bias, residual) if each is not None]
    if x.dim() == w.dim() and _is_for_faltung(given) and not any(t.is_complex() for t in given):
        tensors = [None if each is None else _autocast(each) for each in (x, w, bias, residual)]
        arguments = _as_arguments(x, w, geometry)
        return _custom_ops.fused_conv(*tensors, *activation, is_channels_last(x), *arguments)

    return _finish(_convolve(x, w, bias, geometry), residual, activation)


def _in_sequence(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: Named,
    geometry: Geometry,
    history: Tensor | None,
    segments: Any,
    return_history: bool,
) -> Any:
    if history is not None and not isinstance(history, Tensor):
        raise ArgumentError(f"history: expected a tensor, got {type(history).__name__}")
    batched = x.dim() == w.dim()
    if not batched:
        _check_axes(x, w)
        x, residual = x.unsqueeze(0), None if residual is None else residual.unsqueeze(0)
        history = history.unsqueeze(0) if history is not None and segments is None else history
    geometry = causal_geometry(
        geometry, [operator.index(size) for size in w.shape], history, segments
    )
    x, history = _autocast(x), None if history is None else _autocast(history)
    segments = None if segments is None else offsets_for(x, segments)
    of_x = packings(x, segments, geometry)[0]
    if history is not None:
        check_history(history, x, segments, of_x.lead)

    y = _convolve_sequences(x, w, bias, residual, activation, geometry, history, segments)
    y = y if batched else y.squeeze(0)
    if not return_history:
        return y
    if geometry.padding_mode[0] == REPLICATE:
        if not torch.jit.is_tracing() and x.shape[2] == 0:  # type: ignore[attr-defined]
            return y, None  # The first position, which stands in for it, is still to come.
        history = x[:, :, :1].expand(-1, -1, of_x.lead, *x.shape[3:])
    history = of_x.ends(x, history)
    return y, history if batched or segments is not None else history.squeeze(0)


def _convolve_sequences(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: Named,
    geometry: Geometry,
    history: Tensor | None,
    segments: Tensor | None,
) -> Tensor:
    if not torch.jit.is_tracing() and x.shape[2] == 0:  # type: ignore[attr-defined]
        # A convolution needs a window, so this has one that is then cut off.
        x = torch.cat([x, x.new_zeros(*x.shape[:2], 1, *x.shape[3:])], 2)
        return _finish(_convolve(x, w, bias, geometry)[:, :, :0], residual, activation)
    if (history is None and segments is None) or geometry.padding[0][0] == 0:
        return _with_epilogue(x, w, bias, residual, activation, geometry)
    given = [each for each in (x, w, bias, history) if each is not None]
    if not _is_for_faltung(given) or x.is_complex():
        z = convolve_joined(_convolve, x, w, bias, history, segments, geometry)
        return _finish(z, residual, activation)
    tensors = (x, _autocast(w), None if bias is None else _autocast(bias), history, segments)
    fused = activation if residual is None else NONE
    y = sequence_conv(*tensors, *fused, is_channels_last(x), *_as_arguments(x, w, geometry))
    return y if residual is None else _finish(y, residual, activation)


def _finish(y: Tensor, residual: Tensor | None, activation: Named) -> Tensor:
    if residual is not None:
        if not torch.jit.is_tracing() and residual.shape != y.shape:  # type: ignore[attr-defined]
            sizes = [list(each.shape) for each in (y, residual)]
            raise ArgumentError(f"residual: expected sizes {sizes[0]}, got {sizes[1]}")
        y = y + _autocast(residual)
    return _composite.activate(y, *activation)


def _convolve(x: Tensor, w: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    if x.dim() != w.dim():
        _check_axes(x, w)
        return _convolve(x.unsqueeze(0), w, bias, geometry).squeeze(0)
    tensors = [x, w] if bias is None else [x, w, bias]
    if not _is_for_faltung(tensors):
        return _in_pytorch(x, w, bias, geometry)
    if not all(tensor.is_complex() for tensor in tensors):
        bias = None if bias is None else _autocast(bias)
        return _in_faltung(_autocast(x), _autocast(w), bias, geometry)

    def product(x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
        return _in_faltung(x, w, bias, geometry)

    real_bias, imaginary_bias = (None, None) if bias is None else (bias.real, bias.imag)
    return torch.complex(
        product(x.real, w.real, real_bias) - product(x.imag, w.imag),
        product(x.real, w.imag, imaginary_bias) + product(x.imag, w.real),
    )


def _check_axes(x: Tensor, w: Tensor) -> None:
    if w.dim() - x.dim() not in (0, 1):
        raise ArgumentError(
            f"x: expected {w.dim()} axes, as w has, or one fewer without a batch, got {x.dim()}"
        )


def _is_for_faltung(tensors: list[Tensor]) -> bool:
    if not _HAS_OPERATORS or _private.is_exporting() or torch.jit.is_tracing():  # type: ignore[attr-defined]
        return False
    # Elsewhere the operators' kernels for autograd see to this.
    in_inference = not torch.compiler.is_compiling() and torch.is_inference_mode_enabled()
    if in_inference and _custom_ops.is_counting_flops():
        return False
    return all(
        (tensor.is_cpu or tensor.is_cuda)
        and (tensor.dtype in _DTYPES or tensor.is_complex())
        and tensor.layout == torch.strided
        and _is_plain(type(tensor))
        for tensor in tensors
    )


def _is_plain(kind: type[Tensor]) -> bool:
    """A subclass with a dispatch of its own knows only PyTorch's operators."""
    if kind is Tensor or kind is torch.nn.Parameter:
        return True
    return kind.__torch_dispatch__ is Tensor.__torch_dispatch__


def _in_faltung(x: Tensor, w: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    return _custom_ops.conv(x, w, bias, *_as_arguments(x, w, geometry))


def _as_arguments(x: Tensor, w: Tensor, geometry: Geometry) -> tuple[Any, ...]:
    stride, padding, *rest = with_counts(geometry, x.shape[2:], w.shape[2:])
    return stride, [count for pair in padding for count in pair], *rest


def _in_pytorch(x: Tensor, w: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    stride, asked, dilation, transposed, _, groups, modes = geometry
    kernel = [operator.index(size) for size in w.shape[2:]]  # The tracer gives sizes as tensors.
    _, pairs, _, _, output_padding, *_ = with_counts(geometry, x.shape[2:], kernel)
    pairs, copies = list(pairs), False
    for axis, word in enumerate(asked):
        if word == "same" and stride[axis] > 1 and not transposed:
            # This follows x's size, and a convolution's own padding is a constant of a trace. A
            # fixed total, whose end no window may reach, keeps y's size a plain quotient.
            before = pairs[axis][0]
            pairs[axis], copies = (before, dilation[axis] * (kernel[axis] - 1) - before), True
    if copies:
        x, pairs = _composite.pad(x, pairs, modes), [(0, 0)] * len(pairs)
    geometry = Geometry(stride, pairs, dilation, transposed, output_padding, groups, modes)
    return _composite.conv(x, w, bias, geometry)


def _autocast(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    if eligible and not tensor.is_meta and torch.is_autocast_enabled(device):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor
