"""faltung::fused_norm, which the first pass writes in the place of a norm and what follows it.

Autograd sees through it. Unlike a Python function, it lets the compile caches keep the graph.

The backward pass keeps tensors that PyTorch's would not, and that the program may go on to
overwrite. So those are cloned, and Inductor drops each clone that turns out not to be needed.
"""

from typing import Any

import torch
from torch import Tensor

from faltung._activation import has_slope_in_result
from faltung.torch._fusion import norm_formula, norm_ops
from faltung.torch._fusion.norm_formula import Options

norm_ops.library.define(
    f"fused_norm({norm_ops.TERMS}, {norm_ops.OPTIONS}, bool inline, Tensor(a!)? running_mean, "
    "Tensor(b!)? running_var, float momentum) -> Tensor"
)
fused_norm = torch.ops.faltung.fused_norm.default


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Options, inline: bool, *terms: Any) -> tuple[Tensor, ...]:
        x, residual, weight, bias = terms
        if inline:
            bare = options._replace(activation="none", slope=0.0)
            _, mean, invstd, unbiased = norm_ops.norm(x, None, None, None, *bare, False, None)
            y = norm_formula.apply(terms, options, mean, invstd)
        else:
            y, mean, invstd, unbiased = norm_ops.norm(*terms, *options, True, None)

        # The activation's slope is read from y, or worked out with the residual. The next layer
        # keeps y anyway, unless that is inlined.
        needs_either = residual is not None and options.activation != "none"
        reads_y = needs_either and not inline and has_slope_in_result(*options[-2:])
        kept = residual.clone() if needs_either and not reads_y else None
        ctx.save_for_backward(x, kept, weight, bias, y if reads_y else None, mean, invstd)
        ctx.mark_non_differentiable(mean, unbiased)
        ctx.options, ctx.wanted = options, [t is not None and t.requires_grad for t in terms]
        return y, mean, unbiased

    @staticmethod
    def backward(ctx: Any, dy: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        *terms, y, mean, invstd = ctx.saved_tensors
        wanted = list(ctx.wanted)
        passes_dy = wanted[1] and ctx.options.activation == "none"
        wanted[1] &= not passes_dy
        arguments = (*terms, *ctx.options, dy, None, y, mean, invstd, None, wanted)
        found = iter(norm_ops.norm_backward(*arguments) if any(wanted) else ())
        dx, dresidual, dweight, dbias = (next(found) if want else None for want in wanted)
        return None, None, dx, dy if passes_dy else dresidual, dweight, dbias


def _fused_norm(*arguments: Any) -> Tensor:
    options, (inline, *running, momentum) = Options(*arguments[4:9]), arguments[9:]
    y, *statistics = _Norm.apply(options, inline, *arguments[:4])  # type: ignore[no-untyped-call]
    if running[0] is not None:
        norm_formula.update(running, statistics, momentum)
    return y.clone()


norm_ops.library.impl("fused_norm", _fused_norm, "CompositeImplicitAutograd")
