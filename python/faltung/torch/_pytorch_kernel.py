"""PyTorch's own CPU kernel as a candidate, for processors on which it beats faltung's.

The planner hands it bare memory. PyTorch can write only into tensors that it allocates, so each
result is then copied, and that copy is timed with it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

from faltung import _core

RECIPE = "cpu.pytorch"

# Taken on import, which is before the drop-in can have replaced them.
_convolution = torch.library.get_kernel("aten::convolution", DispatchKey.CPU)
_backward = torch.library.get_kernel("aten::convolution_backward", DispatchKey.CPU)
_CPU = DispatchKeySet(DispatchKey.CPU)

_DTYPES = {
    _core.DType.f32: torch.float32,
    _core.DType.f64: torch.float64,
    _core.DType.bf16: torch.bfloat16,
    _core.DType.f16: torch.float16,
}


@functools.cache
def planner() -> _core.Planner:
    """Has faltung's solvers, and PyTorch's kernel."""
    dtypes = [_core.DType.f32, _core.DType.f64]
    # Without the instructions for them, these are so slow that even timing them would hurt.
    if torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        if torch.ops.mkldnn._is_mkldnn_bf16_supported():
            dtypes.append(_core.DType.bf16)
        if torch.ops.mkldnn._is_mkldnn_fp16_supported():
            dtypes.append(_core.DType.f16)
    return _core.planner_with_pytorch(dtypes, str(torch.__version__))


def run(job: _core.PyTorchPass) -> None:
    x, w, y = _wrap(job.x), _wrap(job.w), _wrap(job.y)
    bias = None if job.bias is None else _wrap(job.bias)
    geometry = job.stride, job.padding, job.dilation, job.transposed, job.output_padding, job.groups
    source, result = (y, x) if job.transposed else (x, y)

    def backward(*wanted: bool) -> Sequence[Any]:
        sizes = None if bias is None else bias.shape
        gradients: Sequence[Any] = _backward.call_boxed(
            _CPU, result, source, w, sizes, *geometry, wanted
        )
        return gradients

    if job.written == "w":
        _, dw, db = backward(False, True, bias is not None)
        w.copy_(dw)
        if bias is not None:
            bias.copy_(db)
    elif job.written == "y" or job.transposed:
        result.copy_(_convolution.call_boxed(_CPU, source, w, bias, *geometry))
    else:
        source.copy_(backward(True, False, False)[0])


def _wrap(view: _core.Tensor) -> Tensor:
    tensor = torch.empty(0, dtype=_DTYPES[view.dtype], device="cpu")
    reach = 1 + sum((size - 1) * step for size, step in zip(view.sizes, view.strides, strict=True))
    storage = torch._C._construct_storage_from_data_pointer(
        view.address, tensor.device, reach * tensor.element_size()
    )
    return tensor.set_(storage, 0, view.sizes, view.strides)
