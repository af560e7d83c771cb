"""What happens when a call is first seen: checking it, laying out its results, and planning."""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from faltung import _core, _nvidia
from faltung._geometry import Geometry
from faltung._operations import BACKWARD, FORWARD, SHAPED_LIKE, Operation
from faltung._policy import Policy
from faltung.torch import _pytorch_kernel
from faltung.torch._layouts import Layout, layouts_like_inputs, layouts_like_pytorch

_DTYPES = {
    torch.float32: _core.DType.f32,
    torch.float64: _core.DType.f64,
    torch.bfloat16: _core.DType.bf16,
    torch.float16: _core.DType.f16,
}

Block = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # Sizes, strides and dtype.


@dataclass(slots=True)
class Prepared:
    call: _core.Call | None  # None leaves the call to PyTorch.
    blocks: Sequence[Block | None] = ()  # Each result, and then the workspace. None if not needed.
    gpu: int | None = None  # Its index.
    provisional: bool = False  # Planned during a graph's capture, when nothing can be timed.
    description: str = ""  # Of a call that is left to PyTorch,
    reason: str = ""  # and why it is.
    count: int = 0


def pytorch_settings() -> tuple[object, ...]:
    """Every switch of PyTorch's that planning follows. The public getters are much slower."""
    return (
        torch._C._get_deterministic_algorithms(),
        torch._C._get_cudnn_deterministic(),
        torch._C._get_cudnn_enabled(),
        torch._C._get_mkldnn_enabled(),
        torch._C._get_fp32_precision_getter("cuda", "conv"),
    )


def current_stream(tensor: Tensor) -> int:
    return torch._C._cuda_getCurrentRawStream(tensor.get_device()) if tensor.is_cuda else 0


def prepare_like_pytorch(
    operation: Operation,
    inputs: Sequence[Any],
    geometry: Sequence[Any],
    wanted: Sequence[bool],
    policy: Policy,
) -> Prepared:
    """For the drop-in. Where faltung declines, PyTorch has an answer or the expected error."""
    named = _named(operation, inputs)
    x, w = inputs[:2]
    stride, padding, *rest = geometry
    in_pairs = Geometry(stride, [(p, p) for p in padding], *rest)
    try:
        for name, tensor in named.items():
            _view(name, tensor)
            if tensor.numel() == 0:
                raise _core.ArgumentError(f"{name} is empty")
        y_sizes = _core.output_sizes(x.shape, w.shape, in_pairs.to_core())
        layouts = layouts_like_pytorch(x, w, named.get("bias"), y_sizes, geometry)
        prepared = _plan(operation, named, in_pairs, wanted, policy, layouts)
        if not (_is_all_pytorch(prepared) and _was_timed_as_given(w, y_sizes, geometry)):
            return prepared
        reason = "it was the fastest"  # And called directly, its results need no copy.
    except _core.Error as error:
        # On AMD that includes not having opted in, and having no plan that passes its check.
        if not (isinstance(error, _core.ArgumentError) or (x.is_cuda and torch.version.hip)):
            raise
        reason = str(error)
    shapes = " ".join(f"{name}={'x'.join(map(str, t.shape))}" for name, t in named.items())
    description = f"{operation.kind.name} {str(x.dtype).removeprefix('torch.')} {shapes}"
    return Prepared(None, description=description, reason=reason, provisional=_is_capturing(x))


def _is_all_pytorch(prepared: Prepared) -> bool:
    plans = prepared.call.plans if prepared.call else []
    return {plan.recipe for plan in plans} == {_pytorch_kernel.RECIPE}


def _was_timed_as_given(w: Tensor, y_sizes: Sequence[int], geometry: Sequence[Any]) -> bool:
    """A problem forgets what has no effect on the result, but PyTorch's speed depends on it."""
    stride, _, dilation, transposed, *_ = geometry
    idle_stride = 1 in y_sizes[2:] and max(stride) > 1
    idle_dilation = 1 in w.shape[2:] and max(dilation) > 1
    return not (transposed or idle_stride or idle_dilation)


