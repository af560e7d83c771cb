"""A convolution's backward pass in a graph, and giving it a prologue."""

import operator
from typing import Any, NamedTuple

import torch
from torch import fx

from faltung.torch._custom_ops import conv_backward
from faltung.torch._fusion import layer_ops, layouts, nodes


class Backward(NamedTuple):
    node: fx.Node
    x: Any
    w: Any
    dy: Any
    geometry: tuple[Any, ...]  # As faltung's operators take it.
    gradients: list[fx.Node | None]  # dx, dw and db, as far as they are used.

    @classmethod
    def of(cls, node: fx.Node) -> "Backward | None":
        """For PyTorch's operator, or faltung's."""
        arguments: Any = node.args
        if node.target is torch.ops.aten.convolution_backward.default:
            (dy, x, w), results = arguments[:3], nodes.results_of(node)
            geometry = layouts.geometry_of(x, *arguments[4:-1])
            return cls(node, x, w, dy, geometry, [results.get(i) for i in range(3)])
        if node.target is not conv_backward:
            return None
        (x, w, dy, wanted), results = arguments[:4], nodes.results_of(node)
        used = [results.get(sum(wanted[:i])) if wanted[i] else None for i in range(3)]
        return cls(node, x, w, dy, arguments[4:], used)

    def take_prologue(self, x: Any, prologue: tuple[Any, ...], is_whole: bool) -> list[fx.Node]:
        """Returns the new results. `x` is what goes into the prologue.

        Unless `is_whole`, only the data pass gets it, and the weight pass reads the old x.
        """
        taken = self.gradients if is_whole else [self.gradients[0], None, None]
        left = [None if each in taken else each for each in self.gradients]
        with self.node.graph.inserting_before(self.node):
            results = self._replace_gradients(taken, layer_ops.prologue_conv_backward, x, *prologue)
            if any(left):
                self._replace_gradients(left, conv_backward, self.x)
        self.node.graph.erase_node(self.node)
        return results

    def _replace_gradients(
        self, gradients: list[fx.Node | None], target: Any, x: Any, *prologue: Any
    ) -> list[fx.Node]:
        wanted = [each is not None for each in gradients]
        new = nodes.call(self.node, target, x, self.w, self.dy, wanted, *self.geometry, *prologue)
        results = [nodes.call(new, operator.getitem, new, i) for i in range(len(new.meta["val"]))]
        for old, result in zip(filter(None, gradients), results, strict=False):
            old.replace_all_uses_with(result)
            old.graph.erase_node(old)
        return results
