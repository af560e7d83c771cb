"""faltung for JAX.

import faltung

faltung.jax.enable()
train(model)
print(faltung.jax.report())
"""

import jax as _jax  # noqa: F401  Under `faltung run`, this import turns the drop-in on.

from faltung.jax._switch import disable, disabled, enable, enabled, report, wait

__all__ = ["disable", "disabled", "enable", "enabled", "report", "wait"]
