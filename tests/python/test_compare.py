"""`compare`: what it finds, and what it leaves alone. Nothing here judges a time."""

from collections import OrderedDict

import pytest
import torch
from torch import nn

import faltung
from faltung.torch import _overrides

pytestmark = pytest.mark.usefixtures("unprepared")


@pytest.fixture
def training(device):
    layers = OrderedDict(stem=nn.Conv2d(3, 8, 3), body=nn.Sequential(nn.Conv2d(8, 8, 3, groups=8)))
    model, x = nn.Sequential(layers).to(device), torch.randn(2, 3, 12, 12, device=device)

    def step():
        with torch.autocast(device, enabled=device == "cuda"):
            model(x).square().sum().backward()

    return step, model


def test_it_names_each_module_and_finds_the_results_close(training, device):
    result = faltung.torch.compare(*training)
    assert [each.name for each in result.modules] == ["stem", "body.0"]
    assert all(min(each[1:]) > 0 for each in result.modules)
    assert 0 < result.share <= 1
    assert result.difference < (1e-5 if device == "cpu" else 3e-3)
    text = str(result)
    assert f"{result.speedup:.2f}x" in text.splitlines()[1]
    assert "No call went to PyTorch" in text
    assert max(map(len, text.splitlines())) <= 100


def test_a_compiled_model_keeps_its_names():
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.Conv1d(4, 2, 3))
    model = torch.compile(model, backend="aot_eager")
    result = faltung.torch.compare(lambda: model(torch.ones(1, 2, 9)).sum().backward(), model)
    assert [each.name for each in result.modules] == ["0", "1"]


def test_a_wrong_result_shows_with_its_module(training, monkeypatch):
    serve = faltung.torch._calls._run

    def spoil(prepare, request, *rest):
        results = serve(prepare, request, *rest)
        if len(results) == 3 and request.geometry.groups == 8:
            results[1].mul_(2)
        return results

    monkeypatch.setattr(faltung.torch._calls, "_run", spoil)
    result = faltung.torch.compare(*training)
    assert (result.difference, result.difference_in) == (pytest.approx(0.5, 0.01), "dw of body.0")


@pytest.mark.filterwarnings("ignore:faltung leaves most")
def test_it_follows_the_policy_and_leaves_the_drop_in_as_it_was(training, device):
    step, _ = training
    with faltung.torch.enabled(solvers=f"{device}.depthwise*"):
        step()
        faltung.torch.wait()
        before, policy = faltung.torch.report(), _overrides._native.drop_in.policy
        random_numbers = torch.get_rng_state()
        result = faltung.torch.compare(step)
        assert faltung.torch.report() == before
        assert _overrides._native.drop_in.policy is policy
        assert torch.equal(torch.get_rng_state(), random_numbers)
    assert [row.calls for row in result.left] == [1, 1]
    assert "no solver can run" in str(result)
    assert [each.name for each in result.modules] == ["(8x3x3x3 weights)", "(8x1x3x3 weights)"]


@pytest.mark.parametrize("calls", [0, 1, 3])
def test_so_it_does_when_the_step_raises(calls, training):
    step, model = training
    table = torch._C._dispatch_dump_table("aten::_convolution")
    left = iter(range(calls))

    def fail():
        step()
        if next(left, None) is None:
            raise KeyError

    with pytest.raises(KeyError):
        faltung.torch.compare(fail, model)
    assert torch._C._dispatch_dump_table("aten::_convolution") == table
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())


def test_a_step_without_convolutions_and_a_model_in_its_place():
    assert "No convolution reached faltung" in str(faltung.torch.compare(lambda: None))
    with pytest.raises(TypeError, match="step: expected a function"):
        faltung.torch.compare(nn.Conv1d(1, 1, 1))
