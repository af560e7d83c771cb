"""Convolution for training neural networks, on CPUs and NVIDIA GPUs.

`faltung.torch.enable()` makes an unchanged PyTorch model use it, and `faltung.jax` and
`faltung.paddle` do the same for theirs. `faltung.conv` and its relatives take arrays directly.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from faltung._arrays import conv, conv_backward, conv_double_backward, conv_transpose
from faltung._core import VERSION, ArgumentError, Error, OutOfMemoryError, UnsupportedError
from faltung._policy import Math

__version__ = VERSION

if TYPE_CHECKING:
    from faltung import jax as jax
    from faltung import paddle as paddle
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
    # Only those who ask for a drop-in pay for importing its framework, or need to have it.
    if name in ("torch", "jax", "paddle"):
        return importlib.import_module(f"faltung.{name}")
    raise AttributeError(f"module 'faltung' has no attribute {name!r}")
