"""Fusing what lies around the convolutions in the graphs of torch.compile.

Importing Inductor takes seconds, so the other modules here are imported only once it compiles.
"""

import copy
import functools
from typing import Any

from faltung.torch import _fallback
from faltung.torch._private import InductorBackend


@functools.cache
def watch_compiler() -> None:
    """From now on each compilation with Inductor gets faltung's passes, if the drop-in wants that.

    Inductor's own settings for passes would not do. Those hold for one thread, and a user's pass
    would take the place of faltung's.
    """
    compile_graph = InductorBackend.__call__

    @functools.wraps(compile_graph)
    def with_passes(backend: Any, module: Any, *inputs: Any, **options: Any) -> Any:
        try:
            from faltung.torch._fusion import passes

            patched = backend.config | passes.patches_for(module, backend.config)
            backend = copy.copy(backend)
            backend.config = patched
        except (AttributeError, ImportError, TypeError) as error:
            _fallback.warn_of_fault("joining torch.compile", error)
        return compile_graph(backend, module, *inputs, **options)

    InductorBackend.__call__ = with_passes
