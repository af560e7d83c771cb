"""The normalisation operators that the drop-in replaces in PyTorch's dispatcher.

They sit on the device keys, and give the results that PyTorch's own kernels do, saved statistics
included. So either side's backward pass can follow the other's forward pass. Instance norm is
batch norm by the time that it gets here.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from faltung._core import Statistics
from faltung.torch import _calls, _private
from faltung.torch._dispatcher import DEVICES, Override, operator_named, original
from faltung.torch._layouts import Layout
from faltung.torch._native import Switches
from faltung.torch._prepare import prepare_norm
from faltung.torch._prepared import Block, NormRequest
from faltung.torch._request import policy_for

Tensors = dict[str, Tensor | None]

_PARAMETERS = ("weight", "bias", "running_mean", "running_var")
_GRADIENTS = ("dx", "dweight", "dbias")


@functools.cache
def overrides() -> list[Override]:
    """While the drop-in is off, they hand every call to PyTorch."""
    # Each has the positions of its tensors, x first, and then those of eps and the momentum.
    table: list[tuple[str, Callable[..., NormRequest], Sequence[int], Sequence[int]]] = [
        ("native_batch_norm", _batch_norm, range(5), (7, 6)),
        ("_native_batch_norm_legit", _batch_norm, range(5), (7, 6)),
        ("_native_batch_norm_legit.no_stats", _batch_norm_without_statistics, range(3), (5, 4)),
        ("native_batch_norm_backward", _batch_norm_backward, (1, 0, 2, 3, 4, 5, 6), (8,)),
        ("native_group_norm", _group_norm, range(3), (7,)),
        ("native_group_norm_backward", _group_norm_backward, (1, 0, 2, 3, 4), ()),
        ("cudnn_batch_norm", _cudnn_batch_norm, range(5), (7, 6)),
        ("cudnn_batch_norm_backward", _cudnn_batch_norm_backward, (*range(7), 8), (7,)),
    ]
    devices = DEVICES if torch.backends.cuda.is_built() else DEVICES[:1]  # type: ignore[no-untyped-call]
    result: list[Override] = []
    for name, request_of, positions, numbers in table:
        checked = functools.partial(_request, request_of, positions[0])
        kernel = _calls.make_kernel(
            positions, checked, prepare_norm, original(name), operator_named(name), numbers
        )
        result += (
            Override(name, key, kernel) for key in devices if key == "CUDA" or "cudnn" not in name
        )
    return result


def _request(
    request_of: Callable[..., NormRequest], x_at: int, switches: Switches, *arguments: Any
) -> NormRequest | None:
    x = arguments[x_at]
    if not switches.norms or not 2 <= x.dim() <= 5 or x.numel() == 0:
        return None
    make = functools.partial(NormRequest, policy=policy_for(x, switches), threads=switches.threads)
    request = request_of(make, *arguments)
    return request._replace(refusal=request.refusal or _refusal(request))


def _refusal(request: NormRequest) -> str:
    x, inputs = request.x, request.inputs
    if len({tensor.dtype for name, tensor in inputs.items() if name in _PARAMETERS}) > 1:
        return "its parameters differ in dtype"
    if request.statistics is Statistics.batch and x.numel() == x.shape[1]:
        return "each channel has a single value"
    return ""


def _batch_norm(make: Any, x: Tensor, *arguments: Any) -> NormRequest:
    *parameters, training, momentum, eps = arguments
    inputs = _given({"x": x} | dict(zip(_PARAMETERS, parameters, strict=True)))
    if x.is_cuda:
        y = Layout.of(x).like()
        saved = _saved(x.shape[1:2], torch.promote_types(x.dtype, torch.float32))
    else:
        y = _in_order_of(Layout.of(x), all(each.is_contiguous() for each in [*inputs.values()][1:]))
        saved = _saved(x.shape[1:2] if training else (0,), _parameter_dtype(inputs))
    statistics = Statistics.batch if training else Statistics.fixed
    return make(False, statistics, inputs, {"y": (*y, x.dtype)} | saved, (eps, momentum))


def _batch_norm_without_statistics(make: Any, *arguments: Any) -> NormRequest:
    return _batch_norm(make, *arguments[:3], None, None, *arguments[3:])


def _batch_norm_backward(make: Any, dy: Tensor, x: Tensor, *arguments: Any) -> NormRequest:
    weight, running_mean, running_var, mean, invstd, training, eps, wanted = arguments
    # In evaluation only a GPU reads the saved statistics, and only if the forward pass left any.
    reads_saved = training or (x.is_cuda and mean is not None and mean.numel() > 0)
    inputs = _given(
        {"x": x, "dy": dy, "weight": weight}
        | _unless(reads_saved, {"running_mean": running_mean, "running_var": running_var})
        | _unless(not reads_saved, {"mean": mean, "invstd": invstd})
    )
    dx = (_dx_on_gpu if x.is_cuda else _dx_on_cpu)(Layout.of(x), Layout.of(dy), training, wanted)
    results = _gradients(x, dx, x.dtype if weight is None else weight.dtype, wanted)
    request = make(
        True, Statistics.batch if training else Statistics.fixed, inputs, results, (eps, 0)
    )
    return request if weight is not None or not any(wanted[1:]) else _without_weight(request)


def _cudnn_batch_norm(make: Any, x: Tensor, *arguments: Any) -> NormRequest:
    request, training = _batch_norm(make, x, *arguments), arguments[4]
    y = Layout.dense(x.shape, Layout.of(x).suggests_last())
    saved = _saved(x.shape[1:2] if training else (0,), arguments[0].dtype)
    results: dict[str, Block | None] = {"y": (*y, x.dtype), **saved}
    results["_reserve"] = ((0,), (1,), torch.uint8)
    refusal = _cudnn_refusal(request)
    if not refusal and training and _private.cudnn_reserve_size(x, training) > 0:
        refusal = "cuDNN's backward pass would need notes from its own forward pass"
    return request._replace(results=results, refusal=refusal)


def _cudnn_batch_norm_backward(make: Any, x: Tensor, dy: Tensor, *arguments: Any) -> NormRequest:
    *tensors, eps, reserve = arguments
    request = _batch_norm_backward(make, dy, x, *tensors, True, eps, [True] * 3)
    dx = Layout.dense(x.shape, Layout.of(x).suggests_last())
    return request._replace(
        inputs=request.inputs | {"_reserve": reserve},
        results=request.results | {"dx": (*dx, x.dtype)},
        refusal=_cudnn_refusal(request),
    )


def _cudnn_refusal(request: NormRequest) -> str:
    """Only a direct call of its operators can be such that they raise."""
    x = request.x
    is_usual = (
        x.dtype != torch.bfloat16
        and _parameter_dtype(request.inputs) == torch.promote_types(x.dtype, torch.float32)
        and (request.backward or "bias" in request.inputs)
        and Layout.of(x).is_dense(Layout.of(x).suggests_last())
    )
    return "" if is_usual else "cuDNN does not take such tensors"


def _group_norm(make: Any, x: Tensor, weight: Any, bias: Any, *arguments: Any) -> NormRequest:
    *sizes, groups, eps = arguments
    inputs = _given({"x": x, "weight": weight, "bias": bias})
    saved = _saved((x.shape[0], groups), _parameter_dtype(inputs))
    results = {"y": (*_of_group_norm(x), x.dtype)} | saved
    return _in_groups(make(False, Statistics.sample, inputs, results, (eps, 0)), sizes, groups)


def _group_norm_backward(make: Any, dy: Tensor, x: Tensor, *arguments: Any) -> NormRequest:
    mean, invstd, weight, *sizes, groups, wanted = arguments
    inputs = _given({"x": x, "dy": dy, "mean": mean, "invstd": invstd, "weight": weight})
    results = _gradients(x, _of_group_norm(x), _parameter_dtype(inputs), wanted)
    request = _in_groups(make(True, Statistics.sample, inputs, results, (0, 0)), sizes, groups)
    return request if weight is not None or not any(wanted[1:]) else _without_weight(request)


def _in_groups(request: NormRequest, sizes: Sequence[int], groups: int) -> NormRequest:
    x = request.x
    if groups < 1 or x.shape[1] % groups or [*x.shape[:2], math.prod(x.shape[2:])] != sizes:
        return request._replace(refusal="its sizes are not x's")
    if x.is_cuda and _parameter_dtype(request.inputs) != x.dtype:
        return request._replace(refusal="its parameters differ from x in dtype")
    return request._replace(group_size=x.shape[1] // groups)


def _without_weight(request: NormRequest) -> NormRequest:
    return request._replace(refusal="it has a bias but no weight")


def _given(tensors: Tensors) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def _unless(unused: bool, tensors: Tensors) -> Tensors:
    return {f"_{name}": tensor for name, tensor in tensors.items()} if unused else tensors


def _parameter_dtype(inputs: dict[str, Tensor]) -> torch.dtype:
    return next((inputs[name] for name in _PARAMETERS if name in inputs), inputs["x"]).dtype


def _saved(sizes: Sequence[int], dtype: torch.dtype) -> dict[str, Block]:
    block = (*Layout.dense(sizes), dtype)
    return dict.fromkeys(("mean", "invstd") if math.prod(sizes) else ("_mean", "_invstd"), block)


def _gradients(
    x: Tensor, dx: Layout, dtype: torch.dtype, wanted: Sequence[bool]
) -> dict[str, Block | None]:
    vector = (*Layout.dense(x.shape[1:2]), dtype)
    blocks = zip(_GRADIENTS, ((*dx, x.dtype), vector, vector), wanted, strict=True)
    return {name: block if want else None for name, block, want in blocks}


# The rest gives results the strides that PyTorch's kernels do.


def _is_dense_last(x: Layout) -> bool:
    return len(x.sizes) >= 4 and x.is_dense(last=True)


def _in_order_of(x: Layout, others_are_dense: bool) -> Layout:
    if others_are_dense and (x.is_dense() or _is_dense_last(x)):
        return Layout.dense(x.sizes, last=not x.is_dense())
    return Layout.dense(x.sizes, x.suggests_last())


def _dx_on_cpu(x: Layout, dy: Layout, *_: object) -> Layout:
    is_alike = (dy.is_dense() or _is_dense_last(dy)) and dy.suggests_last() == x.suggests_last()
    return _in_order_of(x, is_alike)


def _dx_on_gpu(x: Layout, dy: Layout, training: bool, _wanted: Sequence[bool]) -> Layout:
    def kernel_for(tensor: Layout) -> str:
        if tensor.is_dense():
            return "last" if tensor.strides[1] == 1 else "first"
        return "last" if len(tensor.sizes) == 4 and tensor.is_dense(last=True) else "any"

    if not training or not (_is_dense_last(x) or kernel_for(x) == "last"):
        return Layout.dense(x.sizes)
    if kernel_for(x) != kernel_for(dy) or kernel_for(x) == "any":
        return Layout.dense(x.sizes, x.suggests_last())
    return x.like() if kernel_for(x) == "last" else Layout.dense(x.sizes)


def _of_group_norm(x: Tensor) -> Layout:
    return Layout.dense(x.shape, x.is_cpu and Layout.of(x).suggests_last())
