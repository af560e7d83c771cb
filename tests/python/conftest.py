from collections.abc import Iterator

import pytest
import torch

import faltung

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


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
