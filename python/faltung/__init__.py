"""Convolution for training neural networks, on CPUs and NVIDIA GPUs.

`faltung.torch.enable()` makes an unchanged PyTorch model use it. `faltung.conv` and its
relatives take NumPy, PyTorch, CuPy and JAX arrays directly.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from faltung._arrays import conv, conv_backward, conv_double_backward, conv_transpose
from faltung._core import VERSION, ArgumentError, Error, OutOfMemoryError, UnsupportedError
from faltung._policy import Math

__version__ = VERSION

if TYPE_CHECKING:
    from faltung import torch as torch

__all__ = [
    "ArgumentError",
    "Error",
    "Math",
    "OutOfMemoryError",
    "UnsupportedError",
    "__version__",
    "conv",
    "conv_backward",
    "conv_double_backward",
    "conv_transpose",
]


def __getattr__(name: str) -> ModuleType:
    # Only those who ask for faltung.torch pay for importing PyTorch, or need to have it.
    if name == "torch":
        return importlib.import_module("faltung.torch")
    raise AttributeError(f"module 'faltung' has no attribute {name!r}")
