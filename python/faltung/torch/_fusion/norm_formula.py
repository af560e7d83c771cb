"""A norm in PyTorch's operators: for Inductor to inline, and for a call that faltung cannot run.

The terms are x, the residual, the weight and the bias. All but x may be None.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung._core import Statistics
from faltung.torch._composite import activate, activation_gradient


class Options(NamedTuple):
    statistics: int  # The value of Statistics.batch or of Statistics.sample.
    groups: int  # Zero where each channel is one.
    eps: float
    activation: str
    slope: float


def statistics(x: Tensor, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    """Each set's mean, inverse deviation and unbiased variance."""
    sets, axes = _in_sets(widened(x), options)
    variance, mean = torch.var_mean(sets, axes, correction=0)
    return mean, (variance + options.eps).rsqrt(), sets.var(axes)


def update(running: Sequence[Tensor], new: Sequence[Tensor], momentum: float) -> None:
    for old, value in zip(running, new, strict=True):
        old.copy_(old.to(value.dtype) * (1 - momentum) + value * momentum)


def apply(terms: Sequence[Any], options: Options, mean: Tensor, invstd: Tensor) -> Tensor:
    x = terms[0]
    z = _z(terms, _normalised(x, mean, invstd))
    return activate(z, options.activation, options.slope).to(x.dtype)


def gradients(
    terms: Sequence[Any], options: Options, dy: Tensor, *saved: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Of the four terms. What is saved is y or None, the mean and the inverse deviation."""
    (x, _, weight, _), (y, mean, invstd) = terms, saved
    normalised = _normalised(x, mean, invstd)
    z = _z(terms, normalised) if y is None else widened(y)
    dz = activation_gradient(widened(dy), z, options.activation, options.slope)

    def average(tensor: Tensor) -> Tensor:
        return _along_channels(torch.mean(*_in_sets(tensor, options)), x)

    dn = dz if weight is None else dz * _along_channels(weight, x)
    dx = (dn - average(dn) - normalised * average(dn * normalised)) * _along_channels(invstd, x)
    others = [0, *range(2, x.dim())]
    return dx, dz, (dz * normalised).sum(others), dz.sum(others)


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _in_sets(tensor: Tensor, options: Options) -> tuple[Tensor, list[int]]:
    """As samples, groups and elements, with the axes along which a set lies."""
    axes = [2] if options.statistics == Statistics.sample.value else [0, 2]
    return tensor.unflatten(1, (options.groups or tensor.shape[1], -1)).flatten(2), axes


def _along_channels(values: Tensor, x: Tensor) -> Tensor:
    """From one for each channel, or each sample and group, to a shape that broadcasts with x."""
    if values.shape[-1] != x.shape[1]:
        values = values.repeat_interleave(x.shape[1] // values.shape[-1], -1)
    return values[(..., *[None] * (x.dim() - 2))]


def _normalised(x: Tensor, mean: Tensor, invstd: Tensor) -> Tensor:
    return (widened(x) - _along_channels(mean, x)) * _along_channels(invstd, x)


def _z(terms: Sequence[Any], z: Tensor) -> Tensor:
    x, residual, weight, bias = terms
    z = z if weight is None else z * _along_channels(weight, x)
    z = z if bias is None else z + _along_channels(bias, x)
    return z if residual is None else z + residual
