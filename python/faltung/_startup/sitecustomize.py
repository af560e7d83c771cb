"""Python imports this as it starts, since `faltung run` puts this folder first on PYTHONPATH.

It turns a drop-in on as soon as its framework has been imported. A process that imports none loses
no time, and one that sets variables for its framework first is still heard.
"""

from __future__ import annotations

import importlib
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_waiting = {"torch", "jax", "paddle"}


def _enable(framework: str) -> None:
    _waiting.remove(framework)
    try:
        # Not the package's own name for it, since that import may be what brought the framework in.
        importlib.import_module(f"faltung.{framework}._switch").enable()
    except (ImportError, RuntimeError) as error:
        print(f"faltung stays off in {sys.executable}: {error}", file=sys.stderr)


class _AfterFrameworks:
    """A finder for `sys.meta_path`."""

    def find_spec(self, name: str, *rest: object) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (each.find_spec(name, *rest) for each in others)), None)  # type: ignore[arg-type]
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_enable(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name and name in _waiting:
                    _enable(name)

            spec.loader.exec_module = execute_and_enable  # type: ignore[method-assign]
        return spec


def _import_the_hidden_one() -> None:
    """The environment may have a sitecustomize of its own."""
    here = os.path.dirname(__file__)  # noqa: PTH120
    sys.path[:] = [folder for folder in sys.path if folder != here]
    this = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


for _framework in _waiting & sys.modules.keys():
    _enable(_framework)
sys.meta_path.insert(0, _AfterFrameworks())
_import_the_hidden_one()
