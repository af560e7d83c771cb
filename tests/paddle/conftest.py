import os
import tempfile
from pathlib import Path

import pytest

_cache = tempfile.TemporaryDirectory()
os.environ["FALTUNG_CACHE_DIR"] = _cache.name
os.environ["FALTUNG_QUIET"] = "1"


@pytest.fixture
def cache_folder() -> Path:
    return Path(_cache.name)


@pytest.fixture(autouse=True)
def no_fault(capfd: pytest.CaptureFixture[str]):
    yield
    assert "faltung failed" not in capfd.readouterr().err
