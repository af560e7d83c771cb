"""faltung for PaddlePaddle.

import faltung

faltung.paddle.enable()
train(model)
print(faltung.paddle.report())
"""

import paddle as _paddle  # noqa: F401  Under `faltung run`, this import turns the drop-in on.

from faltung.paddle._switch import disable, disabled, enable, enabled, report

__all__ = ["disable", "disabled", "enable", "enabled", "report"]
