"""The operators that stand for a norm in a compiled graph.

faltung::norm changes nothing in place, and faltung::norm_backward is its derivative.
faltung::norm_and_update also moves the running statistics. The forward ones return y, the mean, the
inverse deviation and the unbiased variance. Unless they are to `apply` the norm, y is empty.
They take x's mean and variance from `moments`, if the convolution before has supplied those.
The backward one takes `sums` likewise, from the convolution after.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from faltung._core import Statistics
from faltung.torch import _calls, _fakes, _kernels
from faltung.torch._fusion import norm_formula
from faltung.torch._fusion.norm_formula import Options
from faltung.torch._layouts import Layout, is_channels_last
from faltung.torch._native import Switches
from faltung.torch._prepare import prepare_norm
from faltung.torch._prepared import Block, NormRequest
from faltung.torch._request import policy_for

TERMS = "Tensor x, Tensor? residual, Tensor? weight, Tensor? bias"
OPTIONS = "int statistics, int groups, float eps, str activation, float slope"

_TERMS = ("x", "residual", "weight", "bias")
_FOUR = "(Tensor, Tensor, Tensor, Tensor)"

library = _kernels.new_library("faltung", "FRAGMENT")
for _schema in (
    f"norm({TERMS}, {OPTIONS}, bool apply, Tensor? moments) -> {_FOUR}",
    f"norm_and_update({TERMS}, {OPTIONS}, bool apply, Tensor? moments, "
    f"Tensor(a!) running_mean, Tensor(b!) running_var, float momentum) -> {_FOUR}",
    f"norm_backward({TERMS}, {OPTIONS}, Tensor dy, Tensor? more_dy, Tensor? y, Tensor mean, "
    "Tensor invstd, Tensor? sums, bool[] wanted) -> Tensor[]",
):
    # They follow x into whichever layout has been chosen for the convolutions.
    library.define(_schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))

norm = torch.ops.faltung.norm.default
norm_and_update = torch.ops.faltung.norm_and_update.default
norm_backward = torch.ops.faltung.norm_backward.default

# Places among the arguments.
STATISTICS, GROUPS, EPS, ACTIVATION, APPLY, MOMENTS = 4, 5, 6, 7, 9, 10
DY, MORE_DY, SUMS = 9, 10, 14


def _split(arguments: Sequence[Any]) -> tuple[Sequence[Any], Options, Sequence[Any]]:
    """The terms, the options, and what only this operator has."""
    return arguments[:4], Options(*arguments[4:9]), arguments[9:]


def _results(*arguments: Any) -> dict[str, Block]:
    (x, *_), options, (apply, *_) = _split(arguments)
    in_samples = options.statistics == Statistics.sample.value
    sets = (x.shape[0], options.groups or x.shape[1]) if in_samples else x.shape[1:2]
    saved = (*Layout.dense(sets), torch.promote_types(x.dtype, torch.float32))
    y = {"y": _like(x)} if apply else {"_y": ((0,), (1,), x.dtype)}
    return y | dict.fromkeys(("mean", "invstd", "unbiased"), saved)


def _gradients(*arguments: Any) -> dict[str, Block | None]:
    (x, _, *parameters), _, (*_, wanted) = _split(arguments)
    vectors = (
        None if each is None else (*Layout.dense(each.shape), each.dtype) for each in parameters
    )
    blocks = zip(_TERMS, (_like(x), _like(x), *vectors), wanted, strict=True)
    return {f"d{name}": block if want else None for name, block, want in blocks}


def _like(x: Tensor) -> Block:
    return (*Layout.dense(x.shape, is_channels_last(x)), x.dtype)


def _allocate(x: Tensor, blocks: Mapping[str, Block | None]) -> list[Tensor]:
    return [x.new_empty_strided(*block[:2], dtype=block[2]) for block in blocks.values() if block]


def _forward_fake(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(_allocate(arguments[0], _results(*arguments)))


def _backward_fake(*arguments: Any) -> list[Tensor]:
    return _allocate(arguments[0], _gradients(*arguments))


def _request(
    switches: Switches,
    arguments: Sequence[Any],
    others: dict[str, Any],
    results: Any,
    momentum: float = 0,
) -> NormRequest:
    terms, options, _ = _split(arguments)
    x, tensors = terms[0], dict(zip(_TERMS, terms, strict=True)) | others
    return NormRequest(
        backward="dy" in others,
        statistics=Statistics(options.statistics),
        inputs={name: tensor for name, tensor in tensors.items() if tensor is not None},
        results=results,
        numbers=(options.eps, momentum),
        # Under torch.compile the user is waiting already.
        policy=policy_for(x, switches)._replace(search="measure"),
        threads=switches.threads,
        group_size=x.shape[1] // options.groups if options.groups else 1,
        activation=(options.activation, options.slope),
    )


def _forward_request(switches: Switches, *arguments: Any) -> NormRequest:
    *running, momentum = arguments[MOMENTS + 1 :] or [0]
    names = ("moments", "running_mean", "running_var")
    others = dict(zip(names, (arguments[MOMENTS], *running), strict=False))
    return _request(switches, arguments, others, _results(*arguments), momentum)


def _backward_request(switches: Switches, *arguments: Any) -> NormRequest:
    names = ("dy", "more_dy", "y", "mean", "invstd", "sums")
    others = dict(zip(names, arguments[DY:-1], strict=True))
    return _request(switches, arguments, others, _gradients(*arguments))


def _forward_left(*arguments: Any) -> tuple[Tensor, ...]:
    terms, options, (apply, _, *running) = _split(arguments)
    y, *results = _forward_fake(*arguments)
    for result, value in zip(results, norm_formula.statistics(terms[0], options), strict=True):
        result.copy_(value)
    mean, invstd, unbiased = results
    if apply:
        y.copy_(norm_formula.apply(terms, options, mean, invstd))
    if running:
        norm_formula.update(running[:2], (mean, unbiased), running[2])
    return y, *results


def _backward_left(*arguments: Any) -> list[Tensor]:
    terms, options, (dy, more_dy, *saved, _, wanted) = _split(arguments)
    values = norm_formula.gradients(terms, options, dy if more_dy is None else dy + more_dy, *saved)
    pairs = zip(_backward_fake(*arguments), itertools.compress(values, wanted), strict=True)
    return [result.copy_(value) for result, value in pairs]


def _register() -> None:
    _fakes.register(library, norm, _forward_fake)
    _fakes.register(library, norm_and_update, _forward_fake)
    _fakes.register(library, norm_backward, _backward_fake)
    forward = (_forward_request, prepare_norm, _forward_left)
    plain = _calls.make_kernel([*range(4), MOMENTS], *forward, number_positions=[EPS])
    updating = _calls.make_kernel(
        [*range(4), MOMENTS, 11, 12], *forward, number_positions=[EPS, 13]
    )
    all_four = _calls.make_kernel(
        [*range(4), *range(DY, SUMS + 1)],
        _backward_request,
        prepare_norm,
        _backward_left,
        number_positions=[EPS],
    )

    def backward(*arguments: Any) -> list[Tensor]:
        return [gradient for gradient in all_four(*arguments) if gradient is not None]

    for device in ("CPU", "CUDA"):
        library.impl("norm", plain, device)
        library.impl("norm_and_update", updating, device)
        _kernels.register(library, "norm_backward", device, backward)


_register()
