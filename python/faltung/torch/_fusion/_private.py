"""The private names of PyTorch's compiler that the passes use.

If a release lacks one, importing this fails. faltung then warns, and leaves the graph as it is.
"""

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import detect_fake_mode
from torch._inductor import config as inductor_config
from torch._inductor import custom_graph_pass
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.inductor_prims import force_stride_order
from torch._ops import HigherOrderOperator
from torch._subclasses import FakeTensor

__all__ = [
    "AttrSource",
    "CustomGraphPass",
    "FakeTensor",
    "GuardBuilder",
    "HigherOrderOperator",
    "InferenceAwarePass",
    "InstructionTranslator",
    "detect_fake_mode",
    "enable_python_dispatcher",
    "force_stride_order",
    "get_hash_for_files",
    "inductor_config",
    "install_guard",
    "native_pad",
]

native_pad = torch._C._nn.pad
# Older releases have no such passes.
InferenceAwarePass = getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", ())
