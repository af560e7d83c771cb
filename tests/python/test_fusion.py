"""Under torch.compile: what is fused, what is left alone, and that neither changes a result."""

import itertools
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import faltung
from fusion_cases import RESNET, Net, forward_problems, fused, resnet

pytestmark = pytest.mark.usefixtures("fresh_compiler")


ACTIVATIONS = {
    "relu": nn.ReLU(inplace=True),
    "relu6": nn.ReLU6(),
    "leaky_relu slope=0.2": nn.LeakyReLU(0.2, inplace=True),
    "silu": nn.SiLU(inplace=True),
    "gelu": nn.GELU(),
    "hardswish": nn.Hardswish(),
}


@pytest.mark.parametrize("last", [False, True])
def test_a_residual_block(last, device):
    assert fused(resnet(), device, [(3, 8, 9, 10)] * 2, last) == RESNET


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_causal_filters_as_models_write_them(dynamic, device):
    def forward(self, x):
        length = x.shape[1]
        y = F.silu(self.both(x.transpose(1, 2))[..., :length]).transpose(1, 2).contiguous()
        y = F.silu(self.before(F.pad(y.transpose(1, 2), (2, 0))))
        y = self.both(y)[:, :, :-3]
        return self.both(y)[..., 1 : length + 1] * 2  # This one sees a position ahead.

    model = Net(
        forward, both=nn.Conv1d(8, 8, 4, padding=3, groups=8), before=nn.Conv1d(8, 8, 3, groups=8)
    )
    fused(model, device, [(2, 20, 8), (2, 27, 8)] if dynamic else [(2, 20, 8)], dynamic=dynamic)
    first = [row.problem for row in faltung.torch.report() if " in=20 " in row.problem]
    assert [each.split()[0] for each in first if "silu" in each] == ["forward"] * 2 + [
        "backward"
    ] * 2
    assert "y=last" in first[0]
    assert sum(each.startswith("forward") and "out=23" in each for each in first) == 1


def test_every_activation_after_every_norm_with_and_without_a_residual(device):
    def forward(self, x):
        for i, (norm, activation) in enumerate(zip(self.norms, self.activations, strict=True)):
            x = activation(norm(x) + x if i >= len(ACTIVATIONS) else norm(x))
        return x

    kinds = {
        "batch_norm": lambda: nn.BatchNorm2d(8, momentum=0.3),
        "instance_norm": lambda: nn.InstanceNorm2d(8),
        "group_norm g=2": lambda: nn.GroupNorm(2, 8),
    }
    cases = list(zip(itertools.cycle(kinds), itertools.product(["", " residual"], ACTIVATIONS)))
    model = Net(
        forward,
        norms=nn.ModuleList(kinds[kind]() for kind, _ in cases),
        activations=nn.ModuleList(ACTIVATIONS[name] for _, (_, name) in cases),
    )
    assert fused(model, device) == {f"{kind}{residual} {name}" for kind, (residual, name) in cases}


def test_what_another_node_sees_is_not_fused_away(device):
    def forward(self, x):
        kept = self.norms[0](x)  # It has two users.
        x = kept.relu() * kept
        skip = x.sin()
        alias = skip.view(-1)
        skip += self.norms[1](x)  # Its alias sees the sum.
        late = self.norms[2](alias.view_as(x))
        x = x + 1  # This runs before the activation.
        x = self.norms[3](x * late.relu()) + x.mean((2, 3), keepdim=True)  # It is broadcast.
        return F.gelu(self.norms[4](x), approximate="tanh")

    model = Net(forward, norms=nn.ModuleList(nn.BatchNorm2d(8) for _ in range(5)))
    assert fused(model, device) == {"batch_norm"}


@pytest.mark.parametrize("kind", ["batch", "group"])
def test_a_result_that_only_inductors_code_reads_is_left_to_it(kind, device):
    def forward(self, x):
        y = F.silu(self.norms[0](x))
        return (self.norms[1](y * y.mean((2, 3), keepdim=True).sigmoid()) + x).relu().cos()

    norms = [nn.BatchNorm2d(8) if kind == "batch" else nn.GroupNorm(2, 8) for _ in range(2)]
    assert len(fused(Net(forward, norms=nn.ModuleList(norms)), device, last=kind == "batch")) == 2
    forward_rows = [r for r in faltung.torch.report().norms if r.problem.startswith("forward")]
    assert [("statistics" in row.problem, row.calls) for row in forward_rows] == [(True, 2)]


