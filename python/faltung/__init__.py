"""Convolution for training neural networks, on CPUs and NVIDIA GPUs.

`faltung.torch.enable()` makes an unchanged PyTorch model use it.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from faltung._core import ArgumentError, Error, OutOfMemoryError, __version__
from faltung._policy import Math

if TYPE_CHECKING:
    from faltung import torch as torch

__all__ = ["ArgumentError", "Error", "Math", "OutOfMemoryError", "__version__"]


def __getattr__(name: str) -> ModuleType:
    # Only those who ask for faltung.torch pay for importing PyTorch, or need to have it.
    if name == "torch":
        return importlib.import_module("faltung.torch")
    raise AttributeError(f"module 'faltung' has no attribute {name!r}")
