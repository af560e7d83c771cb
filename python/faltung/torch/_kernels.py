"""Entering Python functions into PyTorch's dispatcher and its autograd."""

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from faltung import _core
from faltung.torch import _private


def new_library(namespace: str, kind: str) -> torch.library.Library:
    """PyTorch's would be torn down by an exit handler, while daemon threads are in its kernels."""
    library = torch.library.Library(namespace, kind)
    for reference in weakref.getweakrefs(library):
        if isinstance(finalizer := reference.__callback__, weakref.finalize):
            finalizer.atexit = False
    return library


def hide_from_compiler(function: Callable[..., Any]) -> None:
    """At a graph break torch.compile traces the next Python frame that it meets, even a kernel's.

    Unlike torch.compiler.disable, this costs nothing at each call, and imports nothing.
    """
    skip = _private.frame_action_skip
    _private.set_code_exec_strategy(function.__code__, _private.FrameExecStrategy(skip, skip))


def register(
    library: torch.library.Library, name: str, key: str, kernel: Callable[..., Any]
) -> None:
    """For a kernel that is written in Python."""
    hide_from_compiler(kernel)
    library.impl(name, _core.exit_safe(kernel), key)


def make_exit_safe(function: Any) -> None:
    """Autograd calls a Function's rules from C++, as the dispatcher calls a kernel."""
    function.forward = staticmethod(_core.exit_safe(function.forward))
    node = _private.node_class(function)
    for name in ("apply", "apply_jvp"):
        # A C function does not bind itself as a method, and no Python code may run before it.
        bind = functools.partial(types.MethodType, _core.exit_safe(getattr(node, name)))
        setattr(node, name, property(bind))
