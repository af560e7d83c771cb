"""The drop-in for JAX, held against XLA's own convolution."""

import functools
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import faltung
from cases import ROOT, needs_gpu, run_program
from jax_cases import W, X, codes, flax_layer, jax, layer, whole

jnp, lax = jax.numpy, jax.lax


@pytest.fixture(autouse=True)
def on_the_cpu_in_f64():
    with jax.default_device(jax.devices("cpu")[0]), jax.enable_x64():
        yield
    faltung.jax.disable()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request, on_the_cpu_in_f64):
    """Makes it JAX's default."""
    if request.param == "cuda" and jax.default_backend() != "gpu":
        pytest.skip("JAX lacks its CUDA plug-in")
    with jax.default_device(jax.devices(request.param)[0]):
        yield request.param


on_a_gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_gpu)], indirect=True)


def on_the_cpu(function, *arguments):
    """The yardstick, since on a GPU XLA may use transforms, which are not exact."""
    with faltung.jax.disabled(), jax.default_device(jax.devices("cpu")[0]):
        return jax.block_until_ready(function(*arguments))


def compared(function, *arguments):
    """Returns the report's rows."""
    exact = on_the_cpu(function, *arguments)
    with faltung.jax.enabled(search="estimate"):
        ours = jax.block_until_ready(function(*arguments))
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), ours, exact)
    return faltung.jax.report()


def drawn_call(seed):
    draw = random.Random(seed)
    rank = draw.choice([1, 1, 2, 2, 3])
    groups, batch_groups = draw.choice([(1, 1), (1, 1), (2, 1), (3, 1), (1, 2)])

    def per_axis(*values):
        return [draw.choice(values) for _ in range(rank)]

    stride, spacing, dilation = (
        per_axis(1, 2, 3) if draw.random() < 0.5 else [1] * rank for _ in "abc"
    )
    if max(stride) > 1 and max(spacing) > 1:
        stride = [1] * rank
    if batch_groups > 1 and max(spacing) > 1:
        dilation = [1] * rank
    n, c, k = (draw.randint(1, 3) for _ in range(3))
    lhs = [n * batch_groups, c * groups, *per_axis(13, 14, 15)]
    rhs = [k * groups * batch_groups, c, *per_axis(1, 2, 3, 4)]
    axes = [tuple(draw.sample(range(rank + 2), rank + 2)) for _ in range(3)]
    convolve = functools.partial(
        lax.conv_general_dilated,
        window_strides=stride,
        padding=list(zip(per_axis(-2, 0, 1, 5), per_axis(-1, 0, 2, 4), strict=True)),
        lhs_dilation=spacing,
        rhs_dilation=dilation,
        dimension_numbers=lax.ConvDimensionNumbers(*axes),
        feature_group_count=groups,
        batch_group_count=batch_groups,
    )
    pairs = enumerate(zip((lhs, rhs), axes, strict=False))
    return convolve, *(whole(sizes, seed + i).transpose(np.argsort(at)) for i, (sizes, at) in pairs)


@pytest.mark.parametrize("seed", range(40))
def test_values_gradients_and_second_gradients(seed, device):
    convolve, x, w = drawn_call(seed)
    first = jax.grad(lambda x, w: (convolve(x, w) ** 2).sum(), (0, 1))
    second = jax.grad(lambda x, w: sum((g * g).sum() for g in first(x, w)), (0, 1))
    report = compared(jax.jit(lambda *a: (convolve(*a), first(*a), second(*a))), x, w)
    assert "faltung" in codes(report)
    assert all("neither" in row.recipe for row in report if row.code == "jax")


@pytest.mark.parametrize("seed", range(8))
def test_filters_that_are_laid_out_as_for_a_gpu_give_the_same(seed, monkeypatch):
    passes = faltung.jax._lowering._passes
    target = passes.Target
    monkeypatch.setattr(passes, "Target", lambda call, **_: target(call, needs_filter_like_x=True))
    convolve, x, w = drawn_call(seed)
    step = jax.value_and_grad(lambda x, w: (convolve(x, w) ** 2).sum(), (0, 1))
    assert "faltung" in codes(compared(jax.jit(step), x, w))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("groups", [1, 2])