def prepare_native(
    operation: Operation,
    inputs: Sequence[Any],
    geometry: Sequence[Any],
    wanted: Sequence[bool],
    policy: Policy,
) -> Prepared:
    """For faltung's own operators, whose padding comes in pairs."""
    x, w = inputs[:2]
    in_pairs = Geometry(*geometry)
    layouts = layouts_like_inputs(x, w, _core.output_sizes(x.shape, w.shape, in_pairs.to_core()))
    return _plan(operation, _named(operation, inputs), in_pairs, wanted, policy, layouts)


def _named(operation: Operation, inputs: Sequence[Any]) -> dict[str, Tensor]:
    return {name: t for name, t in zip(operation.inputs, inputs, strict=True) if t is not None}


def _plan(
    operation: Operation,
    inputs: dict[str, Tensor],
    geometry: Geometry,
    wanted: Sequence[bool],
    policy: Policy,
    layouts: dict[str, Layout],
) -> Prepared:
    x = inputs["x"]
    if x.is_cuda and torch.version.cuda:
        _nvidia.load_libraries(torch.version.cuda)
    depthwise = geometry.groups > 1 and geometry.groups in (x.shape[1], layouts["y"][0][1])
    borrow = functools.partial(_borrow, x)
    core_policy = _follow_pytorch(policy, x, depthwise).to_core()
    capturing = _is_capturing(x)

    results = _results(x, operation, wanted, layouts)
    views = _views(inputs | results)
    if x.is_cuda and not capturing and any(gradients := _gradients_to_come(operation, inputs)):
        # Then all three passes compile at once. What fails here fails again if it is really asked.
        with contextlib.suppress(_core.Error, torch.OutOfMemoryError):
            backward = {"x": x, "w": inputs["w"], "dy": results["y"]}
            backward |= _results(x, BACKWARD, gradients, layouts)
            calls = [(operation.kind, views), (BACKWARD.kind, _views(backward))]
            _core.plan_together(calls, geometry.to_core(), core_policy, borrow, current_stream(x))

    call = _core.Call(
        operation.kind,
        views,
        geometry.to_core(),
        core_policy,
        borrow,
        current_stream(x),
        torch.get_num_threads(),
        _pytorch_kernel.planner() if x.is_cpu else None,
    )
    blocks: list[Block | None] = [
        (*layouts[SHAPED_LIKE[name]], x.dtype) if name in results else None
        for name in operation.outputs
    ]
    blocks.append(((call.workspace_size,), (1,), torch.uint8) if call.workspace_size else None)
    return Prepared(call, blocks, x.get_device() if x.is_cuda else None, provisional=capturing)


def _gradients_to_come(operation: Operation, inputs: dict[str, Tensor]) -> list[bool]:
    if operation is not FORWARD or not torch.is_grad_enabled():
        return []
    return [name in inputs and inputs[name].requires_grad for name in FORWARD.inputs]


def _results(
    like: Tensor, operation: Operation, wanted: Sequence[bool], layouts: dict[str, Layout]
) -> dict[str, Tensor]:
    """The library checks real addresses, for their alignment and for overlap."""
    names = itertools.compress(operation.outputs, wanted)
    return {name: like.new_empty_strided(*layouts[SHAPED_LIKE[name]]) for name in names}


def _views(tensors: dict[str, Tensor]) -> list[tuple[str, _core.Tensor]]:
    return [(name, _view(name, tensor)) for name, tensor in tensors.items()]


def _view(name: str, tensor: Tensor) -> _core.Tensor:
    if tensor.dtype not in _DTYPES:
        raise _core.ArgumentError(f"{name}: expected f32, f64, bf16 or f16, got {tensor.dtype}")
    if tensor.is_cpu:
        device = _core.Device.cpu()
    elif tensor.is_cuda:
        # A ROCm build calls AMD's GPUs "cuda" too, with the same streams and allocator.
        device = (_core.Device.hip if torch.version.hip else _core.Device.cuda)(tensor.get_device())
    else:
        raise _core.ArgumentError(
            f"{name}: expected a CPU, or an NVIDIA or AMD GPU, got {tensor.device}"
        )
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
