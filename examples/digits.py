"""Trains a small ConvNeXt on scikit-learn's handwritten digits, with and without faltung."""

import argparse
import statistics

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

import faltung

BATCH = 32
TEST_IMAGES = 512


class Block(nn.Module):
    """A 7x7 depthwise convolution mixes positions, then two pointwise ones mix channels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(width, width, 7, padding=3, groups=width),
            nn.BatchNorm2d(width),
            nn.Conv2d(width, 2 * width, 1),
            nn.GELU(),
            nn.Conv2d(2 * width, width, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x)


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 24, 2, stride=2),
        Block(24),
        Block(24),
        nn.Conv2d(24, 48, 2, stride=2),
        Block(48),
        Block(48),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.LayerNorm(48),
        nn.Linear(48, 10),
    )


def train(name: str, images: Tensor, labels: Tensor, epochs: int) -> nn.Module:
    torch.manual_seed(0)
    test, training = torch.randperm(len(images))[: -(len(images) % BATCH)].tensor_split(
        [TEST_IMAGES]
    )
    model = network().to(images.device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    steps = epochs * len(training) // BATCH
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=steps)

    for epoch in range(epochs):
        losses = []
        for batch in training[torch.randperm(len(training))].split(BATCH):
            losses.append(find_gradients(model, images[batch], labels[batch]))
            optimizer.step()
            schedule.step()
        print(
            f"{name}: epoch {epoch + 1} of {epochs}, loss {statistics.mean(losses):.4f}", flush=True
        )

    with torch.no_grad():
        guesses = torch.cat([model.eval()(images[batch]).argmax(1) for batch in test.split(BATCH)])
    print(f"{name}: {(guesses == labels[test]).float().mean():.1%} of the test digits right\n")
    return model.train()


def find_gradients(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    """Returns the loss."""
    model.zero_grad()
    loss = F.cross_entropy(model(images), labels)
    loss.backward()
    return loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()

    digits = load_digits()
    images = torch.tensor(digits.images / 8 - 1, dtype=torch.float32, device=args.device)
    images = F.interpolate(images.unsqueeze(1), size=56, mode="bilinear")
    labels = torch.tensor(digits.target, device=args.device)

    train("PyTorch", images, labels, args.epochs)
    faltung.torch.enable()  # The only change.
    model = train("faltung", images, labels, args.epochs)

    batch = images[:BATCH], labels[:BATCH]
    print(faltung.torch.compare(lambda: find_gradients(model, *batch), model))


if __name__ == "__main__":
    main()
