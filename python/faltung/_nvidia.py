"""Brings NVIDIA's libraries into the process from the Python packages that hold them.

The C++ library opens NVRTC, cuBLASLt and cuDNN by name, and prefers a copy that is already loaded.
Left to itself it would miss PyPI's copies, which are not on the loader's path, or take a system
cuDNN beside the one that PyTorch is about to load; and two cuDNNs in one process break each other.
"""

import contextlib
import ctypes
import functools
import importlib.util
import os
from pathlib import Path

_CUDA_MAJORS = (13, 12)


@functools.cache
def load_libraries(cuda_version: str | None = None) -> None:
    """Loads what can be found. A solver whose library is missing declines, and says so."""
    folders = _library_folders()
    majors = [int(cuda_version.partition(".")[0])] if cuda_version else _majors_for_driver()
    majors = [major for major in majors if _is_loaded(f"libnvrtc.so.{major}")] or majors
    # Each NVRTC is loaded, since the newer one does not compile for the oldest GPUs.
    for major in majors:
        if _load(f"libnvrtc.so.{major}", folders):
            # NVRTC opens this by name when it first needs it.
            for folder in folders:
                for builtins in folder.glob(f"libnvrtc-builtins.so.{major}.*"):
                    _load(builtins.name, [folder])
    for major in majors:
        if _load(f"libcublasLt.so.{major}", folders):
            break
    _load("libcudnn.so.9", folders)


def _majors_for_driver() -> list[int]:
    """The versions of CUDA that the driver can run, or all if there is no driver to ask."""
    version = ctypes.c_int(1000 * max(_CUDA_MAJORS))
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return [major for major in _CUDA_MAJORS if major <= version.value // 1000]


def _library_folders() -> list[Path]:
    """PyTorch's own folder, then those of NVIDIA's packages. Neither is imported."""
    return [
        folder
        for package, pattern in (("torch", "lib"), ("nvidia", "*/lib"))
        if (spec := importlib.util.find_spec(package))
        for root in spec.submodule_search_locations or ()
        for folder in sorted(Path(root).glob(pattern))
    ]


def _is_loaded(name: str) -> bool:
    try:
        ctypes.CDLL(name, mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def _load(name: str, folders: list[Path]) -> bool:
    if _is_loaded(name):
        return True
    for folder in folders:
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(folder / name))
            return True
    return False
