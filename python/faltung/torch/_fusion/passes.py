"""Entering faltung's three passes into one compilation.

The first sees PyTorch's functions whole, before autograd. The second sees the forward and the
backward graph as one, in operators. The third sees each, just before Inductor generates code.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import fx

from faltung.torch import _native
from faltung.torch._fusion import (
    _private,
    activation_gradients,
    convolutions,
    floats,
    layouts,
    moments,
    nodes,
    norm_neighbours,
    norms,
    prologues,
)
from faltung.torch._fusion._private import AttrSource, CustomGraphPass, get_hash_for_files

Rewrite = Callable[[fx.Graph], None]

_CHECKPOINT = "tag_activation_checkpoint"
# Under these a graph's tensors carry more than the fused operators know of.
_TRANSFORMS = ("functorch", "forward_ad", "dual_level", "autograd.grad", "autograd_grad")


def patches_for(module: fx.GraphModule, options: Mapping[str, Any]) -> dict[str, Any]:
    """Makes a graph's floats constant, and returns the settings of Inductor's to change for it.

    `options` are those that are changed already.
    """

    def setting(name: str) -> Any:
        return options.get(name, getattr(_private.inductor_config, name))

    targets = [_name_of(node.target) for each in _modules(module) for node in each.graph.nodes]
    if (
        not any("conv" in target or "_norm" in target for target in targets)
        or any(word in target for target in targets for word in _TRANSFORMS)
        # Code that is to run without Python cannot call faltung's operators.
        or setting("cpp_wrapper")
        # Freezing folds norms into weights, and packs those, but only for PyTorch's operators.
        or setting("freezing")
    ):
        return {}
    _compile_again_if_changed("fuse", "norms")
    if not _native.drop_in.fuse:
        return {}
    for each in _modules(module):
        floats.make_constant(each)
    before: list[Rewrite] = [nodes.remove_idle_dropouts]
    before += [norms.fuse] if _native.drop_in.norms else []
    before.append(convolutions.fuse)
    may_turn = setting("layout_optimization")
    joint: list[Rewrite] = [
        functools.partial(each.move_into_convolutions, may_turn=may_turn)
        for each in (prologues, activation_gradients)
    ]
    joint += [layouts.keep_strides_of_gradients] if may_turn else []
    after: list[Rewrite] = [layouts.prefer_channels_last] if may_turn else []
    after.append(norm_neighbours.take_in_sums)
    after += [
        layouts.keep_channels_last,
        moments.move_into_convolutions,
        norm_neighbours.take_in_updates,
    ]
    rewrites = {
        "pre_grad_custom_pass": before,
        "joint_custom_post_pass": joint,
        "post_grad_custom_post_pass": after,
    }
    return {slot: _after(setting(slot), ours) for slot, ours in rewrites.items()}


def _name_of(target: Any) -> str:
    target = target.func if isinstance(target, functools.partial) else target
    return f"{target.__module__}.{getattr(target, '__name__', '')}" if callable(target) else ""


def _modules(module: Any) -> Iterator[fx.GraphModule]:
    """With those of its higher-order operators, such as activation checkpointing."""
    return (each for each in module.modules() if isinstance(each, fx.GraphModule))


def _compile_again_if_changed(*switches: str) -> None:
    module = _private.InstructionTranslator.current_tx().import_source(_native.__name__)
    for name in switches:
        switch = AttrSource(AttrSource(module, "drop_in"), name)
        _private.install_guard(switch.make_guard(_private.GuardBuilder.CONSTANT_MATCH))


def _after(theirs: Any, ours: list[Rewrite]) -> Any:
    """One pass that runs whatever a user has put into a slot, and then faltung's."""
    first = list(theirs) if isinstance(theirs, list | tuple) else [theirs] if theirs else []
    if any(isinstance(each, _private.InferenceAwarePass) for each in first):
        return theirs
    chain = _Chain(first, ours)
    # Inductor keeps no code that a pass without an identity has touched.
    has_identity = all(isinstance(each, CustomGraphPass) and each.uuid() for each in first)
    return chain if has_identity else chain.__call__


class _Chain(CustomGraphPass):
    def __init__(self, theirs: list[Any], ours: list[Rewrite]) -> None:
        self.theirs, self.ours = theirs, ours

    def __call__(self, graph: fx.Graph) -> None:
        for rewrite in self.theirs:
            rewrite(graph)
        self._rewrite(graph)

    def _rewrite(self, graph: fx.Graph) -> None:
        for rewrite in self.ours:
            rewrite(graph)
        for node in graph.find_nodes(op="get_attr"):
            if node.users and all(str(user.target) == _CHECKPOINT for user in node.users):
                inner = getattr(graph.owning_module, node.target)
                if isinstance(inner, fx.GraphModule):
                    self._rewrite(inner.graph)
                    inner.recompile()

    def uuid(self) -> Any:
        names = [_name_of(each) for each in self.ours]
        return (*(each.uuid() for each in self.theirs), *names, _digest())


@functools.cache
def _digest() -> bytes:
    """Of all that decides what the passes leave in a graph."""
    return get_hash_for_files(tuple(sorted(map(str, Path(_native.__file__).parent.rglob("*.py")))))
