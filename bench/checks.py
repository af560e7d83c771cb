"""A wrong result must not be timed."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from bench.machines import Side, Tensors, Work
from bench.suite import BenchError

# Both sides err, and PyTorch's long sums by more than faltung's contract allows faltung.
_TOLERANCES = {torch.float64: 1e-11, torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}
_TF32_TOLERANCE = 3e-3
# Between two sound runs of a whole model, roundings flip some ReLUs. In bf16 that moves a gradient
# by up to a fifth. One shuffled filter moves some gradient by about its own size.
_MODEL_TOLERANCES = {torch.float32: 0.05, torch.bfloat16: 0.4}
_STATISTICS_TOLERANCE = 0.05


def _tolerance(tensor: Tensor) -> float:
    tf32 = tensor.is_cuda and tensor.dtype == torch.float32
    return _TF32_TOLERANCE if tf32 else _TOLERANCES[tensor.dtype]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def check_against(name: str, ours: Tensor, theirs: Tensor) -> None:
    reference = _widened(theirs)
    error = float((reference - ours).norm() / reference.norm())
    if not error <= _tolerance(ours):
        raise BenchError(f"{name} differs from the other side's by {error:.1e}")


def check_sides(
    names: Sequence[str], sides: Mapping[str, Side], works: Sequence[Work], tensors: Tensors
) -> None:
    """Runs each work once on each side. `names` are those of all their results, in order."""
    results = []
    for side in sides.values():
        with side():
            results.append([result for work in works for result in work(tensors)])
    if len(results) == 2:
        for name, theirs, ours in zip(names, *results, strict=True):
            check_against(name, ours, theirs)


def check_adjoint(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Checks the passes against each other, where there is no other side.

    <y, dy>, <dx, x> and <dw, w> are one sum in three orders. With the second of each pair drawn
    from a unit normal, a relative error e in the first moves the sum by about e times its norm.
    """
    sums = [float((_widened(result) * other).sum(dtype=torch.float64)) for result, other in pairs]
    scale = max(float(_widened(result).norm()) for result, _ in pairs)
    if not all(abs(s - sums[0]) <= 2 * _tolerance(pairs[0][0]) * scale for s in sums):
        raise BenchError(f"the passes disagree with each other: {sums} on a scale of {scale:.3g}")


def switch_branches_on(model: torch.nn.Module) -> None:
    """timm starts each residual branch with a scale of about zero, which hides its convolutions."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.abs().max() < 1e-3:
                parameter.uniform_(0.1, 0.3)


def lift_clipping(model: torch.nn.Module) -> None:
    """Removes each ReLU6. In untrained layers, a rounding that flips one moves whole gradients."""
    for module in list(model.modules()):
        for name, child in module.named_children():
            if isinstance(child, torch.nn.ReLU6):
                module.add_module(name, torch.nn.Identity())


def check_gradients(
    ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor], arithmetic: torch.dtype
) -> None:
    """One parameter at a time, so that a large gradient cannot hide a small one. Zeros fail."""
    for name, reference in theirs.items():
        error = float((reference.double() - ours[name]).norm() / reference.double().norm())
        if not error <= _MODEL_TOLERANCES[arithmetic]:
            raise BenchError(f"the gradient of {name} differs from the other side's by {error:.2g}")


def check_statistics(ours: torch.nn.Module, theirs: torch.nn.Module) -> None:
    """Each running variance, after the same steps on both sides."""
    for (name, reference), result in zip(theirs.named_buffers(), ours.buffers(), strict=True):
        if name.endswith("running_var"):
            error = float((reference - result).norm() / reference.norm())
            if not error <= _STATISTICS_TOLERANCE:
                raise BenchError(f"{name} differs from PyTorch's by {error:.2g}")
