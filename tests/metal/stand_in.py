"""A stand-in for `torch.mps.compile_shader`, which runs on tensors in the host's memory.

It follows torch/csrc/mps/Module.cpp, and refuses whatever Metal leaves undefined.
"""

import ctypes
import functools
import tempfile
from pathlib import Path

import torch

import shader

SIMD_WIDTH = 32
MOST_THREADS_IN_GROUP = 1024
MOST_INLINE_BYTES = 4096

_RUNNER = Path(__file__).parents[2] / "build/tests/runner/librunner.so"


class _Grid(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_uint) for name in ("blocks", "threads", "wave_width"))


@functools.cache
def _runner():
    return ctypes.CDLL(str(_RUNNER), ctypes.RTLD_GLOBAL)


@functools.cache
def compile_shader(source):
    _runner()
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        kernels = shader.compile_to(file.name, source)
        return _Library(ctypes.CDLL(file.name), kernels)


class _Library:
    def __init__(self, code, kernels):
        for name, parameters in kernels.items():
            buffers = sum(attribute.startswith("buffer") for _, attribute in parameters)
            setattr(self, name, functools.partial(_launch, code[f"launch_{name}"], buffers))


def _launch(entry, buffers, *arguments, threads, group_size):
    """`threads` counts threads, and not groups."""
    if len(arguments) != buffers:
        raise RuntimeError(f"the kernel has {buffers} buffers, and got {len(arguments)}")
    if not 0 < group_size <= MOST_THREADS_IN_GROUP:
        raise ValueError(f"Threadgroup size exceeds {MOST_THREADS_IN_GROUP} limit")
    if not 0 < threads < 2**32 or threads % group_size:
        raise RuntimeError(f"{threads} threads are no grid of whole threadgroups")
    tensors = list(map(_as_buffer, arguments))
    addresses = (ctypes.c_void_p * buffers)(*(each.data_ptr() for each in tensors))
    if _runner().runner_launch(
        entry, addresses, _Grid(threads // group_size, group_size, SIMD_WIDTH), None
    ):
        raise RuntimeError("some threads of a threadgroup missed a barrier")


def _as_buffer(argument):
    """A tensor brings its offset, and no strides. Integers arrive as int64."""
    if isinstance(argument, torch.Tensor):
        return argument
    values = argument if isinstance(argument, list | tuple) else [argument]
    if not values or not all(isinstance(each, int | float) for each in values):
        raise RuntimeError(f"Unsupported argument: {argument!r}")
    tensor = torch.tensor(
        values, dtype=torch.int64 if isinstance(values[0], int) else torch.float32
    )
    if tensor.nbytes > MOST_INLINE_BYTES:
        raise RuntimeError(f"{tensor.nbytes} bytes are too many to pass by value")
    return tensor
