"""Compiling kernels.cpp for the installed Paddle, whose C++ interface differs between releases."""

import ctypes
import functools
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import paddle

from faltung import _core
from faltung._core import UnsupportedError

SOURCE = Path(__file__).with_name("kernels.cpp")


@functools.cache
def library() -> ctypes.CDLL:
    """Loaded, and with its kernels in Paddle's table."""
    key = (
        _core.VERSION,
        SOURCE.read_text(),
        paddle.__version__,
        paddle.version.commit,
        paddle.__file__,
    )
    code = _core.cached_code("\n".join(key), _compile)
    # The cache has checked these bytes, and its own file could still be replaced.
    with tempfile.NamedTemporaryFile(prefix="faltung_paddle", buffering=0) as file:
        file.write(code)
        try:
            loaded = ctypes.CDLL(file.name)
        except OSError as error:
            raise _does_not_fit(str(error)) from error
    loaded.faltung_install.restype = ctypes.c_char_p
    if name := loaded.faltung_install(ctypes.c_void_p(_core.PADDLE_HANDLER)):
        raise _does_not_fit(f"its kernel {name.decode()} has other arguments")
    return loaded


def _compile() -> bytes:
    # `load`, from the same module, would put the paths into a shell's command line unquoted.
    from paddle.utils.cpp_extension import CppExtension

    if os.environ.get("FALTUNG_QUIET", "") in ("", "0"):
        print("# faltung is compiling its library for Paddle, once.", file=sys.stderr)
    extension = CppExtension([str(SOURCE)])
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, "kernels.so")
        _run_compiler(
            *("-std=c++17", "-O1", "-shared", "-fPIC", "-s", "-w", SOURCE, "-o", target),
            *(f"-I{path}" for path in extension.include_dirs),
            *(f"-L{path}" for path in extension.library_dirs),
            *("-lphi_core", "-lcommon"),
        )
        return target.read_bytes()


def _run_compiler(*arguments: str | Path) -> None:
    command = [*shlex.split(os.environ.get("CXX") or "c++"), *arguments]
    try:
        ended = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        message = f"faltung.paddle needs a C++ compiler, as c++ or in CXX: {error}"
        raise UnsupportedError(message) from error
    if ended.returncode != 0:
        errors = [line for line in ended.stderr.splitlines() if "error" in line]
        raise _does_not_fit("\n".join(errors[:5]) or ended.stderr)


def _does_not_fit(details: str) -> UnsupportedError:
    return UnsupportedError(f"faltung.paddle does not fit Paddle {paddle.__version__}: {details}")
