"""The drop-in gives the right values, in the sizes and dtype that PyTorch would."""

import itertools
import re
from pathlib import Path

import pytest
import torch

import faltung
from cases import (
    BOUNDS,
    Case,
    assert_served,
    assert_within,
    aten,
    edge_cases,
    random_cases,
)

CASES = [case for case in edge_cases() if case.x[0] > 0] + random_cases(25, seed=2)
MODES = list(itertools.product(BOUNDS, [False, True]))
STRIDED = Case(x=(2, 4, 9, 8), w=(6, 2, 3, 2), stride=(2, 1), padding=(1,), groups=2)


# The C++ tests try every case in every mode; here they take turns.
@pytest.mark.parametrize(("case", "mode"), list(zip(CASES, itertools.cycle(MODES))), ids=str)
def test_values_are_within_the_contract(case, mode, device):
    dtype, last = mode
    tensors = case.tensors(dtype, device, last)
    exact = case.exact_results(tensors)

    with faltung.torch.enabled(search="estimate", vendor=device == "cuda"):
        results = case.results(tensors)

    assert_served()
    for name, result in results.items():
        assert (result.dtype, result.device.type) == (dtype, device)
        assert_within(result, exact[name], BOUNDS[dtype], name)


def test_views_need_no_copy_by_the_caller(device):
    tensors = STRIDED.tensors(torch.float32, device)
    tensors["x"] = torch.randn(2, 5, 8, 19, device=device)[:, 1:, :, 1::2].transpose(2, 3)
    tensors["b"] = torch.randn(12, device=device)[::2]
    tensors["dy"] = torch.randn((), device=device).expand(STRIDED.y)
    tensors["ddw"] = tensors["ddw"][:1].expand(STRIDED.w)
    exact = STRIDED.exact_results(tensors)

    with faltung.torch.enabled():
        results = STRIDED.results(tensors)

    assert_served()
    for name, result in results.items():
        assert_within(result, exact[name], BOUNDS[torch.float32], name)


def test_a_less_aligned_tensor_does_not_reuse_a_plan(device):
    case = Case(x=(2, 16, 8, 8), w=(16, 1, 3, 3), groups=16)
    memory, w = torch.randn(2049, device=device), torch.randn(case.w, device=device)
    inputs = [memory[offset : offset + 2048].view(case.x) for offset in (0, 1)]
    exact = [case.conv(x.double(), w.double()) for x in inputs]

    with faltung.torch.enabled():
        for x, y in zip(inputs, exact, strict=True):
            assert_within(case.conv(x, w), y, BOUNDS[torch.float32])
    assert_served()


def test_weights_that_change_in_place_are_seen(device):
    t = STRIDED.tensors(torch.float32, device)
    with faltung.torch.enabled():
        before = STRIDED.conv(t["x"], t["w"])
        after = STRIDED.conv(t["x"], t["w"].mul_(2))
    assert_within(after, 2 * before, BOUNDS[torch.float32])


@pytest.mark.parametrize("mask", list(itertools.product([False, True], repeat=3)), ids=str)
def test_backward_gives_just_what_is_asked_for(mask, device):
    t = STRIDED.tensors(torch.float64, device)
    exact = STRIDED.exact_results(t)

    with faltung.torch.enabled(search="estimate"):
        results = aten.convolution_backward(t["dy"], t["x"], t["w"], [6], *STRIDED.geometry, mask)

    for name, wanted, result in zip(("dx", "dw", "db"), mask, results, strict=True):
        assert (result is not None) == wanted
        if wanted:
            assert_within(result, exact[name], BOUNDS[torch.float64], name)


@pytest.mark.parametrize("given", list(itertools.product([False, True], repeat=3)), ids=str)
@pytest.mark.parametrize("recorded", [False, True], ids=["direct", "recorded"])
def test_double_backward_takes_any_subset(given, recorded, device):
    t = STRIDED.tensors(torch.float64, device)
    t["dy"].requires_grad_(recorded)
    dd = [t[name] if g else None for name, g in zip(("ddx", "ddw", "ddb"), given, strict=True)]
    arguments = (*dd, t["dy"], t["w"], t["x"], *STRIDED.geometry, [True] * 3)
    theirs = aten._convolution_double_backward(*arguments)

    with faltung.torch.enabled(search="estimate"):
        ours = aten._convolution_double_backward(*arguments)

    for result, exact in zip(ours, theirs, strict=True):
        assert (result is None) == (exact is None)
        if exact is not None:
            assert result.requires_grad == exact.requires_grad
            assert_within(result, exact, BOUNDS[torch.float64])


@pytest.mark.parametrize("case", [case for case in edge_cases() if case.x[0] == 0], ids=str)
def test_empty_tensors_get_the_answers_of_pytorch(case, device):
    tensors = case.tensors(torch.float32, device)
    theirs = case.results(tensors)
    with faltung.torch.enabled():
        ours = case.results(tensors)
    for name, result in theirs.items():
        torch.testing.assert_close(ours[name], result, rtol=0, atol=0, check_stride=True)


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="the system has no huge pages"
)
def test_a_large_cpu_result_asks_for_huge_pages():
    with faltung.torch.enabled(search="estimate"):
        y = torch.nn.functional.conv1d(torch.ones(1, 1, 1 << 16), torch.ones(256, 1, 1))
    middle = y.data_ptr() + y.nbytes // 2
    mappings = re.findall(
        r"^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:(.*?)$",
        Path("/proc/self/smaps").read_text(),
        re.MULTILINE | re.DOTALL,
    )
    (flags,) = (flags for begin, end, flags in mappings if int(begin, 16) <= middle < int(end, 16))
    assert "hg" in flags.split()
