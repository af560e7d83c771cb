"""What the drop-in for JAX lowers for a GPU. These tests need none."""

import functools
import json
from types import SimpleNamespace

import pytest

import faltung
from jax_cases import W, X, codes, flax_layer, jax, layer


@pytest.fixture(autouse=True)
def with_f64():
    with jax.enable_x64():
        yield


def lowered_for_cuda(channels=8, groups=1, dtype="f4", filters=None, side=3, **options):
    shapes = (2, 6, 5, channels), (side, side, channels // groups, filters or channels)
    traced = jax.jit(functools.partial(flax_layer, groups=groups, **options)).trace(
        *(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
    )
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.fixture
def described(monkeypatch):
    """The descriptions that are lowered for a GPU, which is taken to accept them all."""
    lowering, seen = faltung.jax._lowering, []
    shim = SimpleNamespace(
        check=lambda text, _: seen.append(json.loads(text)),
        leave=lowering.shim.leave,
        report=lowering.shim.report,
    )
    monkeypatch.setattr(lowering, "shim", shim)
    monkeypatch.setattr(lowering._gpu, "first_device", lambda: None)
    return seen


def test_a_gpu_gets_flaxs_filters_channels_last_and_tunes_in_the_background(described):
    with faltung.jax.enabled():
        assert "stablehlo.convolution" not in lowered_for_cuda()
    filters = [t for each in described for t in each["tensors"] if t["name"] in ("w", "dw")]
    assert [each["strides"] for each in filters] == [[72, 1, 24, 8]] * 3
    assert {each["search"] for each in described} == {"background"}


@pytest.mark.parametrize(
    ("options", "tf32", "allowed"),
    [
        ({}, None, True),
        ({"precision": "high"}, None, True),
        ({"precision": "highest"}, None, False),
        ({"precision": ("default", "highest")}, None, False),
        ({"precision": "highest"}, True, False),
        ({}, False, False),
        ({"groups": 8}, None, False),
        ({"groups": 8}, True, True),
        ({"dtype": "f8"}, None, False),
    ],
    ids=str,
)
def test_tf32_follows_the_precision(options, tf32, allowed, described):
    with faltung.jax.enabled(math=faltung.Math(tf32=tf32)):
        lowered_for_cuda(**options)
    assert [each["tf32"] for each in described] == [allowed] * 3


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("--xla_gpu_deterministic_ops=true", True),
        ("--xla_gpu_exclude_nondeterministic_ops --xla_gpu_autotune_level=0", True),
        ("--xla_gpu_deterministic_ops=false", False),
    ],
)
def test_xlas_flags_for_determinism_are_followed(flag, expected, described, monkeypatch):
    jax.devices()  # XLA has now read the real flags.
    monkeypatch.setenv("XLA_FLAGS", flag)
    with faltung.jax.enabled():
        lowered_for_cuda()
    assert [each["deterministic"] for each in described] == [expected] * 3


@pytest.mark.library_warns
@pytest.mark.parametrize(
    ("layer", "policy", "stays"),
    [
        ({"channels": 256, "dtype": "bfloat16"}, {}, True),
        ({"channels": 256, "dtype": "bfloat16"}, {"vendor": False}, False),
        ({"channels": 256, "dtype": "bfloat16", "groups": 2}, {}, False),
        ({"channels": 256}, {}, False),
        ({"channels": 1, "filters": 32, "side": 5}, {}, True),
        ({"channels": 1, "filters": 32, "side": 5}, {"math": faltung.Math(tf32=False)}, False),
        ({"channels": 1, "filters": 32}, {}, False),
        ({"channels": 1, "side": 5}, {}, False),
    ],
    ids=str,
)
def test_a_layer_on_which_xla_is_ahead_stays_with_it_unless_the_policy_is_narrow(
    layer, policy, stays, described
):
    with faltung.jax.enabled(**policy):
        text = lowered_for_cuda(**layer)
    assert ("stablehlo.convolution" in text, "faltung_" in text) == (stays, not stays)
    assert {row.recipe[:12] for row in faltung.jax.report()} == (
        {"XLA is ahead"} if stays else set()
    )


@pytest.mark.library_warns
@pytest.mark.parametrize(
    ("channels", "kernel", "dilation", "stays"),
    [
        (512, (3, 3), (1, 1), True),
        (256, (3, 3), (1, 1), False),
        (512, (1, 1), (1, 1), False),
        (512, (3, 3), (2, 2), False),
        (512, (3,), (1,), False),
    ],
    ids=str,
)
def test_of_channels_first_layers_only_the_widest_plain_ones_stay_with_xla(
    channels, kernel, dilation, stays, described
):
    def passes(x, w):
        options = (1,) * len(kernel), "SAME", None, dilation
        y, pull_back = jax.vjp(lambda x, w: jax.lax.conv_general_dilated(x, w, *options), x, w)
        return y, pull_back(y)

    shapes = (2, channels, *(7 for _ in kernel)), (channels, channels, *kernel)
    with faltung.jax.enabled():
        traced = jax.jit(passes).trace(*(jax.ShapeDtypeStruct(each, "f4") for each in shapes))
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert ("stablehlo.convolution" in text, "faltung_" in text) == (stays, not stays)


@pytest.mark.library_warns
@pytest.mark.parametrize("gpus", [[], [SimpleNamespace(local_hardware_id=999)]], ids=len)
def test_a_gpu_that_cannot_be_used_keeps_xlas_convolution(gpus, monkeypatch):
    monkeypatch.setattr(faltung.jax._lowering._gpu, "devices", lambda: gpus)
    with faltung.jax.enabled():
        assert "faltung_" not in lowered_for_cuda()
    assert codes(faltung.jax.report()) == {"jax"}


@pytest.mark.library_warns
def test_what_a_gpu_offloads_to_the_host_stays_with_xla(described):
    from jax._src.compute_on import extend_compute_type

    def offloaded(x, w):
        with extend_compute_type("device_host"):
            return layer(x, w)

    with faltung.jax.enabled():
        text = jax.jit(offloaded).trace(X, W).lower(lowering_platforms=("cuda",)).as_text()
    assert "faltung_" not in text
    assert ["offloaded" in row.recipe for row in faltung.jax.report()] == [True]
