"""PyTorch's own CPU kernel as one of the planner's candidates."""

import pytest
import torch
from torch.nn import functional

import faltung
import faltung.torch


def results(convolve, x, w, bias, **options):
    inputs = [t.clone().requires_grad_() for t in (x, w, bias)]
    y = convolve(*inputs, **options)
    return (y, *torch.autograd.grad(y.square().sum(), inputs))


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("channels_last", [False, True])
def test_it_serves_every_pass(rank, transposed, channels_last):
    x = torch.randn(2, 4, *(8, 7, 6)[:rank], dtype=torch.float64)
    w = torch.randn(4, 2, *(3, 2, 3)[:rank], dtype=torch.float64)
    if channels_last:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    bias = torch.randn(4, dtype=torch.float64)
    options = {"stride": 2, "padding": 1, "groups": 2}
    if transposed:
        options["output_padding"] = 1
    name = "conv_transpose" if transposed else "conv"

    expected = results(getattr(functional, f"{name}{rank}d"), x, w, bias, **options)
    with faltung.torch.enabled(solvers="cpu.pytorch", search="estimate"):
        got = results(getattr(faltung.torch, name), x, w, bias, **options)
        rows = faltung.torch.report()
    torch.testing.assert_close(got, expected, rtol=1e-12, atol=1e-12)
    assert [(row.code, row.recipe) for row in rows] == [("pytorch", "cpu.pytorch")] * 3


def test_a_call_that_it_wins_whole_goes_to_pytorch_without_a_copy():
    x, w, bias = torch.randn(2, 3, 9, 9), torch.randn(5, 3, 3, 3), torch.randn(5)
    expected = results(functional.conv2d, x, w, bias)
    with faltung.torch.enabled(solvers="cpu.pytorch", search="estimate"):
        got = results(functional.conv2d, x, w, bias)
        rows = faltung.torch.report()
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
    assert [(row.code, row.recipe) for row in rows] == [("pytorch", "it was the fastest")] * 2


@pytest.mark.parametrize(
    ("convolve", "kernel", "options"),
    [
        (functional.conv2d, 4, {"stride": 4}),
        (functional.conv2d, 1, {"dilation": 2}),
        (functional.conv_transpose2d, 3, {}),
    ],
)
def test_a_call_that_was_timed_in_another_form_runs_in_that_form(convolve, kernel, options):
    x, w = torch.randn(2, 3, 4, 4), torch.randn(3, 3, kernel, kernel)
    expected = convolve(x, w, **options)
    with faltung.torch.enabled(solvers="cpu.pytorch", search="estimate"):
        got = convolve(x, w, **options)
        (row,) = faltung.torch.report()
    torch.testing.assert_close(got, expected)
    assert (row.code, row.recipe) == ("pytorch", "cpu.pytorch")


@pytest.mark.parametrize("policy", [{"vendor": False}, {"deterministic": True}])
def test_the_policy_can_exclude_it(policy):
    x, w = torch.randn(1, 2, 5, 5), torch.randn(2, 2, 3, 3)
    with (
        faltung.torch.enabled(solvers="cpu.pytorch", **policy),
        pytest.raises(faltung.Error, match="no solver can run"),
    ):
        functional.conv2d(x, w)
