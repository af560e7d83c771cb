"""The two functions of the causal-conv1d package, with its signatures and meanings."""

import contextlib
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from faltung import _core
from faltung._core import ArgumentError
from faltung.torch import _calls, _memory, _prepare, _private, _report
from faltung.torch._double_backward import is_differentiated
from faltung.torch._functions import conv
from faltung.torch._layouts import Layout, is_channels_last
from faltung.torch._native import context
from faltung.torch._sequence_checks import WATCHERS, check_like_x, is_concrete

_STEP_TENSORS = ("x", "conv_state", "weight", "bias", "cache_seqlens", "conv_state_indices")


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | Any:
    """A causal depthwise filter of any width, in either layout, differentiable to any order.

    Args:
        x: (batch, dim, seqlen).
        weight: (dim, width). It and the bias are rounded to x's dtype.
        bias: (dim,).
        seq_idx: (batch, seqlen). A new sequence starts wherever the number changes. A negative one
            marks padding, whose results are zero.
        initial_states: (batch, dim, width - 1), the positions before each sample's first sequence.
        return_final_states: Also return the states for the piece that follows. Not with `seq_idx`.
        final_states_out: Where to write those.
        activation: None, "silu" or "swish".
    """
    activation = _activation(activation)
    if x.dim() != 3:
        raise ArgumentError(f"x: expected sizes (batch, dim, seqlen), got {list(x.shape)}")
    _check_weight(weight, x)
    for name, states in (
        ("initial_states", initial_states),
        ("final_states_out", final_states_out),
    ):
        _check_sizes(name, states, [*x.shape[:2], weight.shape[1] - 1])
        check_like_x(name, states, x)
    if seq_idx is not None:
        _check_integers("seq_idx", seq_idx, [x.shape[0], x.shape[2]], x)
        if return_final_states:
            raise ArgumentError(
                "return_final_states: expected False with seq_idx. faltung.torch.conv gives each "
                "sequence's, with segments and return_history"
            )
        return _filter_packed(x, weight, bias, activation, seq_idx, initial_states)
    results = _filter(
        x, weight, bias, activation, history=initial_states, return_history=return_final_states
    )
    if return_final_states and final_states_out is not None:
        return results[0], final_states_out.copy_(results[1])
    return results


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """Filters the next positions of each sample, and brings `conv_state` up to date, in one kernel.

    Args:
        x: (batch, dim) or (batch, dim, seqlen).
        conv_state: (batch, dim, state_len), with state_len at least width - 1.
        weight, bias, activation: As in `causal_conv1d_fn`.
        cache_seqlens: (batch,), int32. It makes the state a ring, in which x goes from that index
            on, modulo state_len.
        conv_state_indices: (batch,), int32. Each sample's row in a state of any number of rows. A
            negative one marks padding, whose result is zero and which changes no state.
    """
    if weight.dtype is not x.dtype:
        weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    needs_operators = (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or is_differentiated((x, conv_state, weight, bias))
    )
    step = _step_in_operators if needs_operators else _step
    return step(x, conv_state, weight, bias, cache_seqlens, conv_state_indices, activation)


def _filter(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, **sequence: Any
) -> Any:
    """The result has x's dtype, under autocast too."""
    casts = not x.is_meta and torch.is_autocast_enabled(x.device.type)
    with torch.autocast(x.device.type, enabled=False) if casts else contextlib.nullcontext():
        w, bias = weight.to(x.dtype).unsqueeze(1), None if bias is None else bias.to(x.dtype)
        return conv(
            x, w, bias, padding="causal", groups=x.shape[1], activation=activation, **sequence
        )


def _filter_packed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    seq_idx: Tensor,
    initial_states: Tensor | None,
) -> Tensor:
    if initial_states is not None:
        lead = initial_states.shape[2]
        seq_idx = torch.cat([seq_idx[:, :1].expand(-1, lead), seq_idx], 1)
        return _filter_packed(
            torch.cat([initial_states, x], 2), weight, bias, activation, seq_idx, None
        )[:, :, lead:]
    if seq_idx.numel() == 0:
        return _filter(x, weight, bias, activation)
    batch, _, length = x.shape
    starts = torch.cat(
        [torch.ones_like(seq_idx[:, :1], dtype=torch.bool), seq_idx[:, 1:] != seq_idx[:, :-1]], 1
    ).flatten()
    positions = torch.arange(batch * length + 1, dtype=torch.int32, device=x.device)
    is_seen = x.is_cpu and is_concrete(seq_idx)
    if is_seen:
        offsets = torch.cat([positions[:-1][starts], positions[-1:]])
    else:
        # The host must not wait to learn how many there are. So there is a segment for each
        # position, and the last are empty.
        offsets = torch.searchsorted(
            starts.cumsum(0, dtype=torch.int32), positions + 1, out_int32=True
        )
    packed = x.transpose(1, 2).flatten(0, 1).unsqueeze(0).transpose(1, 2)
    y = _filter(packed, weight, bias, activation, segments=offsets)
    y = y.squeeze(0).transpose(0, 1).unflatten(0, (batch, length))
    is_padding = seq_idx < 0
    if not is_seen or is_padding.any():
        y = torch.where(is_padding.unsqueeze(2), 0, y)
    return y.transpose(1, 2)


