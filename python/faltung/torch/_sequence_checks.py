"""The checks on a history and segments. torch.compile traces this file."""

from collections.abc import Sequence

import torch
from torch import Tensor

from faltung._core import ArgumentError
from faltung._geometry import REPLICATE, ZEROS, Geometry, checked_offsets, history_length
from faltung.torch import _private

# Each tells whether something records or transforms PyTorch's operators.
WATCHERS = (_private.dispatch_mode_count, _private.func_transforms, _private.is_tracing)


def causal_geometry(
    geometry: Geometry, kernel: Sequence[int], history: Tensor | None, segments: object
) -> Geometry:
    """With the first axis's padding as a pair, and its mode as zeros if there is a history."""
    name = (
        "segments" if segments is not None else "return_history" if history is None else "history"
    )
    stride, (first, *padding), dilation, transposed, output_padding, groups, (mode, *modes) = (
        geometry
    )
    pair = (history_length(kernel, geometry), 0)
    if first != "causal" and first != pair:
        raise ArgumentError(
            f"{name}: expected 'causal' padding on the first spatial axis, got {first!r}"
        )
    mode = mode if history is None else ZEROS
    # Reflected and circular padding would depend on what comes later.
    if mode != ZEROS and (segments is not None or mode != REPLICATE):
        expected = "'zeros'" if segments is not None else "'zeros' or 'replicate'"
        raise ArgumentError(f"padding_mode: expected {expected} on the causal axis, with {name}")
    return Geometry(
        stride, [pair, *padding], dilation, transposed, output_padding, groups, [mode, *modes]
    )


def offsets_for(x: Tensor, segments: Tensor | Sequence[int]) -> Tensor:
    """As int32 on x's device. Those that the host can see are checked."""
    if not torch.jit.is_tracing() and x.shape[0] != 1:  # type: ignore[attr-defined]
        raise ArgumentError(f"segments: expected x at batch 1, got batch {x.shape[0]}")
    if not isinstance(segments, Tensor):
        return torch.tensor(
            checked_offsets(segments, x.shape[2]), dtype=torch.int32, device=x.device
        )
    if segments.dtype not in (torch.int32, torch.int64) or segments.dim() != 1:
        raise ArgumentError(
            f"segments: expected one axis of int32, "
            f"got {segments.dtype} of sizes {list(segments.shape)}"
        )
    if segments.is_cpu and is_concrete(segments):
        checked_offsets(segments.tolist(), x.shape[2])
    return segments.to(x.device, torch.int32).contiguous()


def check_history(history: Tensor, x: Tensor, segments: Tensor | None, length: int) -> None:
    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        return
    rows = x.shape[0] if segments is None else segments.shape[0] - 1
    sizes = [rows, x.shape[1], length, *x.shape[3:]]
    if list(history.shape) != sizes:
        raise ArgumentError(f"history: expected sizes {sizes}, got {list(history.shape)}")
    check_like_x("history", history, x)


def check_like_x(name: str, tensor: Tensor | None, x: Tensor) -> None:
    if tensor is not None and (tensor.dtype, tensor.device) != (x.dtype, x.device):
        raise ArgumentError(
            f"{name}: expected {x.dtype} on {x.device}, as x is, "
            f"got {tensor.dtype} on {tensor.device}"
        )


def is_concrete(tensor: Tensor) -> bool:
    """Whether it holds values, and nothing records or transforms what is done to it."""
    return (
        not torch.compiler.is_compiling()
        and type(tensor) is Tensor
        and not _private.missing
        and not any(is_watching() for is_watching in WATCHERS)
    )
