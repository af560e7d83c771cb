"""A layer's result and both gradients as one function of JAX's.

It leaves PyTorch out, so that a child process can import it quickly.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

if TYPE_CHECKING:
    from bench.suite import Layer, Mode


@dataclass(frozen=True)
class Program:
    shapes: Sequence[Sequence[int]]  # Of x, w and dy.
    dtype: str
    options: dict[str, Any]  # For lax.conv_general_dilated.

    @staticmethod
    def of(layer: "Layer", mode: "Mode") -> "Program":
        """Channels-last layers have Flax's filters, and the others Equinox's."""
        space, per_group = "DHW"[-len(layer.size) :], layer.in_channels // layer.groups
        x, w, y = layer.x, (layer.out_channels, per_group, *layer.kernel), layer.y
        numbers = (f"NC{space}", f"OI{space}", f"NC{space}")
        if mode.channels == "last":
            x, w, y = (x[0], *x[2:], x[1]), (*w[2:], w[1], w[0]), (y[0], *y[2:], y[1])
            numbers = (f"N{space}C", f"{space}IO", f"N{space}C")

        stride, spacing, pads = layer.stride, None, list(layer.padding)
        if layer.transposed:
            stride, spacing = (1,) * len(stride), stride
            axes = zip(layer.dilation, layer.kernel, pads, strict=True)
            pads = [dilation * (taps - 1) - pad for dilation, taps, pad in axes]
        options = {
            "window_strides": stride,
            "padding": [(pad, pad) for pad in pads],
            "lhs_dilation": spacing,
            "rhs_dilation": layer.dilation,
            "dimension_numbers": numbers,
            "feature_group_count": layer.groups,
        }
        return Program((x, w, y), str(mode.dtype).removeprefix("torch."), options)

    @property
    def sizes(self) -> list[int]:
        return list(map(math.prod, self.shapes))

    def lowered(self) -> Any:
        """From x, w and dy to y, dx and dw, through faltung if that is on now.

        The operands come flat, so that DLPack has no layout to convey. Reshaping moves nothing.
        """

        def all_three(*flat: jax.Array) -> Sequence[jax.Array]:
            x, w, dy = map(jax.lax.reshape, flat, self.shapes)
            y, pull_back = jax.vjp(
                lambda x, w: jax.lax.conv_general_dilated(x, w, **self.options), x, w
            )
            return y, *pull_back(dy)

        operands = (jax.ShapeDtypeStruct((size,), self.dtype) for size in self.sizes)
        with jax.enable_x64(self.dtype == "float64"):
            return jax.jit(all_three).lower(*operands)


def time_first_runs(parent: Connection) -> None:
    """For each program that it is sent, it says when the run starts, and then how long it took."""
    jax.config.update("jax_enable_x64", True)
    while True:
        program = parent.recv()
        compiled = program.lowered().compile()
        operands = [jax.device_put(np.ones(size, program.dtype)) for size in program.sizes]
        jax.block_until_ready(operands)
        parent.send(None)
        start = time.perf_counter()
        jax.block_until_ready(compiled(*operands))
        parent.send(time.perf_counter() - start)