def _step_in_operators(*arguments: Any) -> Tensor:
    """For compilers, tracers, autograd and other devices."""
    x, conv_state, weight, bias, counts, rows, activation = arguments
    if x.dim() not in (2, 3):
        raise ArgumentError(
            f"x: expected sizes (batch, dim) or (batch, dim, seqlen), got {list(x.shape)}"
        )
    if x.dim() == 2:
        return _step_in_operators(x.unsqueeze(2), *arguments[1:]).squeeze(2)
    _check_weight(weight, x)
    lead, held, length = weight.shape[1] - 1, conv_state.shape[-1], x.shape[2]
    _check_sizes(
        "conv_state",
        conv_state,
        [x.shape[0] if rows is None else conv_state.shape[0], x.shape[1], max(held, lead)],
    )
    check_like_x("conv_state", conv_state, x)
    _check_integers("cache_seqlens", counts, [x.shape[0]], x)
    _check_integers("conv_state_indices", rows, [x.shape[0]], x)
    state = conv_state if rows is None else conv_state[rows.clamp(0, conv_state.shape[0] - 1)]
    ages = torch.arange(held, device=x.device)
    if counts is not None:
        state = state.gather(2, ((counts[:, None, None] + ages) % held).expand_as(state))
    joined = torch.cat([state, x], 2)
    y = _filter(x, weight, bias, _activation(activation), history=joined[:, :, held - lead : held])

    state = joined[:, :, length:]
    if counts is not None:
        state = state.gather(2, ((ages - counts[:, None, None] - length) % held).expand_as(state))
    if rows is None:
        conv_state.copy_(state)
        return y
    is_sample = (rows >= 0) & (rows < conv_state.shape[0])
    # Padding goes to one more row, which is then dropped.
    spare = torch.cat([conv_state, conv_state[:1]])
    conv_state.copy_(
        spare.index_copy(0, torch.where(is_sample, rows, conv_state.shape[0]).long(), state)[:-1]
    )
    return torch.where(is_sample[:, None, None], y, 0)


def _serve_step(
    key: bytes | None, switches: Any, failure: Exception | None, arguments: Sequence[Any]
) -> Tensor:
    """A step that the cache lacks. The next like it runs no Python code."""
    if failure:
        raise failure
    x, activation = arguments[0], _activation(arguments[-1])
    tensors = {
        name: each for name, each in zip(_STEP_TENSORS, arguments, strict=False) if each is not None
    }
    if (
        not is_concrete(x)
        or not (x.is_cpu or x.is_cuda)
        or x.numel() == 0
        or not all(map(_prepare.is_addressable, tensors.values()))
    ):
        return _step_in_operators(*arguments)
    y = Layout.dense(x.shape, x.dim() > 2 and is_channels_last(x))
    try:
        call, gpu = _prepare.plan_step(tensors, y, silu=activation is not None)
    except _core.UnsupportedError:
        return _step_in_operators(*arguments)
    dtype, sizes = str(x.dtype).removeprefix("torch."), "x".join(map(str, x.shape))
    recipe = (
        "cpu.causal[decode]"
        if gpu is None
        else f"{'hip' if torch.version.hip else 'cuda'}.causal[decode]"
    )
    tally = _report.tally_for([(f"decode {dtype} x={sizes}", "own", recipe)], of_norm=False)
    threads, blocks = switches[0], [(*y, x.dtype), None]
    runnable = _core.Runnable(
        context, call, threads, _memory.allocator(gpu), blocks, tally, "faltung::decode", None
    )
    if key:
        context.cache.keep(key, types.SimpleNamespace(runnable=runnable))
    outcome = runnable.run(list(tensors.values()), (0, 0))
    if isinstance(outcome, Exception):
        raise outcome
    return outcome[0]


_step = (
    _step_in_operators
    if _private.missing
    else _calls.kernel_around(
        _serve_step, range(len(_STEP_TENSORS)), getters=[torch.get_num_threads, *WATCHERS]
    )
)


def _activation(name: object) -> str | None:
    if name not in (None, "silu", "swish"):
        raise ArgumentError(f"activation: expected None, 'silu' or 'swish', got {name!r}")
    return None if name is None else "silu"


def _check_weight(weight: Tensor, x: Tensor) -> None:
    if weight.dim() != 2 or weight.shape[0] != x.shape[1] or weight.shape[1] < 1:
        raise ArgumentError(
            f"weight: expected sizes [{x.shape[1]}, width], got {list(weight.shape)}"
        )


def _check_integers(name: str, tensor: Tensor | None, sizes: list[int], x: Tensor) -> None:
    _check_sizes(name, tensor, sizes)
    if tensor is None or (tensor.dtype in (torch.int32, torch.int64) and tensor.device == x.device):
        return
    raise ArgumentError(
        f"{name}: expected int32 on {x.device}, got {tensor.dtype} on {tensor.device}"
    )


def _check_sizes(name: str, tensor: Tensor | None, sizes: list[int]) -> None:
    if tensor is not None and list(tensor.shape) != sizes:
        raise ArgumentError(f"{name}: expected sizes {sizes}, got {list(tensor.shape)}")
