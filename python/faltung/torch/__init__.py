"""faltung for PyTorch.

import faltung

faltung.torch.enable()
train(model)
print(faltung.torch.report())
"""

from faltung.torch._report import Report, report
from faltung.torch._switch import disable, enable, enabled

__all__ = ["Report", "disable", "enable", "enabled", "report"]
