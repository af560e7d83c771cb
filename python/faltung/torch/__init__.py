"""faltung for PyTorch.

import faltung

faltung.torch.enable()
train(model)
print(faltung.torch.report())
"""

from faltung._report import Report
from faltung.torch import _requirement  # noqa: F401
from faltung.torch._causal_conv1d import causal_conv1d_fn, causal_conv1d_update
from faltung.torch._compare import compare
from faltung.torch._comparison import Comparison
from faltung.torch._functions import conv, conv_transpose
from faltung.torch._prepare import wait
from faltung.torch._report import report
from faltung.torch._switch import disable, disabled, enable, enabled

__all__ = [
    "Comparison",
    "Report",
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "compare",
    "conv",
    "conv_transpose",
    "disable",
    "disabled",
    "enable",
    "enabled",
    "report",
    "wait",
]
