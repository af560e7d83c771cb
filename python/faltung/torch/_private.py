"""Every private name of PyTorch's that faltung uses. Any release may take one away.

A name that is gone is None here, and is listed in `missing`. faltung then leaves PyTorch alone.
"""

import functools
import sys
from typing import Any

import torch

missing: list[str] = []


def _find(name: str) -> Any:
    try:
        return functools.reduce(getattr, name.split("."), torch)
    except AttributeError:
        missing.append(f"torch.{name}")
        return None


# Tensors, without the dispatcher. No mode, tracer or subclass sees these.
empty_strided_cpu = _find("_C._dynamo.guards._empty_strided_cpu")
empty_strided_cuda = _find("_C._dynamo.guards._empty_strided_cuda")
reinterpret_tensor = _find("_C._dynamo.guards._reinterpret_tensor")

# PyTorch's own choices.
select_conv_backend = _find("_C._select_conv_backend")
backend_memory_format = _find("_C._conv_determine_backend_memory_format")
cudnn_reserve_size: Any = torch.backends.cudnn.is_available() and _find(
    "_C._get_cudnn_batch_norm_reserve_space_size"
)  # type: ignore[no-untyped-call]

# Its switches. The public getters are written in Python.
deterministic_algorithms = _find("_C._get_deterministic_algorithms")
cudnn_deterministic = _find("_C._get_cudnn_deterministic")
cudnn_enabled = _find("_C._get_cudnn_enabled")
mkldnn_enabled = _find("_C._get_mkldnn_enabled")
fp32_precision = _find("_C._get_fp32_precision_getter")

# The dispatcher.
after_autograd_keyset = _find("_C._after_autograd_keyset")
below_autograd = _find("_C._AutoDispatchBelowAutograd")
destroy_library = _find("library.Library._destroy")
convolution_double_backward = _find("ops.aten._convolution_double_backward.default")

# Autograd.
_find("autograd.Function._backward_cls.apply_jvp")

# What may be watching a call.
no_torch_function = _find("_C.DisableTorchFunction")
dispatch_mode_count = _find("_C._len_torch_dispatch_stack")
dispatch_mode_at = _find("_C._get_dispatch_stack_at")
func_transforms = _find("_C._functorch.get_interpreter_stack")
transform_of = _find("_C._functorch.CInterpreter.key")
is_tracing = _find("_C._is_tracing")
_find("autograd.forward_ad._current_level")

# torch.compile.
# In these releases it takes the public `is_exporting` to be always true.
_MISREADS_EXPORT = torch.__version__ < "2.13"
if _MISREADS_EXPORT:
    _find("compiler._is_exporting_flag")
InductorBackend = _find("_TorchCompileInductorWrapper")
frame_action_skip = _find("_C._dynamo.eval_frame._FrameAction.SKIP")
FrameExecStrategy = _find("_C._dynamo.eval_frame._FrameExecStrategy")
set_code_exec_strategy = _find("_C._dynamo.eval_frame.set_code_exec_strategy")


def is_exporting() -> bool:
    return torch.compiler._is_exporting_flag if _MISREADS_EXPORT else torch.compiler.is_exporting()


def inductor_call_class() -> Any:
    """The class of Inductor's nodes that call an operator, or None until Inductor is imported."""
    return getattr(sys.modules.get("torch._inductor.ir"), "FallbackKernel", None)


def node_class(function: Any) -> Any:
    """The class of a Function's nodes in autograd's graph."""
    return function._backward_cls


def in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0
