"""Layers for the tests of the drop-in for JAX. Without JAX, whoever imports this is skipped."""

import functools

import numpy as np
import pytest

jax = pytest.importorskip("jax")
lax = jax.lax


def whole(shape, seed=0, dtype="f8"):
    """Sums of whole numbers are exact in any order."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def layer(x, w, **options):
    return lax.conv_general_dilated(x, w, (2, 1), "SAME", **options)


X, W = whole((4, 3, 6, 5)), whole((2, 3, 3, 3), 1)


def flax_layer(x, w, groups=1, **options):
    """A result and both gradients, with Flax's order of axes."""
    convolve = functools.partial(
        lax.conv_general_dilated,
        window_strides=(1, 1),
        padding="SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups,
        **options,
    )
    y, pull_back = jax.vjp(convolve, x, w)
    return y, *pull_back(y)


def codes(report):
    return {"jax" if row.code == "jax" else "faltung" for row in report}
