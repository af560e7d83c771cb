"""What happens when a call is first seen: checking it, laying out its results, and planning."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from faltung import _core, _nvidia
from faltung._policy import Policy
from faltung.torch._layouts import Layout, result_layouts
from faltung.torch._operations import Operation

_DTYPES = {
    torch.float32: _core.DType.f32,
    torch.float64: _core.DType.f64,
    torch.bfloat16: _core.DType.bf16,
    torch.float16: _core.DType.f16,
}


@dataclass(slots=True)
class Prepared:
    call: _core.Call | None  # None leaves the call to PyTorch.
    layouts: Sequence[Layout | None] = ()  # Of the results. None for one that is not wanted.
    workspace_size: int = 0
    provisional: bool = (
        False  # Planned while a graph was being captured, when nothing can be timed.
    )
    description: str = ""  # Of a call that is left to PyTorch,
    reason: str = ""  # and why it is.
    count: int = 0


def pytorch_settings() -> tuple[object, ...]:
    """Every switch of PyTorch's that `prepare` follows. The public getters are much slower."""
    return (
        torch._C._get_deterministic_algorithms(),
        torch._C._get_cudnn_deterministic(),
        torch._C._get_cudnn_enabled(),
        torch._C._get_mkldnn_enabled(),
        torch._C._get_fp32_precision_getter("cuda", "conv"),
    )


def current_stream(tensor: Tensor) -> int:
    return torch._C._cuda_getCurrentRawStream(tensor.get_device()) if tensor.is_cuda else 0


def prepare(
    operation: Operation,
    inputs: Sequence[Any],
    geometry: Sequence[Any],
    wanted: Sequence[bool],
    policy: Policy,
) -> Prepared:
    named = {name: t for name, t in zip(operation.inputs, inputs, strict=True) if t is not None}
    x, w = inputs[:2]
    stride, padding, dilation, transposed, output_padding, groups = geometry
    try:
        tensors = [(name, _view(name, tensor)) for name, tensor in named.items()]
        options = _core.Options(
            stride, [(p, p) for p in padding], dilation, groups, transposed, output_padding
        )
        y_sizes = _core.output_sizes(x.shape, w.shape, options)
        by_name = result_layouts(x, w, named.get("bias"), y_sizes, geometry)
        layouts = [
            by_name[name] if want else None
            for name, want in zip(operation.outputs, wanted, strict=True)
        ]
        results = {
            name: x.new_empty_strided(*layout)
            for name, layout in zip(operation.outputs, layouts, strict=True)
            if layout
        }
        tensors += [(name, _view(name, result)) for name, result in results.items()]

        if x.is_cuda and torch.version.cuda:
            _nvidia.load_libraries(int(torch.version.cuda.partition(".")[0]))
        depthwise = groups > 1 and groups in (x.shape[1], y_sizes[1])
        call = _core.Call(
            operation.kind,
            tensors,
            options,
            _follow_pytorch(policy, x, depthwise).to_core(),
            functools.partial(_borrow, x),
            current_stream(x),
            torch.get_num_threads(),
        )
    except _core.ArgumentError as error:
        # PyTorch has either an answer of its own or the error that its users expect.
        shapes = " ".join(f"{name}={'x'.join(map(str, t.shape))}" for name, t in named.items())
        dtype = str(x.dtype).removeprefix("torch.")
        return Prepared(
            None, description=f"{operation.kind.name} {dtype} {shapes}", reason=str(error)
        )
    return Prepared(call, layouts, call.workspace_size, provisional=_is_capturing(x))


def _view(name: str, tensor: Tensor) -> _core.Tensor:
    if tensor.dtype not in _DTYPES:
        raise _core.ArgumentError(f"{name}: expected f32, f64, bf16 or f16, got {tensor.dtype}")
    if tensor.numel() == 0:
        raise _core.ArgumentError(f"{name} is empty")
    if tensor.is_cpu:
        device = _core.Device.cpu()
    elif tensor.is_cuda and torch.version.cuda:
        device = _core.Device.cuda(tensor.get_device())
    else:
        raise _core.ArgumentError(f"{name}: expected a CPU or an NVIDIA GPU, got {tensor.device}")
    return _core.Tensor(
        tensor.data_ptr(), _DTYPES[tensor.dtype], device, tensor.shape, tensor.stride()
    )


def _follow_pytorch(policy: Policy, x: Tensor, depthwise: bool) -> Policy:
    deterministic, cudnn_deterministic, cudnn, _, precision = pytorch_settings()
    if deterministic or (x.is_cuda and cudnn_deterministic):
        policy = policy._replace(deterministic=True)
    if policy.math.tf32 is None and x.is_cuda and cudnn and precision == "tf32" and not depthwise:
        policy = policy._replace(math=policy.math._replace(tf32=True))
    return policy


def _borrow(like: Tensor, size: int) -> tuple[Tensor, int] | None:
    try:
        block = like.new_empty(size, dtype=torch.uint8)
    except RuntimeError:  # The CPU's allocator does not raise torch.OutOfMemoryError.
        return None
    return block, block.data_ptr()


def _is_capturing(x: Tensor) -> bool:
    if not x.is_cuda:
        return False
    with torch.cuda.device(x.device):
        return torch.cuda.is_current_stream_capturing()
