"""The operators that stand for a norm in a compiled graph.

faltung::fused_norm is what the pass writes. It is made of faltung::norm, which changes nothing in
place and has faltung::norm_backward as its derivative, and of the running statistics' update. Where
it can, the second pass joins those two again, as faltung::norm_and_update.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from faltung._activation import has_slope_in_result
from faltung._core import Statistics
from faltung.torch import _calls, _kernels
from faltung.torch._composite import activate, activation_gradient
from faltung.torch._layouts import Layout, is_channels_last
from faltung.torch._native import Switches
from faltung.torch._prepare import prepare_norm
from faltung.torch._prepared import Block, NormRequest
from faltung.torch._request import policy_for

# `groups` is zero where each channel is one.
_OPTIONS = "int statistics, int groups, float eps, str activation, float slope"
_TERMS = "Tensor x, Tensor? residual, Tensor? weight, Tensor? bias"
_GRADIENTS = ("dx", "dresidual", "dweight", "dbias")

_library = _kernels.new_library("faltung", "FRAGMENT")
_library.define(
    f"fused_norm({_TERMS}, Tensor(a!)? running_mean, Tensor(b!)? running_var, int statistics, "
    "int groups, float momentum, float eps, str activation, float slope) -> Tensor"
)
for _schema in (
    f"norm({_TERMS}, {_OPTIONS}) -> (Tensor, Tensor, Tensor, Tensor)",
    f"norm_and_update({_TERMS}, {_OPTIONS}, Tensor(a!) running_mean, Tensor(b!) running_var, "
    "float momentum) -> (Tensor, Tensor, Tensor, Tensor)",
    f"norm_backward(Tensor dy, Tensor? more_dy, {_TERMS}, Tensor? y, Tensor mean, Tensor invstd, "
    f"bool[] wanted, {_OPTIONS}) -> Tensor[]",
):
    # They follow x into whichever layout Inductor has chosen for the convolutions.
    _library.define(_schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))

fused_norm = torch.ops.faltung.fused_norm.default
norm = torch.ops.faltung.norm.default
norm_and_update = torch.ops.faltung.norm_and_update.default
norm_backward = torch.ops.faltung.norm_backward.default


def _fused_norm(*arguments: Any) -> Tensor:
    *terms, running_mean, running_var, statistics, groups, momentum, eps, name, slope = arguments
    y, mean, _, unbiased = norm(*terms, statistics, groups, eps, name, slope)
    if running_mean is not None:
        _update(running_mean, running_var, momentum, mean, unbiased)
    # The backward pass may keep y, which the program may go on to overwrite.
    return y.clone()


def _update(running_mean: Tensor, running_var: Tensor, momentum: float, *new: Tensor) -> None:
    for running, value in zip((running_mean, running_var), new, strict=True):
        running.copy_(running.to(value.dtype) * (1 - momentum) + value * momentum)


def _setup(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    x, residual, weight, bias, *ctx.options = inputs
    y, mean, invstd, unbiased = output
    activation = ctx.options[-2:]
    # The next layer keeps y anyway, but nothing may keep the residual.
    reads_y = residual is not None and has_slope_in_result(*activation)
    kept = None if activation[0] == "none" else y
    ctx.save_for_backward(x, None if reads_y else residual, weight, bias, kept if reads_y else None, mean, invstd)
    ctx.mark_non_differentiable(mean, invstd, unbiased)


def _backward(ctx: Any, dy: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    wanted = list(ctx.needs_input_grad[:4])
    passes_dy = wanted[1] and ctx.options[-2] == "none"
    wanted[1] &= not passes_dy
    found = iter(norm_backward(dy, None, *ctx.saved_tensors, wanted, *ctx.options) if any(wanted) else ())
    dx, dresidual, dweight, dbias = (next(found) if want else None for want in wanted)
    return dx, dy if passes_dy else dresidual, dweight, dbias, *[None] * len(ctx.options)


def _results(x: Tensor, statistics: int, groups: int) -> dict[str, Block]:
    sets = (x.shape[0], groups or x.shape[1]) if statistics == Statistics.sample.value else x.shape[1:2]
    saved = (*Layout.dense(sets), torch.promote_types(x.dtype, torch.float32))
    return {"y": _like(x), "mean": saved, "invstd": saved, "unbiased": saved}


def _gradients(x: Tensor, weight: Any, bias: Any, wanted: Sequence[bool]) -> dict[str, Block | None]:
    def vector(like: Tensor | None) -> Block | None:
        return None if like is None else (*Layout.dense(x.shape[1:2]), like.dtype)

    blocks = zip(_GRADIENTS, (_like(x), _like(x), vector(weight), vector(bias)), wanted, strict=True)
    return {name: block if want else None for name, block, want in blocks}


def _like(x: Tensor) -> Block:
    return (*Layout.dense(x.shape, is_channels_last(x)), x.dtype)


def _allocate(x: Tensor, blocks: dict[str, Any]) -> list[Tensor]:
    return [x.new_empty_strided(*block[:2], dtype=block[2]) for block in blocks.values() if block]


def _norm_fake(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return tuple(_allocate(x, _results(x, *arguments[3:5])))


def _norm_backward_fake(*arguments: Any) -> list[Tensor]:
    _, _, x, _, weight, bias, _, _, _, wanted, *_ = arguments
    return _allocate(x, _gradients(x, weight, bias, wanted))


def _request(
    switches: Switches, backward: bool, tensors: dict[str, Any], results: Any, options: Sequence[Any]
) -> NormRequest:
    statistics, groups, eps, *activation = options
    x = tensors["x"]
    policy = policy_for(x, switches)
    return NormRequest(
        backward,
        Statistics(statistics),
        {name: tensor for name, tensor in tensors.items() if tensor is not None},
        results,
        (eps, 0),
        # Under torch.compile the user is waiting already.
        policy._replace(search="measure"),
        switches.threads,
        x.shape[1] // groups if groups else 1,
        tuple(activation),
    )


def _norm_request(switches: Switches, *arguments: Any) -> NormRequest:
    tensors = dict(zip(("x", "residual", "weight", "bias"), arguments, strict=False))
    return _request(switches, False, tensors, _results(arguments[0], *arguments[4:6]), arguments[4:])


def _update_request(switches: Switches, *arguments: Any) -> NormRequest:
    *rest, running_mean, running_var, momentum = arguments
    request = _norm_request(switches, *rest)
    inputs = request.inputs | {"running_mean": running_mean, "running_var": running_var}
    return request._replace(inputs=inputs, numbers=(request.numbers[0], momentum))


def _norm_backward_request(switches: Switches, dy: Any, more_dy: Any, *arguments: Any) -> NormRequest:
    x, residual, weight, bias, y, mean, invstd, wanted, *options = arguments
    tensors = {"x": x, "dy": dy, "more_dy": more_dy, "residual": residual, "weight": weight}
    tensors |= {"bias": bias, "y": y, "mean": mean, "invstd": invstd}
    return _request(switches, True, tensors, _gradients(x, weight, bias, wanted), options)


# The rest is for a call that faltung cannot run. It is the formula, in PyTorch's operators.


def _in_sets(tensor: Tensor, statistics: int, groups: int) -> tuple[Tensor, list[int]]:
    """As samples, groups, channels and positions, with the axes along which a set lies."""
    wide = tensor.to(torch.promote_types(tensor.dtype, torch.float32)).flatten(2)
    axes = [2, 3] if statistics == Statistics.sample.value else [0, 2, 3]
    return wide.unflatten(1, (groups or tensor.shape[1], -1)), axes


def _per_channel(vector: Tensor | None, like: Tensor, missing: float) -> Tensor | float:
    return missing if vector is None else vector.view(*like.shape[1:3], 1)


def _norm_left(*arguments: Any) -> tuple[Tensor, ...]:
    x, residual, weight, bias, statistics, groups, eps, name, slope = arguments
    sets, axes = _in_sets(x, statistics, groups)
    variance, mean = torch.var_mean(sets, axes, correction=0, keepdim=True)
    invstd = (variance + eps).rsqrt()
    z = (sets - mean) * invstd * _per_channel(weight, sets, 1) + _per_channel(bias, sets, 0)
    z = z.reshape(x.shape) + (0 if residual is None else residual)
    values = (activate(z, name, slope), mean, invstd, sets.var(axes))
    pairs = zip(_norm_fake(*arguments), values, strict=True)
    return tuple(result.copy_(value.reshape(result.shape)) for result, value in pairs)


def _update_left(*arguments: Any) -> tuple[Tensor, ...]:
    results = _norm_left(*arguments[:-3])
    _update(*arguments[-3:], results[1], results[3])  # type: ignore[call-arg]
    return results


def _norm_backward_left(*arguments: Any) -> list[Tensor]:
    dy, more_dy, x, residual, weight, bias, y, mean, invstd, wanted, *options = arguments
    statistics, groups, _, name, slope = options
    sets, axes = _in_sets(x, statistics, groups)
    mean, invstd, scale = mean[..., None, None], invstd[..., None, None], _per_channel(weight, sets, 1)
    normalised = (sets - mean) * invstd
    z = (normalised * scale + _per_channel(bias, sets, 0)).reshape(x.shape)
    z = y.to(z.dtype) if y is not None else z + (0 if residual is None else residual)
    arriving = dy.to(z.dtype) + (0 if more_dy is None else more_dy)
    dz = activation_gradient(arriving, z, name, slope).reshape(sets.shape)
    dn = dz * scale
    shared = dn.mean(axes, True) + normalised * (dn * normalised).mean(axes, True)
    values = ((dn - shared) * invstd, dz, (dz * normalised).sum((0, 3)), dz.sum((0, 3)))
    pairs = zip(_norm_backward_fake(*arguments), itertools.compress(values, wanted), strict=True)
    return [result.copy_(value.reshape(result.shape)) for result, value in pairs]


def _register() -> None:
    _library.impl("fused_norm", _fused_norm, "CompositeImplicitAutograd")
    torch.library.register_autograd(norm, _backward, setup_context=_setup, lib=_library)
    torch.library.register_fake(norm, _norm_fake, lib=_library)
    torch.library.register_fake(norm_and_update, _norm_fake, lib=_library)
    torch.library.register_fake(norm_backward, _norm_backward_fake, lib=_library)
    forward = _calls.make_kernel(
        range(4), _norm_request, prepare_norm, _norm_left, None, (6,)
    )
    updating = _calls.make_kernel((*range(4), 9, 10), _update_request, prepare_norm, _update_left, None, (6, 11))
    all_four = _calls.make_kernel(
        (2, 0, 1, *range(3, 9)), _norm_backward_request, prepare_norm, _norm_backward_left, None, (12,)
    )

    def backward(*arguments: Any) -> list[Tensor]:
        return [gradient for gradient in all_four(*arguments) if gradient is not None]

    for device in ("CPU", "CUDA"):
        _library.impl("norm", forward, device)
        _library.impl("norm_and_update", updating, device)
        _kernels.register(_library, "norm_backward", device, backward)


_register()
