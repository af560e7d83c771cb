"""Entering the kernels that tell a tracer the sizes and strides of an operator's results."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from faltung.torch import _private


def register(library: torch.library.Library, operator: Any, fake: Callable[..., Any]) -> None:
    def traced(*arguments: Any) -> Any:
        # However a graph reaches Inductor, that runs this before it makes the operator's node.
        if node_class := _private.inductor_call_class():
            _shorten_descriptions(node_class)
        return fake(*arguments)

    torch.library.register_fake(operator, traced, lib=library)


@functools.cache
def _shorten_descriptions(node_class: Any) -> None:
    """Makes Inductor describe a call of one of faltung's operators by its name alone.

    It would spell out the call's inputs, and theirs in turn, which doubles the text with each
    residual. It writes that text for an error, and PyTorch 2.11 for any operator that is new to it.
    """
    in_full = node_class.__str__

    def describe(node: Any) -> str:
        name = str(node.op_overload)
        return name if name.startswith("faltung.") else in_full(node)

    node_class.__str__ = node_class.__repr__ = describe
