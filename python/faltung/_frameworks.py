"""What DLPack leaves to each array library: making arrays, and the stream on which it works."""

import sys
from collections.abc import Sequence
from typing import Any

from faltung import _core, _nvidia
from faltung._borders import Index
from faltung._core import ArgumentError

_DEFAULT_STREAM = 1  # As __dlpack__ names it.
_DTYPES = {
    "float32": _core.DType.f32,
    "float64": _core.DType.f64,
    "bfloat16": _core.DType.bf16,
    "float16": _core.DType.f16,
}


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

    def plain(self, name: str, array: Any) -> Any:
        """The same memory as an ordinary array. Refuses one that means more than its values."""
        kind, base = type(array), self.xp.ndarray
        if kind is base:
            return array
        masked = sys.modules.get("numpy.ma")
        if masked and masked.is_masked(array):
            raise ArgumentError(
                f"{name}: expected an array with nothing masked, got a masked one. "
                "Choose what stands for the masked values with its filled()"
            )
        if kind.__array_ufunc__ is not base.__array_ufunc__:
            raise ArgumentError(
                f"{name}: expected a plain array, got a {kind.__name__}, whose own arithmetic "
                "would be lost. Take its values with numpy.asarray"
            )
        return array.view(base)

    def addressable(self, array: Any) -> Any:
        """The array, or a copy if its bytes are swapped or its strides are not whole elements."""
        if array.dtype.isnative and not any(step % (array.itemsize or 1) for step in array.strides):
            return array
        copy = self.xp.empty(array.shape, array.dtype.newbyteorder("="))
        copy[...] = array
        return copy

    def view(self, name: str, array: Any) -> _core.Tensor:
        tensor = _core.from_dlpack(self._export(array))
        if tensor is None:
            raise _unknown_kind(name, array)
        return tensor

    def check_writable(self, name: str, array: Any) -> None:
        if not array.flags.writeable:
            raise ArgumentError(
                f"{name}: expected an array that can be written, got a read-only one"
            )

    def empty(self, shape: Sequence[int]) -> Any:
        return self.xp.empty(shape, self.like.dtype.newbyteorder("="))

    def add_at(self, array: Any, index: Index, values: Any) -> Any:
        array[index] += values
        return array

    def begin(self) -> int:
        """Readies the device, and returns the stream to work on."""
        return 0

    def finish(self, written: Sequence[Any]) -> None:
        """Lets the library know that work on these arrays has been queued."""

    def _export(self, array: Any) -> object:
        return array


class _PyTorch(Framework):
    module = "torch"
    array_type = "Tensor"

    def plain(self, name: str, array: Any) -> Any:
        torch = self.xp
        tracer = sys.modules.get("torch.fx.experimental.proxy_tensor")
        if array.requires_grad and torch.is_grad_enabled():
            raise ArgumentError(
                f"{name}: expected a tensor that needs no gradient, got one that does. "
                "Detach it, or use faltung.torch.conv, which autograd can follow"
            )
        if (
            array.is_meta
            or array.is_nested
            or array.layout != torch.strided
            or type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        ):
            got = "nested" if array.is_nested else array.type()
            raise ArgumentError(
                f"{name}: expected a plain strided tensor, got a {type(array).__name__} ({got})"
            )
        if not array.is_floating_point():
            raise _unknown_kind(name, array)
        if (
            torch.jit.is_tracing()
            or (tracer and tracer.get_proxy_mode())
            or torch.func.debug_unwrap(array) is not array
            or torch.autograd.forward_ad.unpack_dual(array).tangent is not None
        ):
            raise ArgumentError(
                f"{name}: expected a concrete tensor, got one that PyTorch is tracing or "
                "transforming. Use faltung.torch.conv, which it can follow"
            )
        if any(getattr(array, "names", ())):
            raise ArgumentError(f"{name}: expected unnamed axes, got {array.names}")
        return array

    def addressable(self, array: Any) -> Any:
        return array.resolve_neg()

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

    def _export(self, array: Any) -> object:
        return self.xp.utils.dlpack.to_dlpack(array.detach())


class _CuPy(Framework):
    module = "cupy"

    def plain(self, name: str, array: Any) -> Any:
        if any(step % array.itemsize for step in array.strides):
            raise ArgumentError(f"{name}: expected strides of whole elements, got {array.strides}")
        return array

    def addressable(self, array: Any) -> Any:
        return array

    def view(self, name: str, array: Any) -> _core.Tensor:
        """Not through DLPack, where CuPy gets negative strides wrong."""
        if array.dtype.name not in _DTYPES:
            raise _unknown_kind(name, array)
        gpu = _core.Device.hip if self.xp.cuda.runtime.is_hip else _core.Device.cuda
        strides = [step // array.itemsize for step in array.strides]
        dtype = _DTYPES[array.dtype.name]
        return _core.Tensor(array.data.ptr, dtype, gpu(array.device.id), array.shape, strides)

    def check_writable(self, name: str, array: Any) -> None:
        pass

    def empty(self, shape: Sequence[int]) -> Any:
        with self.like.device:
            return self.xp.empty(shape, self.like.dtype)

    def begin(self) -> int:
        _nvidia.load_libraries()
        with self.like.device:
            return self.xp.cuda.get_current_stream().ptr


class _Jax(Framework):
    """JAX keeps its streams to itself. The work goes on the default stream, and is waited for."""

    module = "jax.numpy"

    def plain(self, name: str, array: Any) -> Any:
        if isinstance(array, sys.modules["jax"].core.Tracer):
            raise ArgumentError(f"{name}: expected a concrete array, got one that JAX is tracing")
        return array

    def addressable(self, array: Any) -> Any:
        return array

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

    def _export(self, array: Any) -> object:
        return array.__dlpack__(stream=None if array.device.platform == "cpu" else _DEFAULT_STREAM)


def _unknown_kind(name: str, array: Any) -> ArgumentError:
    return ArgumentError(
        f"{name}: expected f32, f64, bf16 or f16 on a CPU or a GPU, got "
        f"{array.dtype} on {getattr(array, 'device', 'cpu')}"
    )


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
