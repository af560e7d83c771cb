"""Derivatives of every order through the drop-in, against finite differences."""

import pytest
import torch
from torch.autograd import grad, gradcheck, gradgradcheck

import faltung
from cases import Case, assert_served

CASES = [
    Case(x=(2, 2, 7), w=(3, 2, 3), stride=(2,), padding=(2,), dilation=(2,)),
    Case(x=(1, 2, 5, 4), w=(4, 1, 3, 2), stride=(2, 1), padding=(1, 0), groups=2),
    Case(x=(1, 2, 3, 3, 2), w=(2, 2, 2, 1, 2), stride=(2, 1, 1), padding=(0, 1, 1)),
    Case(
        x=(1, 4, 3, 2),
        w=(4, 1, 2, 3),
        stride=(2,),
        transposed=True,
        output_padding=(1, 0),
        groups=2,
    ),
]


def leaves(case, device):
    tensors = case.tensors(torch.float64, device)
    return [tensors[name].requires_grad_() for name in ("x", "w", "b")]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_gradcheck(case, device):
    with faltung.torch.enabled(search="estimate", vendor=False):
        assert gradcheck(
            case.conv, leaves(case, device), check_forward_ad=True, check_batched_grad=True
        )
    assert_served()


@pytest.mark.parametrize("case", CASES, ids=str)
def test_gradgradcheck(case, device):
    with faltung.torch.enabled(search="estimate", vendor=False):
        assert gradgradcheck(
            case.conv, leaves(case, device), check_fwd_over_rev=True, check_batched_grad=True
        )
    assert_served()


@pytest.mark.parametrize("case", CASES, ids=str)
def test_third_order_gradient(case, device):
    def gradients(*inputs):
        return grad(case.conv(*inputs).sin().sum(), inputs, create_graph=True)

    with faltung.torch.enabled(search="estimate", vendor=False):
        assert gradgradcheck(gradients, leaves(case, device), fast_mode=True)
    assert_served()


def test_gradient_penalty_runs_the_fused_double_backward(device):
    case = CASES[1]
    x, w, b = leaves(case, device)
    with faltung.torch.enabled(search="estimate"):
        gradients = grad(case.conv(x, w, b).sin().sum(), (x, w), create_graph=True)
        sum(g.square().sum() for g in gradients).backward()

    assert any("accumulate" in row.problem for row in faltung.torch.report())