def test_what_pytorch_would_not_keep_may_be_overwritten(device):
    def forward(self, x):
        x = x * 2
        x += self.conv(F.pad(x, (1, 1, 1, 1)))
        y = F.silu(self.norms[0](x.sin()) + (skip := x * 3))
        skip.mul_(2)
        return F.leaky_relu(self.norms[1](y) + x).add_(skip)

    norms = nn.ModuleList(nn.BatchNorm2d(8) for _ in range(2))
    assert len(fused(Net(forward, conv=nn.Conv2d(8, 8, 3), norms=norms), device)) == 2
    assert "pad=1x1" in forward_problems()[0]


def test_a_convolution_takes_its_padding_residual_and_activation(device):
    def forward(self, x):
        h = F.leaky_relu(self.convs[0](F.pad(x, (2, 0, 0, 2))), 0.1)
        h = (x + self.convs[1](h)).relu_()
        return F.silu(self.up(self.convs[2](F.pad(h, (1, 1), value=3)) + h))

    convs = nn.ModuleList([nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, (1, 3))])
    fused(Net(forward, convs=convs, up=nn.ConvTranspose2d(8, 2, 2, 2)), device)
    first, second, third = forward_problems()[:3]
    assert re.search(
        r"in=9x10 out=9x10 kernel=3x3 pad=0x2 .* activation=leaky_relu slope=0.1$", first
    )
    assert re.search(r"bias=y residual=\w+ activation=relu$", second)
    assert re.search(r"in=9x12 .* residual=\w+$", third)


@pytest.mark.parametrize("last", [False, True])
def test_a_convolution_takes_circular_padding(last, device):
    layers = [nn.Conv2d(8, 8, 3, padding=1, padding_mode="circular", groups=g) for g in (1, 8)]
    fused(nn.Sequential(*layers), device, last=last)
    assert ["padding_mode=circular,circular" in each for each in forward_problems()] == [True] * 2


def test_on_the_cpu_a_convolution_takes_any_padding_mode():
    def forward(self, x):
        x = self.convs[1](F.pad(self.convs[0](x), (2, 0, 0, 0), "circular"))
        return self.convs[2](F.pad(x, (1, 1, 1, 1), "reflect"))  # Zeros follow on its width.

    replicated = nn.Conv2d(8, 8, 3, padding=1, padding_mode="replicate")
    convs = nn.ModuleList([replicated, *(nn.Conv2d(8, 8, 3, padding=p) for p in [(1, 0), (0, 1)])])
    fused(Net(forward, convs=convs), "cpu")
    first, second, third = forward_problems()
    assert "pad=1x1 padding_mode=replicate,replicate" in first
    assert "pad=1x2 padding_mode=zeros,circular" in second
    assert "in=11x12" in third


def test_only_a_dropout_that_drops_nothing_is_seen_through(device):
    """MONAI's blocks have one between the norm and the activation."""
    dropouts = [nn.Dropout(1), nn.Dropout(0), nn.Dropout2d(0.5).eval()]
    blocks = zip(dropouts, [nn.GELU(), nn.SiLU(), nn.ReLU(inplace=True)], strict=True)
    layers = nn.ModuleList(nn.Sequential(nn.BatchNorm2d(8), *block) for block in blocks)
    model = Net(lambda self, x: torch.cat([layer(x) for layer in self.layers]), layers=layers)
    assert fused(model, device) == {"batch_norm", "batch_norm silu", "batch_norm relu"}


