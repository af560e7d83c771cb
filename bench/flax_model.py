"""A ConvNeXt in Flax, and its training step."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax
from flax import linen as nn
from jax import Array

_CLASSES = 1000
_FIRST_WIDTH = 96

State = tuple[Any, Any]  # The weights, and the optimiser's state.


class ConvNeXt(nn.Module):
    depths: Sequence[int]
    dtype: str  # Of the arithmetic. The weights are in f32.

    @nn.compact
    def __call__(self, x: Array) -> Array:
        dtype = self.dtype
        for stage, depth in enumerate(self.depths):
            width = _FIRST_WIDTH << stage
            if stage == 0:
                x = nn.LayerNorm(dtype=dtype)(nn.Conv(width, (4, 4), 4, dtype=dtype)(x))
            else:
                x = nn.Conv(width, (2, 2), 2, dtype=dtype)(nn.LayerNorm(dtype=dtype)(x))
            for block in range(depth):
                y = nn.Conv(width, (7, 7), feature_group_count=width, dtype=dtype)(x)
                y = nn.Dense(4 * width, dtype=dtype)(nn.LayerNorm(dtype=dtype)(y))
                y = nn.Dense(width, dtype=dtype)(nn.gelu(y))
                gain = self.param(f"gain_{stage}_{block}", nn.initializers.ones, (width,))
                x += gain.astype(dtype) * y
        return nn.Dense(_CLASSES)(nn.LayerNorm()(x.mean((1, 2))))


def training(depths: Sequence[int], shape: Sequence[int], dtype: str) -> tuple[Any, State, Any]:
    """A step of SGD with momentum, which maps a state and a batch to the next state; and those."""
    model, optimizer = ConvNeXt(tuple(depths), dtype), optax.sgd(1e-3, momentum=0.9)
    random = np.random.default_rng(0)
    images = random.standard_normal(shape, np.float32)
    labels = random.integers(0, _CLASSES, shape[0], np.int32)

    def drawn(like: Any) -> Any:
        """Flax's own initialisers would take longer to compile than the benchmark takes to run."""
        if like.ndim == 1:  # Not zero, or a gain would hide its branch's gradients.
            return random.uniform(0.1, 0.3, like.shape).astype("f4")
        fan_in = math.prod(like.shape[:-1])
        return random.standard_normal(like.shape, np.float32) / math.sqrt(fan_in)

    def loss_of(weights: Any, images: Array, labels: Array) -> Array:
        logits = model.apply(weights, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def step(state: State, batch: tuple[Array, Array]) -> State:
        weights, moments = state
        updates, moments = optimizer.update(jax.grad(loss_of)(weights, *batch), moments)
        return optax.apply_updates(weights, updates), moments

    weights = jax.tree.map(drawn, jax.eval_shape(model.init, jax.random.key(0), images))
    moments = jax.tree.map(
        lambda like: np.zeros(like.shape, like.dtype), jax.eval_shape(optimizer.init, weights)
    )
    return jax.jit(step), jax.device_put((weights, moments)), jax.device_put((images, labels))


def first_gradients(state: State) -> dict[str, Array]:
    """After one step, the momentum is the gradient."""
    leaves = jax.tree.leaves_with_path(state[1])
    return {jax.tree_util.keystr(path): leaf for path, leaf in leaves}
