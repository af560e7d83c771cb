"""Memory from PyTorch's allocators. It bypasses the dispatcher, so no mode observes it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from faltung.torch import _private
from faltung.torch._prepared import Block

# Less than this is not worth the search: each refusal makes a GPU's allocator empty its cache.
_LEAST = 1 << 20


def allocate(blocks: Sequence[Block | None], gpu: int | None) -> list[Tensor | None]:
    """Raises RuntimeError if there is no room: on a CPU it is no torch.OutOfMemoryError."""
    if gpu is None:
        return [each and _private.empty_strided_cpu(*each) for each in blocks]
    if gpu == _private.current_gpu():
        return [each and _private.empty_strided_cuda(*each) for each in blocks]
    with torch.cuda.device(gpu):
        return allocate(blocks, gpu)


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
