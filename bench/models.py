"""The kinds of model that timm lacks: volumes, diffusion, audio, style transfer and language."""

import itertools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class UNet3d(nn.Module):
    """nnU-Net's shape: each level has two of convolution, instance norm and leaky ReLU."""

    def __init__(self, widths: Sequence[int] = (32, 64, 128, 256, 320)) -> None:
        super().__init__()

        def unit(channels: int, filters: int, stride: int) -> list[nn.Module]:
            norm = nn.InstanceNorm3d(filters, affine=True)
            return [nn.Conv3d(channels, filters, 3, stride, 1), norm, nn.LeakyReLU(inplace=True)]

        def level(channels: int, filters: int, stride: int = 1) -> nn.Module:
            return nn.Sequential(*unit(channels, filters, stride), *unit(filters, filters, 1))

        pairs = list(itertools.pairwise(widths))
        self.down = nn.ModuleList([level(1, widths[0]), *(level(a, b, 2) for a, b in pairs)])
        self.grow = nn.ModuleList(nn.ConvTranspose3d(b, a, 2, 2) for a, b in reversed(pairs))
        self.up = nn.ModuleList(level(2 * a, a) for a, _ in reversed(pairs))
        self.head = nn.Conv3d(widths[0], 3, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = [x := down(x) for down in self.down]
        for grow, up, skip in zip(self.grow, self.up, reversed(skips[:-1]), strict=True):
            x = up(torch.cat([grow(x), skip], 1))
        return self.head(x)


class Residual(nn.Module):
    def __init__(self, *body: nn.Module, skip: nn.Module | None = None) -> None:
        super().__init__()
        self.body, self.skip = nn.Sequential(*body), skip or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.skip(x) + self.body(x)


def vae_decoder() -> nn.Module:
    """The shape of a latent diffusion model's decoder, without its one attention layer."""

    def unit(channels: int, filters: int) -> list[nn.Module]:
        return [nn.GroupNorm(32, channels), nn.SiLU(), nn.Conv2d(channels, filters, 3, padding=1)]

    def block(channels: int, filters: int) -> nn.Module:
        skip = None if channels == filters else nn.Conv2d(channels, filters, 1)
        return Residual(*unit(channels, filters), *unit(filters, filters), skip=skip)

    parts: list[nn.Module] = [nn.Conv2d(4, 512, 3, padding=1)]
    for before, width in itertools.pairwise((512, 512, 512, 256, 128)):
        parts += [block(before, width), block(width, width)]
        if width > 128:
            parts += [nn.Upsample(scale_factor=2), nn.Conv2d(width, width, 3, padding=1)]
    return nn.Sequential(*parts, *unit(128, 3))


def vocoder() -> nn.Module:
    """HiFi-GAN's shape: transposed upsampling, and then dilated residual pairs."""

    def unit(channels: int, filters: int, taps: int, dilation: int = 1) -> list[nn.Module]:
        conv = nn.Conv1d(channels, filters, taps, padding=dilation * (taps // 2), dilation=dilation)
        return [nn.LeakyReLU(0.1), conv]

    parts: list[nn.Module] = [nn.Conv1d(80, 512, 7, padding=3)]
    for width, rate in ((256, 8), (128, 8), (64, 2), (32, 2)):
        parts += [
            nn.LeakyReLU(0.1),
            nn.ConvTranspose1d(2 * width, width, 2 * rate, rate, rate // 2),
        ]
        for taps, dilation in itertools.product((3, 7, 11), (1, 5)):
            parts.append(Residual(*unit(width, width, taps, dilation), *unit(width, width, taps)))
    return nn.Sequential(*parts, *unit(32, 1, 7), nn.Tanh())


def style_net() -> nn.Module:
    """CycleGAN's generator: reflected borders and instance norm."""

    def conv(channels: int, filters: int, side: int, stride: int = 1) -> nn.Conv2d:
        return nn.Conv2d(channels, filters, side, stride, side // 2, padding_mode="reflect")

    def unit(layer: nn.Conv2d | nn.ConvTranspose2d) -> list[nn.Module]:
        return [layer, nn.InstanceNorm2d(layer.out_channels), nn.ReLU(inplace=True)]

    parts = [*unit(conv(3, 64, 7)), *unit(conv(64, 128, 3, 2)), *unit(conv(128, 256, 3, 2))]
    for _ in range(6):
        parts.append(Residual(*unit(conv(256, 256, 3)), *unit(conv(256, 256, 3))[:2]))
    for width in (128, 64):
        parts += unit(nn.ConvTranspose2d(2 * width, width, 3, 2, 1, 1))
    return nn.Sequential(*parts, conv(64, 3, 7))


class ShortConv(nn.Module):
    """The causal filter of Mamba and gated DeltaNet, as models write it without an extension."""

    def __init__(self, width: int = 4096, taps: int = 4) -> None:
        super().__init__()
        self.conv = nn.Conv1d(width, width, taps, padding=taps - 1, groups=width)

    def forward(self, x: Tensor) -> Tensor:
        y = F.silu(self.conv(x.transpose(1, 2))[..., : x.shape[1]])
        return y.transpose(1, 2).contiguous()


MODELS: dict[str, Callable[[], nn.Module]] = {
    "unet3d": UNet3d,
    "vae_decoder": vae_decoder,
    "vocoder": vocoder,
    "style_net": style_net,
    "short_conv": lambda: nn.Sequential(*(ShortConv() for _ in range(4))),
}
