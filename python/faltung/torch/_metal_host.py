"""PyTorch as the host of the library's Metal backend: its buffers, its compiler and its stream."""

import contextlib
import functools
import itertools
import os
import platform
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from faltung import _core

DEVICE = "mps"
DTYPES = {
    torch.float32: _core.DType.f32,
    torch.bfloat16: _core.DType.bf16,
    torch.float16: _core.DType.f16,
}


def is_wanted() -> bool:
    return os.environ.get("FALTUNG_METAL", "0") not in ("", "0")


class Host:
    """See metal::Host in src/backends/metal/metal.hpp. A buffer is a tensor."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._buffers: dict[int, Tensor] = {0: torch.empty(16, dtype=torch.uint8, device=DEVICE)}
        self._libraries: dict[_core.DType, Any] = {}

    def library(self, dtype: _core.DType) -> Any:
        """Raises Error with the compiler's message, which is asked only once."""
        if dtype not in self._libraries:
            try:
                self._libraries[dtype] = torch.mps.compile_shader(_core.metal_source(dtype))
            except (RuntimeError, SyntaxError) as error:
                self._libraries[dtype] = f"its Metal kernels do not compile: {error}"
        if isinstance(self._libraries[dtype], str):
            raise _core.Error(self._libraries[dtype])
        return self._libraries[dtype]

    @contextlib.contextmanager
    def addresses_of(self, tensors: Iterable[Tensor]) -> Iterator[list[int]]:
        buffers = [self._add(tensor) for tensor in tensors]
        try:
            yield [buffer << _core.METAL_OFFSET_BITS for buffer in buffers]
        finally:
            for buffer in buffers:
                self.release(buffer)

    def borrow(self, size: int) -> tuple[object, int] | None:
        """What owns so many new bytes and their address, or None if there is no room."""
        buffer = self.allocate(size)
        return (_Loan(self, buffer), buffer << _core.METAL_OFFSET_BITS) if buffer else None

    def allocate(self, size: int) -> int:
        try:
            return self._add(torch.empty(size, dtype=torch.uint8, device=DEVICE))
        except RuntimeError:
            return 0

    def release(self, buffer: int) -> None:
        del self._buffers[buffer]

    def upload(self, buffer: int, offset: int, data: bytearray) -> None:
        self._buffers[buffer][offset : offset + len(data)].copy_(
            torch.frombuffer(data, dtype=torch.uint8)
        )

    def download(self, buffer: int, offset: int, data: bytearray) -> None:
        torch.frombuffer(data, dtype=torch.uint8).copy_(
            self._buffers[buffer][offset : offset + len(data)]
        )

    def wait(self) -> None:
        torch.mps.synchronize()

    def launch(
        self,
        dtype: _core.DType,
        kernel: str,
        buffers: Sequence[int],
        parameters: list[int],
        threads: int,
        group_size: int,
    ) -> None:
        tensors = (self._buffers[buffer] for buffer in buffers)
        getattr(self.library(dtype), kernel)(
            *tensors, parameters, threads=threads, group_size=group_size
        )

    def _add(self, tensor: Tensor) -> int:
        """The numbers go round, since an address has only so many bits for them."""
        while True:
            buffer = next(self._numbers) % (1 << 62 - _core.METAL_OFFSET_BITS)
            if buffer not in self._buffers:
                self._buffers[buffer] = tensor
                return buffer


class _Loan:
    def __init__(self, host: Host, buffer: int) -> None:
        self._release = functools.partial(host.release, buffer)

    def __del__(self) -> None:
        self._release()


@functools.cache
def host() -> Host:
    """The first call lets the library use the GPU. Raises UnsupportedError if there is none."""
    if not torch.backends.mps.is_available():
        raise _core.UnsupportedError("PyTorch finds no Apple GPU")
    result = Host()
    _core.attach_metal(result, f"{torch.backends.mps.get_name()}, macOS {platform.mac_ver()[0]}")
    return result
