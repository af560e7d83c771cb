"""The three operators that the drop-in replaces in PyTorch's dispatcher.

The first two sit on the device keys, below autograd, autocast, vmap and the compiler, so all of
those keep working as they are. The third is composite in PyTorch, and is replaced above autograd.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._C._dynamo import eval_frame
from torch.autograd import forward_ad

from faltung._operations import BACKWARD, DOUBLE_BACKWARD, FORWARD
from faltung._policy import Policy
from faltung.torch import _calls, _double_backward
from faltung.torch._calls import Results
from faltung.torch._prepare import prepare_like_pytorch

aten = torch.ops.aten

# The dispatcher passes PyTorch's long argument lists by position. In each of them, `geometry` is
# stride, padding, dilation, transposed, output_padding and groups.


class Overrides:
    """In force from construction until `remove`."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._pytorch = {
            (name, key): torch.library.get_kernel(f"aten::{name}", key)
            for name in ("convolution", "convolution_backward")
            for key in (DispatchKey.CPU, DispatchKey.CUDA)
        }
        self._library: Any = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for device in ("CPU", "CUDA"):
                self._library.impl("convolution", self._forward, device)
                self._library.impl("convolution_backward", self._backward, device)
                self._library.impl(
                    "_convolution_double_backward",
                    self._double_backward,
                    f"Autograd{device}",
                    with_keyset=True,
                )

    def remove(self) -> None:
        self._library._destroy()

    def _forward(self, x: Tensor, w: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor | None:
        results = _calls.run(
            prepare_like_pytorch, FORWARD, (x, w, bias), geometry, (True,), self.policy
        )
        if results is None:
            return self._leave_to_pytorch("convolution", x, w, bias, *geometry)
        return results[0]

    def _backward(self, dy: Tensor, x: Tensor, w: Tensor, bias_sizes: Any, *rest: Any) -> Results:
        results = _calls.run(
            prepare_like_pytorch, BACKWARD, (x, w, dy), rest[:-1], rest[-1], self.policy
        )
        if results is None:
            return self._leave_to_pytorch("convolution_backward", dy, x, w, bias_sizes, *rest)
        return results

    def _double_backward(self, keys: DispatchKeySet, *arguments: Any) -> Results:
        ddx, ddw, ddb, dy, w, x, *geometry, wanted = arguments
        inputs = (x, w, dy, ddx, ddw, ddb)
        if _is_observed(keys, inputs):
            return _double_backward.from_first_order(
                lambda x, w, bias: aten.convolution(x, w, bias, *geometry),
                lambda x, w, dy, mask: aten.convolution_backward(dy, x, w, None, *geometry, mask),
                inputs,
                wanted,
            )
        wanted = _double_backward.with_terms(inputs, wanted)
        results = _calls.run(
            prepare_like_pytorch, DOUBLE_BACKWARD, inputs, geometry, wanted, self.policy
        )
        if results is None:
            return aten._convolution_double_backward.default.decompose(*arguments)
        return results

    def _leave_to_pytorch(self, name: str, first: Tensor, *rest: Any) -> Any:
        key = DispatchKey.CUDA if first.is_cuda else DispatchKey.CPU
        return self._pytorch[name, key].call_boxed(DispatchKeySet(key), first, *rest)


def _is_observed(keys: DispatchKeySet, inputs: Sequence[Tensor | None]) -> bool:
    """Whether autograd, a transform or a tensor subclass must see the operations that are run."""
    below_autograd = (keys & torch._C._after_autograd_keyset).highestPriorityTypeId()
    return (
        below_autograd not in (DispatchKey.CPU, DispatchKey.CUDA)
        or forward_ad._current_level >= 0
        or (torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs))
    )


# At a graph break torch.compile traces the next Python frame that it meets, which may be one of
# these kernels. Unlike torch.compiler.disable, this mark costs nothing at each call.
for _kernel in (Overrides._forward, Overrides._backward, Overrides._double_backward):
    _skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(_kernel.__code__, eval_frame._FrameExecStrategy(_skip, _skip))
