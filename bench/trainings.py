"""Which models are trained on which inputs, and what one step is."""

import functools
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from bench.models import MODELS
from bench.suite import BenchError, matches

Term = tuple[Tensor, Tensor | None]


@dataclass(frozen=True)
class Training:
    model: str
    channels: str
    sizes: tuple[int, ...] = (128, 3, 224, 224)
    penalty: bool = False  # On the gradient at the input, which takes a double backward.

    def __str__(self) -> str:
        return f"{self.model}-{self.channels}{'-penalty' * self.penalty}"

    def make_model(self, device: str) -> nn.Module:
        with torch.device(device):
            if self.model in MODELS:
                return MODELS[self.model]()
            import timm  # Only these models need it.

            return timm.create_model(self.model).to(memory_format=self._layout)  # type: ignore[call-overload]

    def make_input(self, device: str) -> Tensor:
        return torch.randn(self.sizes, device=device).to(memory_format=self._layout)

    @property
    def _layout(self) -> torch.memory_format:
        return torch.channels_last if self.channels == "last" else torch.contiguous_format


TRAININGS = {
    "cuda": [
        Training("resnet50", "last"),
        Training("convnext_tiny", "last"),
        Training("efficientnet_b0", "last"),
        Training("mobilenetv2_100", "first"),
        Training("regnety_032", "last", (64, 3, 224, 224)),
        Training("unet3d", "first", (2, 1, 128, 128, 128)),
        Training("vae_decoder", "first", (8, 4, 32, 32)),
        Training("vocoder", "first", (32, 80, 64)),
        Training("style_net", "first", (16, 3, 256, 256)),
        Training("short_conv", "first", (4, 4096, 4096)),
    ],
    "cpu": [
        Training(name, "first", (8, 3, 224, 224))
        for name in ("convnext_tiny", "efficientnet_b0", "resnet18")
    ],
}
# These run only if they are asked for by name.
OTHERS = [
    Training("convmixer_1024_20_ks9_p14", "last"),
    Training("convnext_atto", "last", (32, 3, 128, 128), penalty=True),
    Training("efficientnet_b0", "first"),
    Training("resnext50_32x4d", "first"),
    Training("resnet50", "first"),
]


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", nargs="+", metavar="PATTERN", help="such as 'resnet50-last'; '*' adds five more")
    add("--batch", type=int, help="instead of the usual one")


def chosen(args: Namespace) -> list[Training]:
    trainings = TRAININGS[args.device]
    if args.model:
        known = trainings + OTHERS * (args.device == "cuda")
        trainings = [each for each in known if matches(str(each), args.model)]
        if not trainings:
            raise BenchError(f"--model matches none of {', '.join(map(str, known))}")
    return [replace(t, sizes=(args.batch or t.sizes[0], *t.sizes[1:])) for t in trainings]


def losses(model: Callable[[Tensor], Tensor], x: Tensor, penalty: bool) -> dict[str, Term]:
    """Each term of the loss, with the gradient that arrives at it."""
    x = x.detach().requires_grad_(penalty)
    with torch.autocast("cuda", torch.bfloat16, enabled=x.is_cuda):
        y = model(x)
    terms: dict[str, Term] = {"loss": (y, _noise(y.shape, y.dtype, y.device))}
    if penalty:
        (gradient,) = torch.autograd.grad(y, x, terms["loss"][1], create_graph=True)
        terms["penalty"] = (gradient.square().sum(), None)
    return terms


@functools.lru_cache(maxsize=1)
def _noise(sizes: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.randn(sizes, dtype=dtype, device=device, generator=torch.Generator(device))


def time_step(model: nn.Module, x: Tensor, penalty: bool = False) -> float:
    """The wall time of a forward and a backward pass."""
    settle = torch.cuda.synchronize if x.is_cuda else lambda: None
    model.zero_grad()
    settle()
    start = time.perf_counter()
    terms, arriving = zip(*losses(model, x, penalty).values(), strict=True)
    torch.autograd.backward(terms, arriving)
    settle()
    return time.perf_counter() - start