def test_a_layers_three_passes_are_faltungs_three(transposed, groups, device):
    steps = [(1,), (2,)] if transposed else [(2,), (1,)]

    def loss(x, w):
        y = lax.conv_general_dilated(x, w, steps[0], [(1, 1)], steps[1], None, None, groups)
        return (y**2).sum()

    report = compared(
        jax.jit(jax.grad(loss, (0, 1))), whole((2, 4, 20)), whole((6, 4 // groups, 3))
    )
    assert sorted(row.problem.split()[0] for row in report) == ["data", "forward", "weight"]
    assert all("kernel=3 stride=2 pad=1" in row.problem for row in report)


def test_a_patch_that_is_larger_than_the_grid_of_patches_is_still_the_filter():
    def loss(x, w):
        return (lax.conv(x, w, (8,), "VALID") ** 2).sum()

    report = compared(jax.jit(jax.grad(loss, (0, 1))), whole((2, 3, 16)), whole((5, 3, 8)))
    assert sorted(row.problem.split()[0] for row in report) == ["data", "forward", "weight"]
    assert all("kernel=8 stride=8" in row.problem for row in report)


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(layer, id="eager"),
        pytest.param(lambda x, w: jax.jvp(layer, (x, w), (x + 1, w - 1)), id="jvp"),
        pytest.param(lambda x, w: jax.vmap(layer)(x[:, None], jnp.stack([w, -w] * 2)), id="vmap"),
        pytest.param(
            lambda x, w: jax.vmap(jax.grad(lambda w, x: layer(x[None], w).sum()), (None, 0))(w, x),
            id="gradients-of-each-sample",
        ),
        pytest.param(
            lambda x, w: lax.scan(lambda v, each: (-v, layer(each, v)), w, x[:, None]), id="scan"
        ),
        pytest.param(lambda x, w: layer(x + 1j * x[::-1], w - 2j), id="complex"),
        pytest.param(functools.partial(layer, precision="highest"), id="precision"),
    ],
)
def test_transformations(function, device):
    assert codes(compared(function, X, W)) == {"faltung"}


@pytest.mark.parametrize(
    ("given", "preferred", "computed"),
    [
        ("bfloat16", None, "bf16"),
        ("f2", None, "f16"),
        ("bfloat16", "f4", "f32"),
        ("f4", "f8", "f64"),
    ],
)
def test_dtypes(given, preferred, computed, device):
    # These sums have more bits than bf16 holds.
    x, w = (jnp.asarray(each, given) for each in (41 * X + 1, W))
    with faltung.jax.enabled(search="estimate"):
        ours = layer(x, w, preferred_element_type=preferred).block_until_ready()
    exact = on_the_cpu(layer, 41 * X + 1, W).astype(preferred or given)
    np.testing.assert_array_equal(ours, exact, strict=True)
    assert [row.problem.split()[1] for row in faltung.jax.report()] == [computed]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda: layer(X.astype("i4"), W.astype("i4")), "its dtype"),
        (lambda: layer(X[:0], W), "it is empty"),
        (lambda: lax.conv(X[..., 0, 0], W[..., 0, 0], (), ()), "no spatial axis"),
        (
            lambda: lax.conv_with_general_padding(X, W, (1, 1), [(-6, 4), (0, 0)], None, None),
            "only padding",
        ),
        (
            lambda: lax.conv_with_general_padding(X, W, (2, 1), [(0, 0)] * 2, (3, 1), (2, 1)),
            "neither",
        ),
    ],
)
@pytest.mark.library_warns
def test_what_stays_with_xla_has_a_reason(function, reason):
    (row,) = compared(jax.jit(function))
    assert (row.code, reason in row.recipe) == ("jax", True)
    assert reason in " ".join(str(faltung.jax.report()).split())


def test_a_layer_that_no_solver_takes_stays_with_xla(device):
    with faltung.jax.enabled(solvers="cpu.depthwise"):
        ours = layer(X, W)
    np.testing.assert_array_equal(ours, layer(X, W))
    assert codes(faltung.jax.report()) == {"jax"}


@pytest.mark.library_warns
def test_a_fault_in_the_rule_warns_and_leaves_the_layer_to_xla(monkeypatch):
    monkeypatch.setattr(faltung.jax._lowering, "_automatic_shards", lambda axes: axes.renamed)
    with pytest.warns(RuntimeWarning, match="faltung failed: AttributeError"):
        (row,) = compared(jax.jit(lambda: layer(X, W)))
    assert (row.code, row.recipe.startswith("faltung failed")) == ("jax", True)


