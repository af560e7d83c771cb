"""Devices that this machine lacks: AMD's under a ROCm build of PyTorch, and Apple's."""

from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F

import faltung
from faltung._operations import FORWARD
from faltung._policy import Policy
from faltung.torch import _prepare
from faltung.torch._native import Switches
from faltung.torch._request import make_request


class OnSecondGpu(torch.Tensor):
    """Host memory that says it is elsewhere. Nothing is computed on it."""

    is_cpu, is_cuda = False, True

    def get_device(self):
        return 1


@pytest.fixture
def rocm(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.3.0")
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda i: Mock(cuda_stream=100 + i))
    monkeypatch.delenv("FALTUNG_AMD", raising=False)
    return torch.ones(2, 2, 3, 3).as_subclass(OnSecondGpu)


def test_the_gpus_of_a_rocm_build_are_hip_devices_with_its_streams(rocm):
    assert str(_prepare.kind_in_pytorch("x", rocm)[1]) == "hip:1"
    assert _prepare.current_stream(rocm.get_device()) == 101


def test_without_opting_in_they_are_left_to_pytorch(rocm):
    geometry = ([1, 1], [0, 0], [1, 1], False, [0, 0], 1)
    switches = Switches(Policy(), True, None, 1, False, False, True, True, None)
    request = make_request(FORWARD, (rocm, rocm, None), geometry, [True], switches)
    ((_, code, reason),) = _prepare.prepare_like_pytorch(request).entries
    assert code == "pytorch"
    assert "FALTUNG_AMD=1" in reason
    assert "faltung failed" not in reason


@pytest.mark.parametrize(
    "name", ["_convolution", "convolution_backward", "_convolution_double_backward"]
)
def test_the_dispatcher_keeps_its_kernels_for_mps(name):
    def kernels():
        table = torch._C._dispatch_dump_table(f"aten::{name}").splitlines()
        return [row for row in table if row.startswith(("MPS:", "AutogradMPS:"))]

    before = kernels()
    with faltung.torch.enabled():
        assert kernels() == before
    assert before


@pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs an Apple GPU")
def test_tensors_on_mps_pass_through():
    x = torch.ones(2, 2, 3, 3, device="mps")
    with faltung.torch.enabled():
        assert (F.conv2d(x, x) == 18).all()
    assert not faltung.torch.report()
