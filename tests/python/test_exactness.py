"""Under default settings, results are exact wherever plain sums are, and time follows the work."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import faltung
from cases import BOUNDS, assert_served, assert_within


def test_counts_are_whole_numbers(device):
    mask, ones = (torch.rand(4, 64, 48, 48) < 0.3).float(), torch.ones(64, 64, 3, 3)
    counts = F.conv2d(mask.double(), ones.double(), padding=1).float()
    with faltung.torch.enabled():
        assert torch.equal(F.conv2d(mask.to(device), ones.to(device), padding=1).cpu(), counts)
    assert_served()


def test_a_huge_value_changes_no_output_outside_its_window():
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((4, 32, 64, 64), "f4"), rng.standard_normal((32, 32, 3, 3), "f4")
    clean = faltung.conv(x, w, padding=1)
    x[0, 0, 29, 29] = 1e9
    changed = faltung.conv(x, w, padding=1) != clean
    assert changed.sum() == changed[0, :, 28:31, 28:31].sum() == 32 * 9


def test_a_masked_filter_sees_nothing_of_the_future(device):
    x, w = torch.randn(4, 64, 32, 32, device=device), torch.randn(64, 64, 3, 3, device=device)
    w[:, :, 2] = 0
    with faltung.torch.enabled():
        before = F.conv2d(x, w, padding=1)
        x[:, :, 17:].normal_()
        after = F.conv2d(x, w, padding=1)
    assert_served()
    assert torch.equal(before[:, :, :17], after[:, :, :17])


def test_signal_filters_keep_full_f32_where_pytorch_allows_tf32(gpu):
    model, x = nn.Sequential(nn.Conv1d(1, 16, 15), nn.Conv1d(16, 1, 3)), torch.randn(8, 1, 4096)
    dy = torch.randn(8, 1, 4080)

    def step(device, dtype):
        leaves = [x.to(device, dtype).requires_grad_(), *model.to(device, dtype).parameters()]
        y = model(leaves[0])
        return y, *torch.autograd.grad(y, leaves, dy.to(y))

    exact = step("cpu", torch.float64)
    torch.backends.cudnn.allow_tf32 = True
    with faltung.torch.enabled():
        ours = step(gpu, torch.float32)
    assert_served()
    for result, other in zip(ours, exact, strict=True):
        assert_within(result, other, BOUNDS[torch.float32])


@pytest.mark.parametrize("taps", [1 << 15, 1 << 16])
def test_a_long_filter_gets_a_real_kernel_in_every_pass(taps):
    x, w = torch.randn(1, 1, taps + 99, requires_grad=True), torch.randn(1, 1, taps)
    with faltung.torch.enabled():
        F.conv1d(x, w.requires_grad_()).sum().backward()
    assert_served()
    assert not [row for row in faltung.torch.report() if "cpu.reference" in row.recipe]
    sums = F.pad(w.double().cumsum(2), (100, 0))
    exact = F.pad(sums, (0, 99), "replicate")[..., 100:] - sums[..., : taps + 99]
    assert_within(x.grad, exact, BOUNDS[torch.float32])
