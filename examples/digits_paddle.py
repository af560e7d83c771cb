"""Trains a small Paddle network on scikit-learn's handwritten digits, with and without faltung."""

import argparse
import statistics
import time
from typing import Any

import numpy as np
import paddle
from paddle import nn
from sklearn.datasets import load_digits

import faltung

BATCH = 32
TEST_IMAGES = 512


def network() -> Any:
    layers = []
    for before, width in ((1, 24), (24, 48), (48, 96)):
        layers += [nn.Conv2D(before, width, 2, stride=2), nn.BatchNorm2D(width), nn.ReLU()]
        layers += [nn.Conv2D(width, width, 5, padding=2, groups=width), nn.BatchNorm2D(width)]
    return nn.Sequential(
        *layers, nn.ReLU(), nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(96, 10)
    )


def train(name: str, images: Any, labels: Any, epochs: int) -> None:
    paddle.seed(0)
    random = np.random.default_rng(0)
    order = random.permutation(len(images))[: -(len(images) % BATCH)]
    test, training = np.split(order, [TEST_IMAGES])
    model, seconds = network(), []
    schedule = paddle.optimizer.lr.OneCycleLR(1e-2, epochs * len(training) // BATCH)
    optimizer = paddle.optimizer.AdamW(schedule, parameters=model.parameters())

    for epoch in range(epochs):
        losses = []
        for batch in random.permutation(training).reshape(-1, BATCH):
            start = time.perf_counter()
            logits = model(paddle.to_tensor(images[batch]))
            loss = nn.functional.cross_entropy(logits, paddle.to_tensor(labels[batch]))
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            schedule.step()
            losses.append(float(loss))
            seconds.append(time.perf_counter() - start)
        print(
            f"{name}: epoch {epoch + 1} of {epochs}, loss {statistics.mean(losses):.4f}", flush=True
        )

    model.eval()
    right = np.mean(model(paddle.to_tensor(images[test])).numpy().argmax(1) == labels[test])
    milliseconds = 1e3 * statistics.median(seconds)
    print(f"{name}: {right:.1%} of the test digits right, {milliseconds:.0f} ms a step\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()

    paddle.set_device("cpu")
    digits = load_digits()
    images = (digits.images / 8 - 1).astype("f4").repeat(4, 1).repeat(4, 2)[:, None]
    train("Paddle", images, digits.target, args.epochs)
    faltung.paddle.enable()  # The only change.
    train("faltung", images, digits.target, args.epochs)
    print(faltung.paddle.report())


if __name__ == "__main__":
    main()
