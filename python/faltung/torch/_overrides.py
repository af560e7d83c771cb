"""The three convolution operators that the drop-in replaces in PyTorch's dispatcher.

The first two sit on the device keys, below autograd, autocast, vmap and the compiler, so all of
those keep working as they are. The forward one is aten::_convolution, which aten::convolution
calls: that is what the tracer records, and so what a traced module runs. The third is composite in
PyTorch, and is replaced above autograd.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from faltung import _core
from faltung._operations import BACKWARD, DOUBLE_BACKWARD, FORWARD
from faltung.torch import _calls, _double_backward, _kernels, _metal, _native, _private
from faltung.torch._calls import Results
from faltung.torch._dispatcher import DEVICES, Override, operator_named, original
from faltung.torch._layouts import Layout
from faltung.torch._native import Switches
from faltung.torch._prepare import prepare_like_pytorch
from faltung.torch._prepared import Request
from faltung.torch._pytorch_layouts import layouts_like_pytorch
from faltung.torch._request import in_full, make_request

aten = torch.ops.aten

# The dispatcher passes PyTorch's long argument lists by position. In each of them, `geometry` is
# stride, padding, dilation, transposed, output_padding and groups.


def overrides() -> list[Override]:
    """While the drop-in is off, they hand every call to PyTorch."""
    forward, backward, _ = _make_kernels()
    _kernels.hide_from_compiler(_double_backward_kernel)
    second = _core.exit_safe(_double_backward_kernel)
    return [
        override
        for device in DEVICES
        for override in (
            Override("_convolution", device, forward),
            Override("convolution_backward", device, backward),
            Override("_convolution_double_backward", f"Autograd{device}", second, with_keyset=True),
        )
    ]


@functools.cache
def metal_overrides() -> list[Override]:
    """PyTorch composes the double backward of these two."""
    return [
        _metal.override("_convolution", _forward_request),
        _metal.override("convolution_backward", _backward_request),
    ]


@functools.cache
def _make_kernels() -> list[Any]:
    def first_order(name: str, positions: Sequence[int], request_of: Any) -> Any:
        return _calls.make_kernel(
            positions, request_of, prepare_like_pytorch, original(name), operator_named(name)
        )

    return [
        first_order("_convolution", (0, 1, 2), _forward_request),
        first_order("convolution_backward", (1, 2, 0), _backward_request),
        _calls.make_kernel(range(6), _second_request, prepare_like_pytorch, lambda *_: None),
    ]


def _forward_request(switches: Switches, *arguments: Any) -> Request | None:
    x, w, bias, *geometry, _benchmark, deterministic, cudnn, tf32 = arguments
    # A traced module brings the switches of its tracing. The stricter of each pair holds.
    switches = switches._replace(
        cudnn_deterministic=switches.cudnn_deterministic or deterministic,
        cudnn=switches.cudnn and cudnn,
        precision=switches.precision if tf32 else None,
    )
    return switches.policy and make_request(FORWARD, (x, w, bias), geometry, [True], switches)


def _backward_request(switches: Switches, *arguments: Any) -> Request | None:
    dy, x, w, _bias_sizes, *geometry, wanted = arguments
    return switches.policy and make_request(BACKWARD, (x, w, dy), geometry, wanted, switches)


def _second_request(switches: Switches, *arguments: Any) -> Request | None:
    *geometry, wanted = arguments[6:]
    inputs = arguments[:6]
    return switches.policy and make_request(DOUBLE_BACKWARD, inputs, geometry, wanted, switches)


def _double_backward_kernel(keys: Any, *arguments: Any) -> Results:
    ddx, ddw, ddb, dy, w, x, *geometry, wanted = arguments
    inputs = (x, w, dy, ddx, ddw, ddb)
    wanted = _double_backward.with_terms(inputs, wanted)
    below_autograd = (keys & _private.after_autograd_keyset).highestPriorityTypeId()
    is_plain = below_autograd in (torch.DispatchKey.CPU, torch.DispatchKey.CUDA)
    results = None
    with _private.no_torch_function():
        # Without ddx and ddw, PyTorch's answer is a view of ddb.
        if _native.drop_in.policy is None or (ddx is None and ddw is None):
            pass
        elif is_plain and not _double_backward.is_differentiated(inputs):
            results = _make_kernels()[2](*inputs, *geometry, wanted)
        elif not is_plain:
            results = _in_operators(inputs, geometry, wanted)
        elif x.numel() and w.numel():
            results = _in_operators(inputs, geometry, wanted)
            results = _with_strides_of_pytorch(results, inputs, geometry, wanted)
        if results is None:
            return _private.convolution_double_backward.decompose(*arguments)
    return results


def _in_operators(inputs: Sequence[Any], geometry: Sequence[Any], wanted: list[bool]) -> Results:
    """The double backward for autograd, a transform or a tensor subclass, which must see it run."""
    return _double_backward.from_first_order(
        lambda x, w, bias: aten.convolution(x, w, bias, *geometry),
        lambda x, w, dy, mask: aten.convolution_backward(dy, x, w, None, *geometry, mask),
        inputs,
        wanted,
    )


def _with_strides_of_pytorch(
    results: Results, inputs: Sequence[Any], geometry: Sequence[Any], wanted: list[bool]
) -> Results:
    named = {n: t for n, t in zip(DOUBLE_BACKWARD.inputs, inputs, strict=True) if t is not None}
    geometry = in_full(geometry, named["w"].dim() - 2)
    layouts = layouts_like_pytorch(DOUBLE_BACKWARD, named, geometry, wanted)
    return tuple(
        result
        if result is None or Layout.of(result) == layouts[name]
        else result.new_empty_strided(*layouts[name]).copy_(result)
        for name, result in zip(DOUBLE_BACKWARD.outputs, results, strict=True)
    )