def test_a_compiled_function_follows_the_switch_and_the_policy():
    compiled = jax.jit(layer)
    compiled(X, W)
    with faltung.jax.enabled():
        compiled(X, W).block_until_ready()
        with faltung.jax.disabled():
            compiled(X, W).block_until_ready()
        with faltung.jax.enabled(solvers="cpu.reference"):
            compiled(X, W).block_until_ready()
        compiled(X, W).block_until_ready()
    compiled(X, W).block_until_ready()
    calls = {row.recipe == "cpu.reference": row.calls for row in faltung.jax.report()}
    assert calls == {False: 2, True: 1}


def test_an_exported_program_needs_no_faltung():
    with faltung.jax.enabled():
        assert "faltung" in jax.jit(layer).lower(X, W).as_text()
        exported = jax.export.export(jax.jit(layer), platforms=["cpu"])(X, W)
    assert "custom_call" not in exported.mlir_module()
    np.testing.assert_array_equal(exported.call(X, W), layer(X, W))


@on_a_gpu
def test_the_highest_precision_keeps_every_bit_of_f32(device):
    # TF32 would round the 1 of each 4097 away.
    x, w = 4097 * whole((2, 16, 16, 64), 0, "f4"), whole((1, 1, 64, 64), 1, "f4")
    forward = jax.jit(lambda x, w: flax_layer(x, w, precision="highest")[0])
    assert codes(compared(forward, x, w)) == {"faltung"}


def test_wait_ends_the_tuning_in_the_background(device):
    x, w = whole((2, 14, 14, 16), 0, "f4"), whole((5, 5, 1, 16), 1, "f4")
    step = jax.jit(functools.partial(flax_layer, groups=16))
    exact = on_the_cpu(step, x, w)
    with faltung.jax.enabled(**{"search": "background"} if device == "cpu" else {}):
        early = jax.block_until_ready(step(x, w))
        assert "still being tuned" in str(faltung.jax.report())
        faltung.jax.wait()
        assert "still being tuned" not in str(faltung.jax.report())
        late = step(x, w)
    jax.tree.map(np.testing.assert_array_equal, (early, late), (exact, exact))


@on_a_gpu
def test_a_gpu_is_tuned_in_xlas_memory_as_the_steps_go_by_and_without_pytorch(device):
    program = """
        import sys, time, faltung.jax, jax, jax.numpy as jnp
        (gpu, *_), x, w = jax.devices(), jnp.ones((32, 64, 64, 64)), jnp.ones((64, 1, 3, 3))
        faltung.jax.enable()
        layer = jax.jit(lambda x, w: jax.lax.conv_general_dilated(
            x, w, (1, 1), "VALID", feature_group_count=64))
        def step():
            assert (jax.device_get(layer(x, w)) == 9).all()
            return "still being tuned" in str(faltung.jax.report())
        assert step()
        deadline = time.time() + 120
        while step():
            assert time.time() < deadline
        step()
        after = gpu.memory_stats()
        # Timing takes a second x and a second y, and gives them back.
        assert after["peak_bytes_in_use"] > 3.5 * x.nbytes, after
        assert after["bytes_in_use"] < 2.5 * x.nbytes, after
        print("torch" in sys.modules, any(row.code == "own" for row in faltung.jax.report()))
    """
    assert run_program(program).split() == ["False", "True"]


@on_a_gpu
def test_each_gpu_runs_its_own_shard(device):
    gpus, split = jax.devices("cuda"), jax.sharding.PartitionSpec
    mesh = jax.sharding.Mesh(gpus, "batch")
    mapped = jax.shard_map(
        layer, mesh=mesh, in_specs=(split("batch"), split()), out_specs=split("batch")
    )
    x = whole((2 * len(gpus), *X.shape[1:]))
    with faltung.jax.enabled(search="estimate"):
        ours = jax.jit(mapped)(x, W).block_until_ready()
    np.testing.assert_array_equal(ours, on_the_cpu(layer, x, W))
    assert [(row.code != "jax", row.calls) for row in faltung.jax.report()] == [(True, len(gpus))]


