"""Imported first, so that an old PyTorch is named as the cause and not as a missing attribute."""

import torch

_OLDEST = "2.11"

# Not against the bare version, which a nightly build of that release would fall short of.
if torch.__version__ < f"{_OLDEST}.0.dev0":
    raise ImportError(f"faltung.torch needs PyTorch {_OLDEST}, found {torch.__version__}")
