"""What happens when a call is first seen: checking it, laying out its results, and planning."""

import contextlib
import functools
import itertools
import os
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from faltung import _core, _nvidia
from faltung._core import ArgumentError
from faltung._frameworks import kind_in_pytorch
from faltung._operations import BACKWARD, FORWARD, SHAPED_LIKE, Operation
from faltung._policy import Policy
from faltung.torch import _fallback, _memory
from faltung.torch._layouts import Layout, is_channels_last, layouts_like_inputs
from faltung.torch._prepared import Block, Entry, NormRequest, Prepared, Request
from faltung.torch._pytorch_layouts import layouts_like_pytorch

Views = list[tuple[str, _core.Tensor]]

# The devices on which tuning may be under way, by a GPU's index or None.
_in_background: dict[int | None, _core.Device] = {}
os.register_at_fork(after_in_child=_in_background.clear)


def wait() -> None:
    """Returns once every layer that has been met is tuned, so that later calls run the winners."""
    for gpu, device in list(_in_background.items()):
        _core.finish_tuning(device, functools.partial(_memory.borrow, gpu), current_stream(gpu))


def prepare_like_pytorch(request: Request) -> Prepared:
    """For the drop-in. Where faltung declines, PyTorch has an answer or the expected error."""
    try:
        for name, tensor in request.inputs.items():
            if tensor.numel() == 0:
                raise ArgumentError(f"{name} is empty")
        _check(request)
        if _fallback.is_faster_in_pytorch(request):
            return _fallback.leave(request, "it has this processor's AMX instructions")
        operation, inputs, geometry, wanted, *_ = request
        return _plan_or_leave(request, layouts_like_pytorch(operation, inputs, geometry, wanted))
    except ArgumentError as error:
        return _fallback.leave(request, str(error))


def prepare_native(request: Request) -> Prepared:
    """For faltung's own operators, which raise ArgumentError themselves."""
    layouts = layouts_like_inputs(request.x, request.w, _check(request), request.last)
    first_axis = 0 if request.moments_per_sample else 1
    layouts["moments"] = Layout.dense((2, *layouts["y"].sizes[first_axis:2]))
    if (affine := request.inputs.get("affine")) is not None:
        layouts["daffine"] = Layout.dense(affine.shape)
    if (history := request.inputs.get("history")) is not None:
        layouts["dhistory"] = Layout.dense(history.shape, is_channels_last(history))
    return _plan_or_leave(request, layouts)


def prepare_norm(request: NormRequest) -> Prepared:
    """Where faltung declines, PyTorch has an answer or the expected error."""
    if request.refusal:
        return _fallback.leave(request, request.refusal)
    try:
        return _plan_norm(request)
    except ArgumentError as error:
        return _fallback.leave(request, str(error))
    except _core.Error as error:
        return _fallback.leave_after(request, error)


def plan_step(
    tensors: Mapping[str, Tensor], y: Layout, silu: bool
) -> tuple[_core.DecodeCall, int | None]:
    """A step of decoding, and the index of its GPU."""
    x = tensors["x"]
    gpu = _open_device(x, Policy())
    views = _views(tensors) + _views_to_come(x, {"y": y})
    return _core.DecodeCall(views, silu, current_stream(gpu)), gpu


def is_addressable(tensor: Tensor) -> bool:
    """Whether a kernel can take it as it lies, with no dispatcher to resolve or copy it."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_neg()
    return is_plain and tensor.data_ptr() % tensor.element_size() == 0


def recover(request: Request | NormRequest, error: _core.Error, failed: Prepared) -> Prepared:
    """What takes the place of a prepared call that failed to run."""
    left = _fallback.leave_after(request, error)
    if failed.is_last_resort or isinstance(request, NormRequest):
        return left
    results = zip(request.operation.outputs, failed.blocks, strict=False)
    return _last_resort(request, {n: Layout(*block[:2]) for n, block in results if block}) or left


def _check(request: Request) -> list[int]:
    """Returns y's sizes."""
    x, w = request.x, request.w
    y_sizes = _core.output_sizes(x.shape, w.shape, request.geometry.to_core())
    sizes = {"x": x.shape, "w": w.shape, "y": y_sizes, "bias": y_sizes[1:2]}
    for name, view in _views(request.inputs):
        if SHAPED_LIKE[name] not in sizes:
            continue  # The library checks the others.
        if view.sizes != (expected := list(sizes[SHAPED_LIKE[name]])):
            raise ArgumentError(f"{name}: expected sizes {expected}, got {view.sizes}")
        if (dtype := request.inputs[name].dtype) != x.dtype:
            raise ArgumentError(f"{name}: expected {x.dtype}, as x has, got {dtype}")
    return y_sizes


def _plan_or_leave(request: Request, layouts: Mapping[str, Layout]) -> Prepared:
    try:
        return _plan(request, layouts)
    except ArgumentError:
        raise
    except _core.Error as error:
        left = _fallback.leave_after(request, error)
        return _last_resort(request, layouts) or left


