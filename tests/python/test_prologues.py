"""Under torch.compile: a convolution takes over the norm or the activation before it."""

import copy
import itertools
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor import config as inductor
from torch.utils.checkpoint import checkpoint

import faltung
from cases import assert_within
from fusion_cases import Net, fused, steps

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.fixture
def prologues_everywhere(monkeypatch):
    monkeypatch.setattr("faltung.torch._fusion.layouts.DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr("faltung.torch._fusion.prologues.DTYPES", (torch.float64,))
    monkeypatch.setattr("faltung.torch._fusion.prologues.LEAST_BYTES", 0)
    with inductor.patch(force_disable_caches=True):
        yield


def between_norms():
    """Only the last layer has too many products for a prologue."""
    return nn.Sequential(
        *(nn.Conv2d(8, 16, 1, bias=False), nn.BatchNorm2d(16), nn.SiLU()),
        *(nn.Conv2d(16, 16, 3, 2, 1, groups=16), nn.GroupNorm(4, 16), nn.ReLU6()),
        *(nn.Conv2d(16, 24, 1), nn.InstanceNorm2d(24), nn.Dropout(0), nn.LeakyReLU(0.2)),
        nn.Conv2d(24, 96, 3, padding=1),
    )


def passes_with_a_prologue():
    found = (re.match(r"(\w+).* prologue=(\w+)", row.problem) for row in faltung.torch.report())
    return {each.groups() for each in found if each}


@pytest.mark.parametrize("way", ["last", "made last", "dynamic", "checkpointed"])
def test_a_convolution_takes_the_norm_before_it_as_its_prologue(way, prologues_everywhere, device):
    if device == "cuda" and way != "made last":
        pytest.skip("on a GPU, PyTorch's convolutions in fp64 are never channels-last")
    model = between_norms()
    if way == "checkpointed":
        model[1] = nn.GroupNorm(8, 16)
        model = Net(lambda self, x: checkpoint(self.inner, x, use_reentrant=False), inner=model)
    sizes = [(3, 8, 9, 10), (5, 8, 12, 7) if way == "dynamic" else (3, 8, 9, 10)]
    found = fused(model, device, sizes, last=way != "made last")
    assert [kind.endswith(" sums") for kind in found] == [True] * 3, found
    whole = itertools.product(["forward", "data", "weight"], ["relu6", "silu"])
    assert passes_with_a_prologue() == {*whole, ("data", "leaky_relu")}


def test_gradients_keep_their_strides_in_a_graph_that_is_made_last(prologues_everywhere, device):
    model = between_norms().to(device)
    x = torch.randn(3, 8, 9, 10, device=device, requires_grad=True)
    inputs = [x, *model.parameters()]
    with faltung.torch.enabled(search="estimate"), torch.autocast(device, torch.bfloat16):
        gradients = torch.autograd.grad(torch.compile(model)(x).sum(), inputs)
    assert any("x=last" in row.problem for row in faltung.torch.report())
    assert all(gradient.is_contiguous() for gradient in gradients)


def test_a_prologue_without_a_backward_pass(prologues_everywhere, device):
    model, x = between_norms().to(device).double(), torch.randn(3, 8, 9, 10, device=device).double()
    with torch.no_grad():
        exact = copy.deepcopy(model)(x)
        with faltung.torch.enabled(search="estimate"):
            assert_within(torch.compile(model)(x), exact, 1e-10)
    assert passes_with_a_prologue() == {("forward", "relu6"), ("forward", "silu")}


def test_a_result_with_another_user_is_no_prologue(prologues_everywhere):
    def forward(self, x):
        y = self.norms[0](x).relu()
        y = self.norms[1](self.convs[0](y) * self.convs[1](y)).relu()
        return self.convs[2](y) + y

    convs = nn.ModuleList(nn.Conv2d(16, 16, 1) for _ in range(3))
    model = Net(forward, convs=convs, norms=nn.ModuleList(nn.BatchNorm2d(16) for _ in range(2)))
    assert fused(model, "cpu", [(3, 16, 5, 6)], last=True) == {"batch_norm relu"}


@pytest.mark.parametrize("rank", [1, 2])
def test_a_data_pass_goes_back_through_the_activation_before_it(rank, prologues_everywhere, device):
    def forward(self, x):
        y = self.convs[1](F.leaky_relu(self.convs[0](x), 0.25))
        y = self.convs[2]((y * 2).relu())
        y = F.leaky_relu(y, 0.5)  # Its gradient is the sum of two.
        return self.convs[3](y) + y

    conv = [nn.Conv1d, nn.Conv2d][rank - 1]
    model = Net(forward, convs=nn.ModuleList(conv(16, 16, 3, padding=1) for _ in range(4)))
    fused(model, device, [(3, 16, 9, 10)[: 2 + rank]])
    assert passes_with_a_prologue() == {("data", "leaky_relu"), ("data", "relu")}
    assert not any("prologue_slope=0.5" in row.problem for row in faltung.torch.report())


def test_a_data_pass_goes_back_through_an_activation_in_16_bits(
    prologues_everywhere, monkeypatch, device
):
    monkeypatch.setattr("faltung.torch._fusion.prologues.DTYPES", (torch.float16,))
    model = nn.Sequential(nn.Conv2d(16, 16, 1), nn.LeakyReLU(0.25), nn.Conv2d(16, 16, 3)).double()
    x = torch.randint(-2, 3, (3, 16, 9, 10)).double()
    for parameter in model.parameters():  # Whole numbers, so that no rounding changes a sign.
        parameter.data = torch.randint_like(parameter, -2, 3)
    exact = steps(model, model, [x])
    model.to(device, torch.float16)
    with faltung.torch.enabled(search="estimate"):
        ours = steps(model, torch.compile(model), [x.to(device, torch.float16)])
    for name, value in exact.items():
        assert_within(ours[name].cpu(), value, 2e-3)
    assert passes_with_a_prologue() == {("data", "leaky_relu")}


def test_a_prologue_that_faltung_cannot_run_goes_by_the_formula(prologues_everywhere):
    found = fused(between_norms(), "cpu", last=True, settings={"solvers": "*.causal"})
    assert [kind.endswith(" sums") for kind in found] == [True] * 3, found
    assert {row.code for row in faltung.torch.report()} == {"pytorch"}
