"""These tests have a process of their own, in which the CPU passes for an Apple GPU."""

import os

import pytest
import torch

import stand_in

os.environ |= {"FALTUNG_METAL": "1", "FALTUNG_CACHE_DIR": ""}


@pytest.fixture(autouse=True)
def apple_gpu(monkeypatch):
    from faltung import _core
    from faltung.torch import _metal, _metal_host

    torch.manual_seed(0)
    monkeypatch.setattr(_metal_host, "DEVICE", "cpu")
    monkeypatch.setattr(_metal, "_choices", _core.CallCache())
    monkeypatch.setattr(torch.mps, "compile_shader", stand_in.compile_shader)
    monkeypatch.setattr(torch.mps, "synchronize", lambda: None)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "get_name", lambda: "The runner")