def _last_resort(request: Request, layouts: Mapping[str, Layout]) -> Prepared | None:
    """An own kernel, whatever `solvers` says, for a call that would crash PyTorch."""
    if not _fallback.is_unsafe_in_pytorch(request):
        return None
    policy = Policy(deterministic=True, max_workspace=request.policy.max_workspace, vendor=False)
    try:
        prepared = _plan(request._replace(policy=policy), layouts)
    except _core.Error:
        return None
    prepared.is_last_resort = True
    return prepared


def _plan(request: Request, layouts: Mapping[str, Layout]) -> Prepared:
    operation, inputs, geometry, wanted, policy, threads, *_ = request
    x = request.x
    gpu = _open_device(x, policy)
    borrow = functools.partial(_memory.borrow, gpu)
    setting = (
        geometry.to_core(activation=request.activation, prologue=request.prologue),
        policy.to_core(),
        borrow,
        current_stream(gpu),
    )

    results = _wanted(operation, wanted, layouts)
    likes = {name: _widened(x) if name in ("moments", "daffine") else x for name in results}
    views = _views(inputs)
    for name, layout in results.items():
        views += _views_to_come(likes[name], {name: layout})
    if (
        x.is_cuda
        and not _is_in_background(policy)
        and (backward := _backward_to_come(request, layouts))
    ):
        # Then all three passes compile at once. What fails here fails again if it is really asked.
        with contextlib.suppress(_core.Error):
            _core.plan_together([(operation.kind, views), (BACKWARD.kind, backward)], *setting)
    call = _core.Call(operation.kind, views, *setting, threads)

    blocks: list[Block | None] = [
        (*results[name], likes[name].dtype) if name in results else None
        for name in operation.outputs
    ]
    blocks.append(_memory.bytes_block(call.workspace_size) if call.workspace_size else None)
    entries: list[Entry] = [
        (plan.problem, "vendor" if plan.vendor else "own", plan.recipe) for plan in call.plans
    ]
    return Prepared(call, entries, blocks, gpu)


def _plan_norm(request: NormRequest) -> Prepared:
    x, policy = request.x, request.policy
    kind = kind_in_pytorch("x", x)
    passed_over = ("", _core.Tensor(0, *kind, [], []))
    views = [
        passed_over if name.startswith("_") else _views({name: tensor})[0]
        for name, tensor in request.inputs.items()
    ]
    for name, block in request.results.items():
        if block is not None and name.startswith("_"):
            views.append(passed_over)
        elif block is not None:
            views += _views_to_come(x.new_empty(0, dtype=block[2]), {name: Layout(*block[:2])})

    gpu = _open_device(x, policy)
    activation = _core.Activation(*request.activation)
    options = _core.NormOptions(
        request.backward, request.statistics, request.group_size, activation
    )
    borrow = functools.partial(_memory.borrow, gpu)
    call = _core.NormCall.make(views, options, policy.to_core(), borrow, current_stream(gpu))
    if call is None:
        return _fallback.leave_for_now(request, "its kernels were still being compiled", calls=1)
    workspace = _memory.bytes_block(call.workspace_size) if call.workspace_size else None
    blocks = [*request.results.values(), workspace]
    return Prepared(call, [(call.problem, "own", call.recipe)], blocks, gpu)


def _open_device(x: Tensor, policy: Policy) -> int | None:
    """Returns the index of x's GPU."""
    gpu = x.get_device() if x.is_cuda else None
    if x.is_cuda and torch.version.cuda:
        _nvidia.load_libraries(torch.version.cuda)
    if _is_in_background(policy):
        _in_background[gpu] = kind_in_pytorch("x", x)[1]
    return gpu


def _is_in_background(policy: Policy) -> bool:
    return policy.search == "background" and not policy.deterministic


def _widened(x: Tensor) -> Tensor:
    return x.new_empty(0, dtype=torch.promote_types(x.dtype, torch.float32))


def _wanted(
    operation: Operation, wanted: Sequence[bool], layouts: Mapping[str, Layout]
) -> dict[str, Layout]:
    return {name: layouts[name] for name in itertools.compress(operation.outputs, wanted)}


def _backward_to_come(request: Request, layouts: Mapping[str, Layout]) -> Views:
    """The tensors of the backward call, if autograd is recording this one."""
    operation, inputs, geometry, *_ = request
    wanted = [name in inputs and inputs[name].requires_grad for name in FORWARD.inputs]
    if operation is not FORWARD or not torch.is_grad_enabled() or not any(wanted):
        return []
    x, w, dy = request.x, request.w, layouts["y"]
    gradients = layouts_like_pytorch(BACKWARD, {"x": x, "w": w, "dy": dy}, geometry, wanted)
    to_come = {"dy": dy} | _wanted(BACKWARD, wanted, gradients)
    return _views({"x": x, "w": w}) + _views_to_come(x, to_come)


def _views(tensors: Mapping[str, Tensor]) -> Views:
    return [
        (name, _core.Tensor(tensor.data_ptr(), *kind_in_pytorch(name, tensor), *Layout.of(tensor)))
        for name, tensor in tensors.items()
    ]


def _views_to_come(like: Tensor, layouts: Mapping[str, Layout]) -> Views:
    return [
        (name, _core.Tensor(0, *kind_in_pytorch(name, like), *layouts[name])) for name in layouts
    ]


def current_stream(gpu: int | None) -> int:
    return 0 if gpu is None else torch.cuda.current_stream(gpu).cuda_stream