def test_the_array_functions_take_concrete_arrays_while_jax_traces(device):
    x, w = jnp.asarray(X), jnp.asarray(W)
    ours = jax.jit(lambda scale: scale * faltung.conv(x, w, search="estimate"))(2)
    exact = on_the_cpu(lambda: lax.conv(X, W, (1, 1), "VALID"))
    np.testing.assert_array_equal(ours, 2 * np.asarray(exact))
    assert ours.device == x.device


def test_shard_map_is_served_and_automatic_sharding_is_not():
    program = """
        import faltung.jax, jax, numpy as np
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
        mesh = Mesh(jax.devices("cpu"), "batch")
        x = np.arange(4 * 3 * 300, dtype="f4").reshape(4, 3, 300) % 5
        x, w = jax.device_put(x, NamedSharding(mesh, P("batch"))), np.ones((2, 3, 3), "f4")
        layer = lambda x, w: jax.lax.conv(x, w, (2,), "SAME")
        mapped = jax.shard_map(layer, mesh=mesh, in_specs=(P("batch"), P()), out_specs=P("batch"))
        for each in (layer, mapped):
            step = jax.jit(jax.grad(lambda *a: (each(*a) ** 2).sum(), (0, 1)))
            exact = step(x, w)
            with faltung.jax.enabled():
                jax.tree.map(np.testing.assert_array_equal, step(x, w), exact)
            print(*{row.code for row in faltung.jax.report()})
        try:
            faltung.conv(x, jax.numpy.asarray(w))
        except faltung.ArgumentError as error:
            print("on one device" in str(error))
    """
    printed = run_program(program, JAX_NUM_CPU_DEVICES="2", JAX_PLATFORMS="cpu")
    assert printed.split() == ["jax", "own", "True"]


def test_an_executable_from_jaxs_cache_runs_in_another_process(tmp_path):
    program = """
        import faltung.jax, jax, numpy as np
        faltung.jax.enable()
        hits = []
        jax.monitoring.register_event_listener(lambda name, **_: hits.append("cache_hits" in name))
        y = jax.lax.conv(np.ones((1, 1, 4), "f4"), np.ones((1, 1, 3), "f4"), (1,), "VALID")
        print(y.tolist(), any(hits), len(faltung.jax.report()))
    """
    settings = {
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    printed = [run_program(program, **settings).strip() for _ in range(2)]
    assert printed == ["[[[3.0, 3.0]]] False 1", "[[[3.0, 3.0]]] True 1"]


def test_a_jax_that_does_not_fit_is_left_as_it_was(monkeypatch):
    monkeypatch.setattr(
        faltung.jax._lowering, "installed", faltung.jax._lowering.installed.__wrapped__
    )
    monkeypatch.delattr(jax, "make_user_context")
    with pytest.warns(RuntimeWarning, match="faltung stays off.*make_user_context"):
        faltung.jax.enable()
    assert "faltung" not in jax.jit(layer).lower(X, W).as_text()


def test_faltung_run_turns_it_on():
    program = "import jax; x = jax.numpy.ones((1, 1, 3)); print(jax.lax.conv(x, x, (1,), 'VALID'))"
    program += "; import faltung; print(len(faltung.jax.report()))"
    command = [sys.executable, "-m", "faltung", "run", "-c", program]
    assert subprocess.check_output(command, text=True).split() == ["[[[3.]]]", "1"]


def test_the_flax_example_learns_as_well_with_faltung():
    pytest.importorskip("flax")
    command = [sys.executable, ROOT / "examples/digits_flax.py", "--epochs", "1"]
    printed = subprocess.check_output(command, text=True, env=os.environ | {"JAX_PLATFORMS": "cpu"})
    theirs, ours = map(float, re.findall(r"([\d.]+)%", printed))
    assert ours > 50
    assert ours == pytest.approx(theirs, abs=2)
    assert "cpu.depthwise_weight" in printed


def test_the_declarations_of_xlas_interface_agree_with_its_header():
    source = Path(__file__).with_name("xla_ffi_check.cpp")
    flags = ["-std=c++20", "-fsyntax-only", "-isystem", jax.ffi.include_dir()]
    subprocess.run(["c++", *flags, source], check=True)
