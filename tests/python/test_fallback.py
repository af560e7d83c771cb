"""What the drop-in leaves to PyTorch, what it must not leave, and what it says about either."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import faltung
from cases import BOUNDS, Case, assert_served, assert_within, run_program
from faltung import _core

pytestmark = pytest.mark.usefixtures("unprepared")

SMALL = Case(x=(2, 4, 8, 8), w=(4, 4, 3, 3))
DENSE = Case(x=(2, 32, 6, 6), w=(32, 32, 3, 3))


def codes():
    return {row.code for row in faltung.torch.report()}


def train(function, device="cpu", dtype=torch.float32, case=SMALL):
    t = case.tensors(dtype, device)
    leaves = [t[name].requires_grad_() for name in ("x", "w", "b")]
    y = function(*leaves)
    return y, *torch.autograd.grad(y, leaves, t["dy"])


def assert_trains_as_pytorch(function, device="cpu", **policy):
    torch.manual_seed(0)
    theirs = train(F.conv2d, device)
    torch.manual_seed(0)
    with faltung.torch.enabled(**policy):
        ours = train(function, device)
    for result, exact in zip(ours, theirs, strict=True):
        assert_within(result, exact, BOUNDS[torch.float32])


@pytest.mark.parametrize("function", [F.conv2d, faltung.torch.conv], ids=["drop-in", "conv"])
def test_a_layer_that_no_solver_takes_goes_to_pytorch(function, device):
    assert_trains_as_pytorch(function, device, solvers=f"{device}.depthwise*")
    report = faltung.torch.report()
    assert codes() == {"pytorch"}
    assert all("no solver can run" in row.recipe for row in report)
    assert f"  {device}." in str(report)


def test_so_does_its_double_backward():
    t = SMALL.tensors(torch.float64, "cpu")
    exact = SMALL.exact_results(t)
    with faltung.torch.enabled(solvers="cpu.depthwise*"):
        torch.testing.assert_close(SMALL.results(t), exact)
    assert any(row.problem.startswith("double_backward") for row in faltung.torch.report())


@pytest.mark.parametrize(("served", "warned"), [(0, 1), (1, 1), (3, 0)])
def test_one_warning_says_if_that_is_most_of_a_model(served, warned):
    layers = [nn.Conv2d(4, 4, 3, padding=1, groups=groups) for groups in [4] * served + [1, 1]]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with faltung.torch.enabled(solvers="cpu.depthwise*", search="estimate"):
            for _ in range(20):
                nn.Sequential(*layers)(torch.ones(1, 4, 5, 5))
    assert len(caught) == warned
    assert all("faltung leaves most convolutions to PyTorch" in str(w.message) for w in caught)


def break_planning(monkeypatch):
    def fail(*_):
        raise faltung.Error("addresses: something broke")

    monkeypatch.setattr(_core, "Call", fail)


def break_running(monkeypatch):
    """Each call is handed a tensor too few."""
    make = _core.Runnable

    def without_results(context, call, threads, allocate, blocks, *rest, **more):
        return make(context, call, threads, allocate, [None, blocks[-1]], *rest, **more)

    monkeypatch.setattr(_core, "Runnable", without_results)


@pytest.mark.parametrize("damage", [break_planning, break_running])
@pytest.mark.parametrize("function", [F.conv2d, faltung.torch.conv], ids=["drop-in", "conv"])
def test_a_fault_warns_once_and_the_call_goes_to_pytorch(damage, function, monkeypatch):
    damage(monkeypatch)
    with pytest.warns(RuntimeWarning, match="faltung failed on forward.*addresses: ") as caught:
        assert_trains_as_pytorch(function)
    assert len(caught) == 1
    rows = {(row.code, row.recipe[:25]) for row in faltung.torch.report()}
    assert rows == {("pytorch", "faltung failed: addresses")}


def test_a_fault_fails_any_test_that_does_not_expect_one(monkeypatch):
    break_planning(monkeypatch)
    with faltung.torch.enabled(), pytest.raises(RuntimeWarning, match="faltung failed"):
        train(F.conv2d)


@pytest.fixture(params=[True, False], ids=["amx", "none"])
def has_amx(request, monkeypatch):
    if request.param and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("oneDNN takes no bf16 on this processor")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": request.param})
    return request.param


@pytest.mark.parametrize(
    "case",
    [DENSE, Case(x=(2, 32, 6, 6), w=(64, 32, 1, 1)), Case(DENSE.x, DENSE.w, transposed=True)],
    ids=str,
)
def test_dense_bf16_layers_go_to_pytorch_where_it_has_amx(case, has_amx):
    with faltung.torch.enabled(search="estimate"):
        train(case.conv, dtype=torch.bfloat16, case=case)
    assert (codes() == {"pytorch"}) if has_amx else ("pytorch" not in codes())


@pytest.mark.usefixtures("has_amx")
@pytest.mark.parametrize(
    ("case", "dtype", "policy"),
    [
        (DENSE, torch.float16, {}),
        (DENSE, torch.float32, {}),
        (Case(x=(2, 3, 6, 6), w=(32, 3, 3, 3)), torch.bfloat16, {}),
        (Case(x=(2, 3, 6, 6), w=(32, 3, 1, 1), stride=(2,)), torch.bfloat16, {}),
        (Case(x=(2, 64, 6, 6), w=(64, 32, 3, 3), groups=2), torch.bfloat16, {}),
        (DENSE, torch.bfloat16, {"vendor": False}),
        (DENSE, torch.bfloat16, {"deterministic": True}),
        (DENSE, torch.bfloat16, {"solvers": "cpu.*"}),
        (DENSE, torch.bfloat16, {"max_workspace": 1 << 20}),
    ],
    ids=str,
)
def test_other_layers_and_policies_stay_with_faltung(case, dtype, policy):
    with faltung.torch.enabled(search="estimate", **policy):
        train(case.conv, dtype=dtype, case=case)
    assert_served()


@pytest.mark.parametrize("policy", ["", "solvers='cpu.depthwise*'"], ids=["default", "refused"])
def test_onednn_never_gets_the_weight_pass_that_corrupts_memory(policy):
    program = f"""
        import torch, faltung
        faltung.torch.enable({policy})
        for channels in (1, 3, 12):
            for layout in (torch.contiguous_format, torch.channels_last):
                layer = torch.nn.Conv2d(channels, 16, 1, stride=2)
                x = torch.randn(8, channels, 64, 64).to(memory_format=layout)
                for _ in range(5):
                    layer(x).square().sum().backward()
        rows = [row for row in faltung.torch.report() if not row.problem.startswith("forward")]
        assert rows and all(row.code == "own" for row in rows), rows
    """
    run_program(program, ONEDNN_MAX_CPU_ISA="AVX2")
