"""The operators that stand for a convolution between two norms. They have no derivatives.

faltung::prologue_conv is faltung::fused_conv with a prologue and its affine, and
faltung::conv_and_moments also returns y's means and variances. faltung::prologue_conv_backward is
faltung::conv_backward likewise. Its dx is the gradient of scale * x + shift, and it returns the
affine's gradient last.
"""

from typing import Any

import torch
from torch import Tensor

from faltung._operations import PROLOGUE_BACKWARD, WITH_MOMENTS, WITH_PROLOGUE, Operation
from faltung.torch import _calls, _custom_ops, _fakes, _kernels
from faltung.torch._composite import activate, activation_gradient
from faltung.torch._fusion.norm_formula import widened
from faltung.torch._fusion.norm_ops import library
from faltung.torch._native import Switches
from faltung.torch._prepare import prepare_native
from faltung.torch._prepared import Request

_PROLOGUE = "Tensor? affine, str prologue, float prologue_slope"
for _schema in (
    f"prologue_conv({_custom_ops.FUSED_ARGUMENTS}, {_PROLOGUE}) -> Tensor",
    f"conv_and_moments({_custom_ops.FUSED_ARGUMENTS}, {_PROLOGUE}, bool per_sample) "
    "-> (Tensor, Tensor)",
    "prologue_conv_backward(Tensor x, Tensor w, Tensor dy, bool[] wanted, "
    f"{_custom_ops.GEOMETRY}, {_PROLOGUE}) -> Tensor[]",
):
    library.define(_schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))

prologue_conv = torch.ops.faltung.prologue_conv.default
conv_and_moments = torch.ops.faltung.conv_and_moments.default
prologue_conv_backward = torch.ops.faltung.prologue_conv_backward.default

# Where the affine stands among the arguments.
AFFINE, _BACKWARD_AFFINE = 14, 11


def _with_prologue(request: Request, operation: Operation, *prologue: Any) -> Request:
    affine, name, slope = prologue
    inputs = request.inputs | ({} if affine is None else {"affine": affine})
    return request._replace(operation=operation, inputs=inputs, prologue=(name, slope))


def _conv_request(switches: Switches, *arguments: Any) -> Request:
    request = _custom_ops.fused_conv_request(switches, *arguments[:AFFINE])
    return _with_prologue(request, WITH_PROLOGUE, *arguments[AFFINE:])


def _moments_request(switches: Switches, *arguments: Any) -> Request:
    return _conv_request(switches, *arguments[:-1])._replace(
        operation=WITH_MOMENTS, wanted=[True, True], moments_per_sample=arguments[-1]
    )


def _backward_request(switches: Switches, *arguments: Any) -> Request:
    request = _custom_ops.conv_backward_request(switches, *arguments[:_BACKWARD_AFFINE])
    request = _with_prologue(request, PROLOGUE_BACKWARD, *arguments[_BACKWARD_AFFINE:])
    return request._replace(wanted=[*request.wanted, _has_daffine(*arguments)])


def _has_daffine(*arguments: Any) -> bool:
    return bool(arguments[3][0]) and arguments[_BACKWARD_AFFINE] is not None


def _conv_fake(*arguments: Any) -> Tensor:
    return _custom_ops.fused_conv_fake(*arguments[:AFFINE])


def _moments_fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    y = _conv_fake(*arguments)
    sizes = y.shape[0 if arguments[-1] else 1 : 2]
    return y, y.new_empty(2, *sizes, dtype=torch.promote_types(y.dtype, torch.float32))


def _backward_fake(*arguments: Any) -> list[Tensor]:
    gradients = _custom_ops.conv_backward_fake(*arguments[:_BACKWARD_AFFINE])
    affine = arguments[_BACKWARD_AFFINE]
    return [*gradients, affine.new_empty(affine.shape)] if _has_daffine(*arguments) else gradients


def _scaled(x: Tensor, affine: Tensor | None) -> Tensor:
    if affine is None:
        return widened(x)
    scale, shift = affine[(..., *[None] * (x.dim() - 2))]
    return scale * x + shift


def _axes_of(rows: Tensor, tensor: Tensor) -> list[int]:
    """Those of a tensor that a pair of rows about its channels does not keep."""
    return [*([0] if rows.dim() == 2 else []), *range(2, tensor.dim())]


def _conv_left(x: Tensor, *arguments: Any) -> Tensor:
    *rest, affine, name, slope = arguments
    return _custom_ops.fused_conv_left(activate(_scaled(x, affine), name, slope).to(x.dtype), *rest)


def _moments_left(*arguments: Any) -> tuple[Tensor, Tensor]:
    y, (_, moments) = _conv_left(*arguments[:-1]), _moments_fake(*arguments)
    variance, mean = torch.var_mean(widened(y), _axes_of(moments, y), correction=0)
    return y, torch.stack([mean, variance], out=moments)


def _backward_left(*arguments: Any) -> list[Tensor]:
    x, *rest, affine, name, slope = arguments
    scaled, results = _scaled(x, affine), _backward_fake(*arguments)
    values = _custom_ops.conv_backward_in_pytorch(activate(scaled, name, slope).to(x.dtype), *rest)
    if arguments[3][0]:
        values[0] = dx = activation_gradient(widened(values[0]), scaled, name, slope)
        if affine is not None:
            values.append(torch.stack([each.sum(_axes_of(affine, x)) for each in (dx * x, dx)]))
    return [result.copy_(value) for result, value in zip(results, values, strict=True)]


def _register() -> None:
    _fakes.register(library, prologue_conv, _conv_fake)
    _fakes.register(library, conv_and_moments, _moments_fake)
    _fakes.register(library, prologue_conv_backward, _backward_fake)
    inputs = [*range(4), AFFINE]
    plain = _calls.make_kernel(inputs, _conv_request, prepare_native, _conv_left)
    with_moments = _calls.make_kernel(inputs, _moments_request, prepare_native, _moments_left)
    all_four = _calls.make_kernel(
        [*range(3), _BACKWARD_AFFINE], _backward_request, prepare_native, _backward_left
    )

    def backward(*arguments: Any) -> list[Tensor]:
        return [gradient for gradient in all_four(*arguments) if gradient is not None]

    for device in ("CPU", "CUDA"):
        library.impl("prologue_conv", plain, device)
        library.impl("conv_and_moments", with_moments, device)
        _kernels.register(library, "prologue_conv_backward", device, backward)


_register()
