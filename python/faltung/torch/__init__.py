"""faltung for PyTorch.

import faltung

faltung.torch.enable()
train(model)
print(faltung.torch.report())
"""

from faltung.torch import _requirement  # noqa: F401
from faltung.torch._functions import conv, conv_transpose
from faltung.torch._report import Report, report
from faltung.torch._switch import disable, enable, enabled

__all__ = ["Report", "conv", "conv_transpose", "disable", "enable", "enabled", "report"]
