import os
import tempfile
from collections.abc import Iterator

import pytest
import torch

import faltung
from cases import needs_gpu

_cache = tempfile.TemporaryDirectory()
os.environ.setdefault("FALTUNG_CACHE_DIR", _cache.name)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX shares the GPU.


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request: pytest.FixtureRequest) -> str:
    return request.param


@pytest.fixture(params=[pytest.param("cuda", marks=needs_gpu)])
def gpu(request: pytest.FixtureRequest) -> str:
    return request.param


@pytest.fixture(autouse=True)
def plain_pytorch() -> Iterator[None]:
    """Every test starts seeded, without TF32, and with faltung off."""
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    yield
    faltung.torch.disable()
