"""What DLPack leaves to each array library: making arrays, and the stream on which it works."""

import contextlib
import functools
import importlib
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from faltung import _core, _nvidia
from faltung._core import ArgumentError

_DEFAULT_STREAM = 1  # As __dlpack__ names it.
_DLPACK_CUDA = 2
_ALIGNMENT = 64
_CPU = _core.Device.cpu()
_DTYPES = {
    "float32": _core.DType.f32,
    "float64": _core.DType.f64,
    "bfloat16": _core.DType.bf16,
    "float16": _core.DType.f16,
    "int32": _core.DType.i32,
}
_INTEGERS = ("segments", "cache_seqlens", "conv_state_indices")


class Framework:
    """The library, device and dtype of one array. As it stands this class serves NumPy."""

    module = "numpy"
    array_type = "ndarray"

    def __init__(self, like: Any) -> None:
        self.like = like
        self.xp = sys.modules[self.module]

    def take(self, name: str, array: Any) -> tuple[Any, _core.Tensor]:
        """The array, or a copy that the library can address, and a view of that."""
        if not self.is_own(array):
            raise ArgumentError(
                f"{name}: expected the kind of array that x is, got {type(array).__name__}"
            )
        array = self.addressable(self.plain(name, array))
        return array, self.view(name, array)

    def is_own(self, array: Any) -> bool:
        return type(array) is type(self.like) or _kind_of(array) is type(self)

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
        if tensor is None or not _suits(name, tensor.dtype):
            raise _unknown_kind(name, array)
        return tensor

    def address(self, array: Any) -> int:
        return self.view("x", array).address

    def check_writable(self, name: str, array: Any) -> None:
        if not array.flags.writeable:
            raise ArgumentError(
                f"{name}: expected an array that can be written, got a read-only one"
            )

    def empty(self, shape: Sequence[int]) -> Any:
        return self.xp.empty(shape, self.like.dtype.newbyteorder("="))

    def integers(self, values: Sequence[int]) -> Any:
        """As int32, on x's device."""
        return self.xp.asarray(values, self.xp.int32)

    def permuted(self, array: Any, axes: Sequence[int]) -> Any:
        return array.transpose(axes)

    def borrow(self, size: int) -> tuple[object, int] | None:
        """What owns so many new bytes and their address, or None if there is no room."""
        try:
            block = self.empty([(size + _ALIGNMENT) // self.like.dtype.itemsize + 1])
        except (MemoryError, RuntimeError):  # PyTorch and JAX raise the second.
            return None
        address = self.address(block)
        return block, address + -address % _ALIGNMENT

    def begin(self) -> int:
        """Readies the device, and returns the stream to work on."""
        return 0

    def finish(self) -> None:
        """Comes once the work has been queued."""

    def returned(self, array: Any) -> Any:
        """A finished result from `empty`, as the caller's kind of array."""
        return array

    def write_back(self, array: Any, taken: Any) -> None:
        """Completes an output of the caller's, for which `take` gave `taken`."""
        if taken is not array and not self.xp.may_share_memory(array, taken):
            self.plain("out", array)[...] = taken

    def _export(self, array: Any) -> object:
        return array


class _PyTorch(Framework):
    module = "torch"
    array_type = "Tensor"

    def plain(self, name: str, array: Any) -> Any:
        torch = self.xp
        if array.requires_grad and torch.is_grad_enabled():
            raise ArgumentError(
                f"{name}: expected a tensor that needs no gradient, got one that does. "
                "Detach it, or use faltung.torch.conv, which autograd can follow"
            )
        if (
            array.is_nested
            or array.layout is not torch.strided
            or type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        ):
            got = "nested" if array.is_nested else array.type()
            raise ArgumentError(
                f"{name}: expected a plain strided tensor, got a {type(array).__name__} ({got})"
            )
        if (
            (array is self.like and self._is_traced())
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

    def _is_traced(self) -> bool:
        tracer = sys.modules.get("torch.fx.experimental.proxy_tensor")
        return self.xp.jit.is_tracing() or bool(tracer and tracer.get_proxy_mode())

    def addressable(self, array: Any) -> Any:
        return array.resolve_neg() if array.is_neg() else array

    def address(self, array: Any) -> int:
        return array.data_ptr()

    def check_writable(self, name: str, array: Any) -> None:
        pass

    def empty(self, shape: Sequence[int]) -> Any:
        return self.like.new_empty(size=shape)

    def integers(self, values: Sequence[int]) -> Any:
        return self.like.new_tensor(values, dtype=self.xp.int32)

    def permuted(self, array: Any, axes: Sequence[int]) -> Any:
        return array.permute(axes)

    def write_back(self, array: Any, taken: Any) -> None:
        if taken is not array:
            array[...] = taken
        self.xp.autograd.graph.increment_version(array)

    def begin(self) -> int:
        if not self.like.is_cuda:
            return 0
        _nvidia.load_libraries(self.xp.version.cuda)
        return self.xp.cuda.current_stream(self.like.get_device()).cuda_stream

    def view(self, name: str, array: Any) -> _core.Tensor:
        """Not through DLPack, whose export takes several times as long."""
        return _core.Tensor(
            array.data_ptr(), *kind_in_pytorch(name, array), array.shape, array.stride()
        )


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
        if not _suits(name, _DTYPES.get(array.dtype.name)):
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

    def integers(self, values: Sequence[int]) -> Any:
        with self.like.device:
            return self.xp.asarray(values, self.xp.int32)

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
        if (count := len(array.sharding.device_set)) > 1:
            raise ArgumentError(
                f"{name}: expected an array on one device, got one on {count}. "
                "Use faltung.jax.enable() and jax.shard_map"
            )
        return array

    def addressable(self, array: Any) -> Any:
        return array

    def address(self, array: Any) -> int:
        return array.ctypes.data if self._is_on_cpu() else super().address(array)

    def check_writable(self, name: str, array: Any) -> None:
        raise ArgumentError(f"{name}: expected an array that can be written, and JAX's cannot")

    def empty(self, shape: Sequence[int]) -> Any:
        if not self._is_on_cpu():
            # Nothing else refers to a new array yet, so filling it changes no value that was seen.
            with self._at_once() as device:
                return self.xp.empty(shape, self.like.dtype, device=device)
        # JAX takes NumPy's memory over without a copy if it is aligned.
        size = math.prod(shape) * self.like.dtype.itemsize
        block = sys.modules["numpy"].empty(size + _ALIGNMENT, "u1")
        return block[-block.ctypes.data % _ALIGNMENT :][:size].view(self.like.dtype).reshape(shape)

    def integers(self, values: Sequence[int]) -> Any:
        with self._at_once() as device:
            return self.xp.asarray(values, self.xp.int32, device=device)

    def borrow(self, size: int) -> tuple[object, int] | None:
        if self._is_on_cpu():
            return super().borrow(size)
        # JAX compiles a program for each size of array, so sizes are rounded up to three bits.
        step = 1 << max(size.bit_length() - 3, 0)
        loan = super().borrow(-(-size // step) * step)
        return loan and (_Loan(loan[0], self.view("x", self.like).device), loan[1])

    def returned(self, array: Any) -> Any:
        if not self._is_on_cpu():
            return array
        return sys.modules["jax"].device_put(array, self.like.device)

    def begin(self) -> int:
        if not self._is_on_cpu():
            _nvidia.load_libraries()
        return 0

    def finish(self) -> None:
        _core.wait(self.view("x", self.like).device, 0)

    def _is_on_cpu(self) -> bool:
        return self.like.device.platform == "cpu"

    @contextlib.contextmanager
    def _at_once(self) -> Iterator[Any]:
        """Within it new arrays are concrete, even while JAX traces, and start on x's device."""
        jax, device = sys.modules["jax"], self.like.device
        with jax.ensure_compile_time_eval(), jax.default_device(device):
            yield device

    def _export(self, array: Any) -> object:
        return array.__dlpack__(stream=None if array.device.platform == "cpu" else _DEFAULT_STREAM)


class _Loan:
    """Holds a block until the default stream is done with it, which its library cannot know."""

    def __init__(self, block: object, device: _core.Device) -> None:
        self._block, self._device = block, device

    def __del__(self) -> None:
        _core.wait(self._device, 0)


class _AnyOther(Framework):
    """An array in the host's memory that offers DLPack. NumPy stands in for its library."""

    def __init__(self, like: Any) -> None:
        importlib.import_module(self.module)
        super().__init__(like)
        self._dtype = self.plain("x", like).dtype

    def plain(self, name: str, array: Any) -> Any:
        try:
            return self.xp.from_dlpack(array)
        except (BufferError, RuntimeError) as error:
            raise ArgumentError(
                f"{name}: expected an array that NumPy can take through DLPack, got a "
                f"{type(array).__name__} that it cannot: {error}"
            ) from error

    def check_writable(self, name: str, array: Any) -> None:
        super().check_writable(name, self.plain(name, array))

    def empty(self, shape: Sequence[int]) -> Any:
        return self.xp.empty(shape, self._dtype)

    def integers(self, values: Sequence[int]) -> Any:
        return self.returned(super().integers(values))

    def borrow(self, size: int) -> tuple[object, int] | None:
        return Framework(self.empty([0])).borrow(size)

    def returned(self, array: Any) -> Any:
        if hasattr(self.like, "__array_namespace__"):
            library = self.like.__array_namespace__()
        else:
            library = sys.modules[type(self.like).__module__.partition(".")[0]]
        return getattr(library, "from_dlpack", self.xp.asarray)(array)

    def write_back(self, array: Any, taken: Any) -> None:
        pass


class _AnyOtherOnGpu(Framework):
    """An array on an NVIDIA GPU that offers DLPack, and the array API for making its results.

    The work goes on the default stream, and is waited for.
    """

    def __init__(self, like: Any) -> None:
        if not hasattr(like, "__array_namespace__"):
            raise ArgumentError(
                "x: expected an array on a GPU to offer the array API beside DLPack, got a "
                f"{type(like).__name__}. Take it through cupy.from_dlpack or torch.from_dlpack"
            )
        self.like, self.xp = like, like.__array_namespace__()

    def plain(self, name: str, array: Any) -> Any:
        return array

    def addressable(self, array: Any) -> Any:
        return array

    def check_writable(self, name: str, array: Any) -> None:
        raise ArgumentError(
            f"{name}: expected an array that is known to be writable, got a {type(array).__name__}"
        )

    def empty(self, shape: Sequence[int]) -> Any:
        return self.xp.empty(tuple(shape), dtype=self.like.dtype, device=self.like.device)

    def integers(self, values: Sequence[int]) -> Any:
        return self.xp.asarray(values, dtype=self.xp.int32, device=self.like.device)

    def permuted(self, array: Any, axes: Sequence[int]) -> Any:
        return self.xp.permute_dims(array, tuple(axes))

    def borrow(self, size: int) -> tuple[object, int] | None:
        count = (size + _ALIGNMENT) // 4 + 1
        try:
            block = self.xp.empty((count,), dtype=self.xp.float32, device=self.like.device)
        except (MemoryError, RuntimeError):
            return None
        view = self.view("x", block)
        return _Loan(block, view.device), view.address + -view.address % _ALIGNMENT

    def begin(self) -> int:
        _nvidia.load_libraries()
        return 0

    def finish(self) -> None:
        _core.wait(self.view("x", self.like).device, 0)

    def _export(self, array: Any) -> object:
        return array.__dlpack__(stream=_DEFAULT_STREAM)


@functools.cache
def _dtype_in_pytorch(dtype: object) -> _core.DType | None:
    return _DTYPES.get(str(dtype).removeprefix("torch."))


def kind_in_pytorch(name: str, tensor: Any) -> tuple[_core.DType, _core.Device]:
    dtype = _dtype_in_pytorch(tensor.dtype)
    dtype = dtype if _suits(name, dtype) else None
    if dtype is not None and tensor.is_cpu:
        return dtype, _CPU
    if dtype is None or not tensor.is_cuda:
        raise _unknown_kind(name, tensor)
    # A ROCm build calls AMD's GPUs "cuda" too, with the same streams and allocator.
    gpu = _core.Device.hip if sys.modules["torch"].version.hip else _core.Device.cuda
    return dtype, gpu(tensor.get_device())


def _suits(name: str, dtype: _core.DType | None) -> bool:
    return dtype is not None and (dtype is _core.DType.i32) == (name in _INTEGERS)


def _unknown_kind(name: str, array: Any) -> ArgumentError:
    dtypes = "int32" if name in _INTEGERS else "f32, f64, bf16 or f16"
    return ArgumentError(
        f"{name}: expected {dtypes} on a CPU or a GPU, got "
        f"{array.dtype} on {getattr(array, 'device', 'cpu')}"
    )


_kinds: dict[type, type[Framework]] = {}


def _kind_of(array: Any) -> type[Framework] | None:
    for kind in (Framework, _PyTorch, _CuPy, _Jax) if type(array) not in _kinds else ():
        module = sys.modules.get(kind.module)
        if module and isinstance(array, getattr(module, kind.array_type)):
            _kinds[type(array)] = kind
    if type(array) in _kinds or not hasattr(array, "__dlpack__"):
        return _kinds.get(type(array))
    on_gpu = hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] == _DLPACK_CUDA
    return _AnyOtherOnGpu if on_gpu else _AnyOther


def framework_of(x: Any) -> Framework:
    kind = _kind_of(x)
    if kind is None:
        raise ArgumentError(
            f"x: expected an array that offers DLPack, such as NumPy's, got {type(x).__name__}"
        )
    return kind(x)
