"""Memory from PyTorch's allocators. It bypasses the dispatcher, so no mode observes it."""

import contextlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from faltung.torch import _private
from faltung.torch._prepared import Block

# Less than this is not worth the search: each refusal makes a GPU's allocator empty its cache.
_LEAST = 1 << 20


def allocator(gpu: int | None) -> Callable[..., Tensor]:
    """It takes a block's fields. On a GPU, that must be the current one."""
    return _private.empty_strided_cpu if gpu is None else _private.empty_strided_cuda


def allocate(blocks: Sequence[Block | None], gpu: int | None) -> list[Tensor | None]:
    """Raises RuntimeError if there is no room: on a CPU it is no torch.OutOfMemoryError."""
    with contextlib.nullcontext() if gpu is None else torch.cuda.device(gpu):
        return [each and allocator(gpu)(*each) for each in blocks]


def bytes_block(size: int) -> Block:
    return (size,), (1,), torch.uint8


def borrow(gpu: int | None, size: int) -> tuple[object, int] | None:
    try:
        (block,) = allocate([bytes_block(size)], gpu)
    except RuntimeError:
        return None
    assert block is not None
    with _private.no_torch_function():
        return block, block.data_ptr()


def room_below(refused: int, gpu: int | None) -> int:
    """A size that can be had where this one could not. It may be zero."""
    size = refused // 2
    while size >= _LEAST and not borrow(gpu, size):
        size //= 2
    return size if size >= _LEAST else 0
