"""Trains a small Flax ConvNeXt on scikit-learn's handwritten digits, with and without faltung."""

import argparse
import statistics
import time
from typing import Any

import jax
import numpy as np
import optax
from flax import linen as nn
from jax import Array
from sklearn.datasets import load_digits

import faltung

BATCH = 32
TEST_IMAGES = 512


class ConvNeXt(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        for width in (24, 48):
            x = nn.Conv(width, (2, 2), strides=2)(x)
            for _ in range(2):
                mixed = nn.LayerNorm()(nn.Conv(width, (7, 7), feature_group_count=width)(x))
                x += nn.Dense(width)(nn.gelu(nn.Dense(2 * width)(mixed)))
        return nn.Dense(10)(nn.LayerNorm()(x.mean((1, 2))))


def train(name: str, images: Any, labels: Any, epochs: int) -> None:
    random = np.random.default_rng(0)
    order = random.permutation(len(images))[: -(len(images) % BATCH)]
    test, training = np.split(order, [TEST_IMAGES])
    model = ConvNeXt()
    optimizer = optax.adamw(optax.cosine_onecycle_schedule(epochs * len(training) // BATCH, 4e-3))

    def loss_of(weights: Any, images: Array, labels: Array) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(
            model.apply(weights, images), labels
        ).mean()

    @jax.jit
    def step(weights: Any, state: Any, images: Array, labels: Array) -> tuple[Any, Any, Array]:
        loss, gradients = jax.value_and_grad(loss_of)(weights, images, labels)
        updates, state = optimizer.update(gradients, state, weights)
        return optax.apply_updates(weights, updates), state, loss

    weights = jax.jit(model.init)(jax.random.key(0), images[:BATCH])
    state, seconds = optimizer.init(weights), []
    for epoch in range(epochs):
        losses = []
        for batch in random.permutation(training).reshape(-1, BATCH):
            start = time.perf_counter()
            weights, state, loss = step(weights, state, images[batch], labels[batch])
            losses.append(float(loss))
            seconds.append(time.perf_counter() - start)
        print(
            f"{name}: epoch {epoch + 1} of {epochs}, loss {statistics.mean(losses):.4f}", flush=True
        )

    guess = jax.jit(lambda images: jax.numpy.asarray(model.apply(weights, images)).argmax(1))
    right = np.mean([guess(images[batch]) == labels[batch] for batch in test.reshape(-1, BATCH)])
    milliseconds = 1e3 * statistics.median(seconds)
    print(f"{name}: {right:.1%} of the test digits right, {milliseconds:.0f} ms a step\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()

    digits = load_digits()
    images = (digits.images / 8 - 1).astype("f4").repeat(4, 1).repeat(4, 2)[..., None]
    train("JAX", images, digits.target, args.epochs)
    faltung.jax.enable()  # The only change.
    train("faltung", images, digits.target, args.epochs)
    print(faltung.jax.report())


if __name__ == "__main__":
    main()