@pytest.mark.parametrize("rank", [2, 3])
def test_dense_layers_run_channels_last_and_no_view_notices(rank, monkeypatch, device):
    monkeypatch.setattr("faltung.torch._fusion.layouts.DEVICES", ("cpu", "cuda"))
    convolution, norm = getattr(nn, f"Conv{rank}d"), getattr(nn, f"InstanceNorm{rank}d")
    body = nn.Sequential(convolution(1, 16, 3), norm(16), nn.ReLU())
    body.extend([nn.Upsample(scale_factor=2), convolution(16, 4, 3)])

    def forward(self, x):
        y = self.body(x)
        return y + y.view(3, -1).cumsum(1).view_as(y)

    fused(Net(forward, body=body), device, [(3, 1, *[7] * rank)])
    assert ["y=last" in problem for problem in forward_problems()] == [True, True]
    for row in faltung.torch.report().norms:
        assert ("x=last" in row.problem, "relayout" in row.recipe) == (True, False)


@pytest.mark.parametrize("way", ["last", "made last", "dynamic"])
def test_a_convolution_supplies_the_moments_for_its_norm(way, monkeypatch, device):
    if device == "cuda" and way != "made last":
        pytest.skip("on a GPU, PyTorch's convolutions in fp64 are never channels-last")
    monkeypatch.setattr("faltung.torch._fusion.layouts.DEVICES", ("cpu", "cuda"))

    def forward(self, x):
        y = self.tail(self.body(x))
        return self.other(y * y.mean((2, 3), keepdim=True))  # So Inductor applies the tail's norm.

    tail = nn.Sequential(nn.Conv2d(8, 8, 3, groups=8), nn.BatchNorm2d(8), nn.SiLU())
    other = nn.Sequential(nn.Conv2d(8, 8, 1), nn.GroupNorm(2, 8))
    sizes = [(3, 8, 9, 10), (5, 8, 12, 7) if way == "dynamic" else (3, 8, 9, 10)]
    model = Net(forward, body=resnet(), tail=tail, other=other)
    fused(model, device, sizes, last=way != "made last", dynamic=way == "dynamic")
    report = faltung.torch.report()
    assert sum(row.calls for row in report if " moments" in row.problem) == 2 * 6
    assert sum(row.calls for row in report.norms if " moments" in row.problem) == 2 * 6
    assert any("moments statistics" in row.problem for row in report.norms)


def test_moments_that_faltung_cannot_supply_come_from_pytorch(monkeypatch):
    monkeypatch.setattr("faltung.torch._fusion.layouts.DEVICES", ("cpu", "cuda"))
    model = nn.Sequential(nn.Conv2d(8, 6, 3), nn.BatchNorm2d(6))
    fused(model, "cpu", last=True, settings={"solvers": "*.depthwise*"})
    assert {row.code for row in faltung.torch.report()} == {"pytorch"}
    assert " moments" in faltung.torch.report().norms[0].problem


@pytest.mark.parametrize("last", [False, True])
def test_an_empty_batch_leaves_the_running_statistics_alone(last, monkeypatch):
    """A detector's heads get one whenever it finds nothing."""
    monkeypatch.setattr("faltung.torch._fusion.layouts.DEVICES", ("cpu",))
    model = nn.Sequential(nn.ZeroPad2d(1), nn.Conv2d(8, 5, 3), nn.BatchNorm2d(5), nn.ReLU())
    fused(model, "cpu", [(3, 8, 9, 10), (0, 8, 9, 10), (4, 8, 9, 10), (0, 8, 9, 10)], last)


def test_a_transposed_sequence_is_convolved_as_it_lies(device):
    def forward(self, x):
        y = self.conv(x.transpose(1, 2))
        return F.silu(y[..., :9]).transpose(1, 2) + y.view(3, -1)[:, :8].unsqueeze(1)

    fused(Net(forward, conv=nn.Conv1d(8, 8, 4, padding=3, groups=8)), device, [(3, 9, 8)])
    assert "x=last w=first y=last" in forward_problems()[0]


def test_a_bias_that_a_norm_takes_away_gets_no_pass_for_its_gradient(device):
    model = nn.Sequential(nn.ZeroPad2d(1), nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8))
    fused(model, device)
    assert not any(
        "bias" in row.problem for row in faltung.torch.report() if row.problem.startswith("weight")
    )
