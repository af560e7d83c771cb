"""What the drop-in does otherwise on a GPU: the policy, and the layers that it leaves to XLA."""

import math
import os
import re
from typing import Any

import jax
from jax import lax

from faltung import _core, _nvidia
from faltung._policy import Policy, Search
from faltung.jax._passes import Layer, Refused

SEARCH: Search = "background"

# From this many channels on both sides, cuDNN's kernels are about level with faltung's.
_WIDE = 256
# From this many, it pays to reorder channels-first images for cuDNN.
_WORTH_REORDERING = 512
# With more products for each element that it moves, a layer in plain f32 waits for its arithmetic.
_FEW_PRODUCTS = 16
_DETERMINISM_FLAG = re.compile(
    r"--xla_gpu_(deterministic_ops|exclude_nondeterministic_ops)(=true|=1)?(\s|$)", re.IGNORECASE
)


def why_xla_is_ahead(layer: Layer, dtype: str, tf32: bool | None) -> str | None:
    """The reason for leaving a layer to XLA, if there is one.

    `dtype` is a name such as "bf16", and `tf32` the policy's. To time the layers without this rule,
    use `./dev bench beside jax --device cuda --solvers "*"`.
    """
    if layer.groups > 1:
        return None
    fewer, more = sorted((layer.in_channels, layer.out_channels))
    is_16_bit, is_default_f32 = dtype in ("bf16", "f16"), dtype == "f32" and tf32 is None
    if is_16_bit and fewer >= _WIDE and max(layer.stride) == 1 and layer.is_channels_last:
        return "XLA is ahead on wide channels-last layers, where it can fuse cuDNN's kernels"
    is_reordered = fewer >= _WORTH_REORDERING and _is_plain_2d(layer) and not layer.is_channels_last
    if (is_16_bit or is_default_f32) and is_reordered:
        return "XLA is ahead on wide channels-first layers, which it reorders once for all passes"
    has_many_products = min(more, math.prod(layer.kernel)) > _FEW_PRODUCTS
    if fewer == 1 and has_many_products and is_default_f32:
        return "XLA is ahead on large filters with one channel, which faltung keeps out of TF32"
    return None


def _is_plain_2d(layer: Layer) -> bool:
    steps = (*layer.stride, *layer.dilation)
    return len(layer.kernel) == 2 and min(layer.kernel) > 1 and max(steps) == 1


def check_is_ahead(layer: Layer, dtype: str, policy: Policy) -> None:
    # XLA would keep to no other part of a policy.
    is_plain = policy == Policy(search=policy.search, math=policy.math)
    if is_plain and (reason := why_xla_is_ahead(layer, dtype, policy.math.tf32)):
        raise Refused(reason)


def policy_for(policy: Policy) -> Policy:
    """With the default search filled in, and with XLA's flags for determinism."""
    flagged = _DETERMINISM_FLAG.search(os.environ.get("XLA_FLAGS", "")) is not None
    return policy._replace(
        search=policy.search or SEARCH, deterministic=policy.deterministic or flagged
    )


def allows_tf32(layer: Layer, policy: Policy, precision: Any, operands: Any) -> bool:
    """For a pass in f32. `precision` is JAX's, and `operands` the dtype that they came in."""
    pair = precision if isinstance(precision, tuple) else (precision,)
    is_relaxed = all(each in (None, lax.Precision.DEFAULT, lax.Precision.HIGH) for each in pair)
    # TF32 holds every 16-bit number, so there it rounds nothing.
    if not is_relaxed and operands.itemsize > 2:
        return False
    # As under PyTorch, filters of signals and depthwise layers stay in full f32.
    mixes_channels = min(layer.in_channels, layer.out_channels) > 1
    return mixes_channels if policy.math.tf32 is None else bool(policy.math.tf32)


def devices() -> list[Any]:
    """JAX's NVIDIA GPUs in this process."""
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


def first_device() -> _core.Device:
    """It answers for all of them, since a function is lowered before its device is known."""
    gpus = devices()
    if not gpus:
        raise Refused("it is for a GPU, and JAX has none in this process")
    # JAX has loaded its NVIDIA libraries by now, so these are the same copies.
    _nvidia.load_libraries()
    return _core.Device.cuda(gpus[0].local_hardware_id)
