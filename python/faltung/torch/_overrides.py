"""The three operators that the drop-in replaces in PyTorch's dispatcher.

The first two sit on the device keys, below autograd, autocast, vmap and the compiler, so all of
those keep working as they are. The forward one is aten::_convolution, which aten::convolution
calls: that is what the tracer records, and so what a traced module runs. The third is composite in
PyTorch, and is replaced above autograd.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from faltung._operations import BACKWARD, DOUBLE_BACKWARD, FORWARD
from faltung._policy import Policy
from faltung.torch import _calls, _double_backward, _kernels, _private
from faltung.torch._calls import Results
from faltung.torch._layouts import Layout
from faltung.torch._prepare import prepare_like_pytorch
from faltung.torch._pytorch_layouts import layouts_like_pytorch
from faltung.torch._request import in_full, switches

aten = torch.ops.aten

_DEVICES = ("CPU", "CUDA")

# The dispatcher passes PyTorch's long argument lists by position. In each of them, `geometry` is
# stride, padding, dilation, transposed, output_padding and groups.


class Overrides:
    """In force from construction until `remove`. If construction fails, nothing has changed."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._keys = {
            d: _private.DispatchKeySet(getattr(_private.DispatchKey, d)) for d in _DEVICES
        }
        self._pytorch = {
            (name, device): torch.library.get_kernel(f"aten::{name}", device)
            for name in ("_convolution", "convolution_backward")
            for device in _DEVICES
        }
        self._library = _kernels.new_library("aten", "IMPL")
        try:
            self._register()
        except BaseException:
            self.remove()
            raise

    def remove(self) -> None:
        _private.destroy_library(self._library)

    def _register(self) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for device in _DEVICES:
                _kernels.register(self._library, "_convolution", device, self._forward)
                _kernels.register(self._library, "convolution_backward", device, self._backward)
                _kernels.register(
                    self._library,
                    "_convolution_double_backward",
                    f"Autograd{device}",
                    self._double_backward,
                    with_keyset=True,
                )

    def _forward(self, x: Tensor, w: Tensor, bias: Tensor | None, *rest: Any) -> Tensor | None:
        # After the geometry come cuDNN's switches: benchmark, deterministic, enabled and TF32.
        results = _calls.run(
            prepare_like_pytorch,
            FORWARD,
            (x, w, bias),
            rest[:6],
            (True,),
            self.policy,
            switches(rest[7], rest[8], rest[9]),
        )
        if results is None:
            return self._leave_to_pytorch("_convolution", x, w, bias, *rest)
        return results[0]

    def _backward(self, dy: Tensor, x: Tensor, w: Tensor, bias_sizes: Any, *rest: Any) -> Results:
        results = _calls.run(
            prepare_like_pytorch, BACKWARD, (x, w, dy), rest[:6], rest[6], self.policy, switches()
        )
        if results is None:
            return self._leave_to_pytorch("convolution_backward", dy, x, w, bias_sizes, *rest)
        return results

    def _double_backward(self, keys: Any, *arguments: Any) -> Results:
        ddx, ddw, ddb, dy, w, x, *geometry, wanted = arguments
        inputs = (x, w, dy, ddx, ddw, ddb)
        wanted = _double_backward.with_terms(inputs, wanted)
        below_autograd = (keys & _private.after_autograd_keyset).highestPriorityTypeId()
        is_plain = below_autograd in (_private.DispatchKey.CPU, _private.DispatchKey.CUDA)
        results = None
        with _private.no_torch_function():
            if ddx is None and ddw is None:
                pass  # PyTorch's answer is a view of ddb.
            elif is_plain and not _double_backward.is_differentiated(inputs):
                results = _calls.run(
                    prepare_like_pytorch,
                    DOUBLE_BACKWARD,
                    inputs,
                    geometry,
                    wanted,
                    self.policy,
                    switches(),
                )
            elif not is_plain:
                results = _in_operators(inputs, geometry, wanted)
            elif x.numel() and w.numel():
                results = _in_operators(inputs, geometry, wanted)
                results = _with_strides_of_pytorch(results, inputs, geometry, wanted)
            if results is None:
                return _private.convolution_double_backward.decompose(*arguments)
        return results

    def _leave_to_pytorch(self, name: str, first: Tensor, *rest: Any) -> Any:
        with _private.no_torch_function():
            device = "CUDA" if first.is_cuda else "CPU"
            return self._pytorch[name, device].call_boxed(self._keys[device], first, *rest)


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
