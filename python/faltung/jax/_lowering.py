"""The rule by which JAX turns a convolution into XLA's code.

Lowering comes after every transformation, so gradients, `vmap` and the like need no rule of their
own. They arrive here as further convolutions.
"""

import ctypes
import functools
import json
import math
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import mlir

from faltung import _core
from faltung._policy import Policy
from faltung.jax import _gpu, _passes
from faltung.jax._passes import Layer, Refused

# A stored executable names this target. The number must rise if descriptions change their meaning.
_TARGET = "faltung_1"
_DTYPES = {"float32": "f32", "float64": "f64", "bfloat16": "bf16", "float16": "f16"}

shim = _core.Shim.of_jax()


@functools.cache
def installed() -> Any:
    """Puts the rule in place, and returns the setting that holds the policy, or None for off.

    The setting is part of the key of each compiled function.
    """
    # JAX has no public way to reach the rule that another replaces.
    from jax._src.interpreters.mlir import _platform_specific_lowerings

    primitive = lax.conv_general_dilated_p
    stock = {name: _platform_specific_lowerings[name][primitive].rule for name in ("cpu", "cuda")}
    setting = jax.make_user_context(None)
    setting.set_global(None)
    # JAX keeps the second until its CUDA plug-in is loaded, if that ever happens.
    for platform, handler in (("cpu", _core.XLA_CPU_HANDLER), ("CUDA", _core.XLA_CUDA_HANDLER)):
        jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(ctypes.c_void_p(handler)), platform)
    for platform, rule in stock.items():
        ours = functools.partial(_lower, platform, rule, setting)
        mlir.register_lowering(primitive, ours, platform=platform)
    return setting


def _lower(
    platform: str, stock: Callable[..., Any], setting: Any, ctx: Any, *values: Any, **options: Any
) -> Any:
    policy, (lhs, rhs), (out,) = setting.value, ctx.avals_in, ctx.avals_out
    # An exported program must run without faltung. A complex convolution comes back as real ones.
    is_exported = ctx.module_context.lowering_parameters.for_export
    if policy is None or is_exported or jnp.issubdtype(out.dtype, jnp.complexfloating):
        return stock(ctx, *values, **options)
    try:
        _check(platform, ctx)
        convolve = functools.partial(_convolve, platform == "cuda", policy, out, options)
        return mlir.lower_fun(convolve, multiple_results=False)(ctx, *values)
    except Refused as refusal:
        reason = str(refusal)
    except Exception as fault:  # Another release of JAX may differ in what this rule reads.
        reason = f"faltung failed: {fault!r}"
        warnings.warn(
            f"{reason}. XLA takes over. Please report this.", RuntimeWarning, stacklevel=1
        )
    if reason:
        shapes = ("x".join(map(str, each.shape)) for each in (lhs, rhs))
        shim.leave("forward {} x={} w={}".format(lhs.dtype, *shapes), reason)
    return stock(ctx, *values, **options)


def _check(platform: str, ctx: Any) -> None:
    arrays = [*ctx.avals_in, *ctx.avals_out]
    if platform not in ctx.module_context.platforms:
        raise Refused("it is offloaded from an accelerator to the host")
    if any(each.dtype.name not in _DTYPES for each in arrays):
        raise Refused("its dtype is not f32, f64, bf16 or f16")
    if not 3 <= arrays[0].ndim <= 5:
        raise Refused("it has no spatial axis, or more than three")
    if any(each.size == 0 for each in arrays):
        raise Refused("it is empty")
    if _automatic_shards(ctx.module_context.axis_context) > 1:
        raise Refused("automatic sharding would gather its operands; shard_map would not")


def _automatic_shards(axes: Any) -> int:
    if not hasattr(axes, "manual_axes"):
        return axes.num_devices
    return math.prod(size for name, size in axes.mesh.shape.items() if name not in axes.manual_axes)


def _convolve(
    on_gpu: bool, policy: Policy, out: Any, options: dict[str, Any], lhs: Array, rhs: Array
) -> Array:
    def for_cpu(description: dict[str, Any]) -> tuple[str, str | None]:
        text = json.dumps(description | policy.to_description() | {"threads": _cores()})
        return text, shim.plan(text)

    def for_gpu(description: dict[str, Any], layer: Layer) -> tuple[str, str | None]:
        _gpu.check_is_ahead(layer, description["dtype"], policy)
        tf32 = dtype == "f4" and _gpu.allows_tf32(layer, policy, options["precision"], lhs.dtype)
        settings = _gpu.policy_for(policy).to_description() | {"tf32": tf32, "threads": 0}
        text = json.dumps(description | settings)
        # Tuning has to wait for the call itself, which brings XLA's stream and memory.
        return text, shim.check(text, _gpu.first_device())

    def call(
        layer: Layer, description: dict[str, Any], shape: tuple[int, ...], *operands: Array
    ) -> Array:
        description["dtype"] = _DTYPES[dtype.name]
        # A compiled call has no way back to XLA, so one that faltung cannot run must be known now.
        text, refusal = for_gpu(description, layer) if on_gpu else for_cpu(description)
        if refusal is not None:
            raise Refused  # The report has the reason already.
        result = jax.ShapeDtypeStruct(shape, dtype)
        return jax.ffi.ffi_call(_TARGET, result)(*operands, description=text)

    # A wider result needs sums that have not been rounded to the operands' type.
    dtype = jnp.dtype(lhs.dtype if lhs.dtype == out.dtype else jnp.promote_types(out.dtype, "f4"))
    target = _passes.Target(call, needs_filter_like_x=on_gpu)
    result = _passes.convolve(target, lhs.astype(dtype), rhs.astype(dtype), out.shape, options)
    return result.astype(out.dtype)


def _cores() -> int:
    """Only Linux can keep a process to some of them."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
