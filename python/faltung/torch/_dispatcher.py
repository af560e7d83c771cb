"""Putting kernels in the place of PyTorch's own, and taking them out again."""

import collections
import functools
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from faltung import _core
from faltung.torch import _kernels, _private

DEVICES = ("CPU", "CUDA")

# PyTorch's own kernels, by operator and dispatch key.
_originals: dict[tuple[str, str], Any] = {}
# A thread may be in a kernel that has just been removed, and still be waiting for the GIL. So the
# kernels of the latest removals are kept alive: a few, and however many were that recent.
_removed: collections.deque[tuple[float, object]] = collections.deque()
_REMOVALS_KEPT = 8
_SECONDS_KEPT = 0.05


class Override(NamedTuple):
    name: str  # Of an operator in aten, with its overload if that is not the default.
    key: str
    kernel: Callable[..., Any]
    with_keyset: bool = False


class Overrides:
    """Kernels that go in and out of the dispatcher as one, maybe at every step of a training run.

    PyTorch never frees a few bytes of each new library, or of each handle to a kernel of its own.
    Under glibc such a crumb can keep a whole tensor's memory from being used again, so both are
    made only once.
    """

    def __init__(self, overrides: Sequence[Override]) -> None:
        self._overrides = overrides
        self.is_installed = False
        for name, key, *_ in overrides:
            if not key.startswith("Autograd"):
                _originals[name, key] = torch.library.get_kernel(f"aten::{name}", key)
        self._library = _kernels.new_library("aten", "IMPL")
        self._registrar = self._library.m

    def install(self) -> None:
        """If it fails, none is in."""
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                for name, key, kernel, with_keyset in self._overrides:
                    self._library.impl(name, kernel, key, with_keyset=with_keyset)
        except BaseException:
            self._empty_library()
            raise
        self.is_installed = True

    @staticmethod
    def can_be_removed() -> bool:
        """Not under a thread that convolves: PyTorch reads its table of kernels without a lock."""
        # Autograd's own threads, which Python calls dummies, only work for one of the others.
        threads = (each for each in threading.enumerate() if not each.name.startswith("Dummy-"))
        others = {thread.ident for thread in threads} - {threading.get_ident()}
        return others.isdisjoint(_core.convolving_threads())

    def remove(self) -> None:
        now = time.monotonic()
        while len(_removed) >= _REMOVALS_KEPT and _removed[0][0] < now - _SECONDS_KEPT:
            _removed.popleft()
        kernels = [torch.library.get_kernel(f"aten::{n}", key) for n, key, *_ in self._overrides]
        _removed.append((now, kernels))
        self._empty_library()
        self.is_installed = False

    def _empty_library(self) -> None:
        _private.destroy_library(self._library)
        self._library.m = self._registrar


def operator_named(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def original(name: str, device: str | None = None) -> Callable[..., Any]:
    """PyTorch's own kernel for an operator that has been overridden on the devices' keys."""
    return functools.partial(_call_original, name, device)


def _call_original(name: str, device: str | None, *arguments: Any) -> Any:
    with _private.no_torch_function():
        device = device or ("CUDA" if arguments[0].is_cuda else "CPU")
        keys = torch.DispatchKeySet(getattr(torch.DispatchKey, device))
        return _originals[name, device].call_boxed(keys, *arguments)
