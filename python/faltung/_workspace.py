"""What is left for a workspace when memory is short."""

from collections.abc import Callable

Loan = tuple[object, int]  # What owns the memory, and its address.
Borrow = Callable[[int], Loan | None]

# Less than this is not worth the search: each refusal makes a GPU's allocator empty its cache.
_LEAST = 1 << 20


def room_below(refused: int, borrow: Borrow) -> int:
    """A size that can be had where this one could not. It may be zero."""
    size = refused // 2
    while size >= _LEAST:
        if borrow(size):
            return size
        size //= 2
    return 0
