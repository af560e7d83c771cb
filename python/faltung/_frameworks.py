"""What DLPack leaves to each array library: making arrays, and the stream on which it works."""

import sys
from collections.abc import Sequence
from typing import Any

from faltung import _core, _nvidia
from faltung._borders import Index
from faltung._core import ArgumentError

_NO_WAIT = -1  # To __dlpack__: the consumer will work on the producer's own stream.
_DEFAULT_STREAM = 1


class Framework:
    """The library, device and dtype of one array. As it stands this class serves NumPy."""

    module = "numpy"
    array_type = "ndarray"

    def __init__(self, like: Any) -> None:
        self.like = like
        self.xp = sys.modules[self.module]

    @classmethod
    def owns(cls, array: object) -> bool:
        return cls.module in sys.modules and isinstance(
            array, getattr(sys.modules[cls.module], cls.array_type)
        )

    def view(self, name: str, array: Any) -> _core.Tensor:
        tensor = _core.from_dlpack(self._export(name, array))
        if tensor is None:
            raise ArgumentError(
                f"{name}: expected f32, f64, bf16 or f16 on a CPU or a GPU, got "
                f"{array.dtype} on {getattr(array, 'device', 'cpu')}"
            )
        return tensor

    def check_writable(self, name: str, array: Any) -> None:
        if not array.flags.writeable:
            raise ArgumentError(
                f"{name}: expected an array that can be written, got a read-only one"
            )

    def empty(self, shape: Sequence[int]) -> Any:
        return self.xp.empty(shape, self.like.dtype)

    def add_at(self, array: Any, index: Index, values: Any) -> Any:
        array[index] += values
        return array

    def begin(self) -> int:
        """Readies the device, and returns the stream to work on."""
        return 0

    def finish(self, written: Sequence[Any]) -> None:
        """Lets the library know that work on these arrays has been queued."""

    def _export(self, name: str, array: Any) -> object:
        return array


class _PyTorch(Framework):
    module = "torch"
    array_type = "Tensor"

    def check_writable(self, name: str, array: Any) -> None:
        pass

    def empty(self, shape: Sequence[int]) -> Any:
        return self.like.new_empty(shape)

    def begin(self) -> int:
        if not self.like.is_cuda:
            return 0
        _nvidia.load_libraries(self.xp.version.cuda)
        return self.xp.cuda.current_stream(self.like.device).cuda_stream

    def finish(self, written: Sequence[Any]) -> None:
        self.xp.autograd.graph.increment_version(written)

    def _export(self, name: str, array: Any) -> object:
        if array.requires_grad and self.xp.is_grad_enabled():
            raise ArgumentError(
                f"{name}: expected a tensor that needs no gradient, got one that does. "
                "Detach it, or use faltung.torch.conv, which autograd can follow"
            )
        if array.is_neg() or array.is_meta or array.layout != self.xp.strided:
            raise ArgumentError(f"{name}: expected a plain strided tensor, got {array.type()}")
        return self.xp.utils.dlpack.to_dlpack(array.detach())


class _CuPy(Framework):
    module = "cupy"

    def check_writable(self, name: str, array: Any) -> None:
        pass

    def empty(self, shape: Sequence[int]) -> Any:
        with self.like.device:
            return super().empty(shape)

    def begin(self) -> int:
        _nvidia.load_libraries()
        with self.like.device:
            return self.xp.cuda.get_current_stream().ptr

    def _export(self, name: str, array: Any) -> object:
        return array.__dlpack__(stream=_NO_WAIT)


class _Jax(Framework):
    """JAX keeps its streams to itself. The work goes on the default stream, and is waited for."""

    module = "jax.numpy"

    def check_writable(self, name: str, array: Any) -> None:
        raise ArgumentError(f"{name}: expected an array that can be written, and JAX's cannot")

    def empty(self, shape: Sequence[int]) -> Any:
        # Nothing else refers to a new array yet, so filling it changes no value that was seen.
        return self.xp.empty(shape, self.like.dtype, device=self.like.device)

    def add_at(self, array: Any, index: Index, values: Any) -> Any:
        return array.at[index].add(values)

    def begin(self) -> int:
        if self.like.device.platform != "cpu":
            _nvidia.load_libraries()
        return 0

    def finish(self, written: Sequence[Any]) -> None:
        _core.wait(self.view("x", self.like).device, 0)

    def _export(self, name: str, array: Any) -> object:
        if isinstance(array, sys.modules["jax"].core.Tracer):
            raise ArgumentError(f"{name}: expected a concrete array, got one that JAX is tracing")
        return array.__dlpack__(stream=None if array.device.platform == "cpu" else _DEFAULT_STREAM)


def framework_of(arrays: dict[str, Any]) -> Framework:
    """That of the first array, which the others must share."""
    (first, like), *_ = arrays.items()
    kind = next((kind for kind in (Framework, _PyTorch, _CuPy, _Jax) if kind.owns(like)), None)
    for name, array in arrays.items():
        if kind is None or not kind.owns(array):
            expected = (
                f"the kind of array that {first} is"
                if kind
                else "a NumPy, PyTorch, CuPy or JAX array"
            )
            raise ArgumentError(f"{name}: expected {expected}, got {type(array).__name__}")
    assert kind is not None
    return kind(like)
