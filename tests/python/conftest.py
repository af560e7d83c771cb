import os
import tempfile
from collections.abc import Iterator

import pytest
import torch
from torch._inductor import config as inductor

import faltung
from cases import LIBRARY_WARNING, QUICK_START, needs_gpu

_cache = tempfile.TemporaryDirectory()
os.environ.setdefault("FALTUNG_CACHE_DIR", _cache.name)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX shares the GPU.
os.environ["FALTUNG_QUIET"] = "1"  # On a slow machine any test may wait for two seconds.
os.environ["PYTHONWARNINGS"] = "error:faltung failed"  # For the programs that tests start.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item):
    """The library works around its own faults with a warning, which no test may let pass."""
    report = yield
    warned = report.when == "call" and LIBRARY_WARNING in report.capstderr
    if warned and report.passed and not item.get_closest_marker("library_warns"):
        report.outcome, report.longrepr = "failed", "faltung printed a warning"
    return report


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request: pytest.FixtureRequest) -> str:
    return request.param


@pytest.fixture(params=[pytest.param("cuda", marks=needs_gpu)])
def gpu(request: pytest.FixtureRequest) -> str:
    return request.param


@pytest.fixture(autouse=True)
def plain_pytorch(monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    """Every test starts seeded, without TF32, and with faltung off."""
    # Otherwise a short test would see only stopgaps. Programs that tests start keep the default.
    monkeypatch.setattr(faltung.torch._request, "GPU_SEARCH", "measure")
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    threads = torch.get_num_threads()
    yield
    faltung.torch.disable()
    torch.set_num_threads(threads)


@pytest.fixture
def unprepared(monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    """faltung.torch starts with no call prepared, and keeps none that the test prepares."""
    monkeypatch.setattr(faltung.torch._report, "_tallies", faltung._core.Report())
    faltung.torch._native.context.cache.clear()
    yield
    faltung.torch._native.context.cache.clear()


@pytest.fixture
def fresh_compiler() -> Iterator[None]:
    torch.compiler.reset()
    with inductor.patch(QUICK_START):
        yield
