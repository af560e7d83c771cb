"""The drop-in for Paddle, held against Paddle's own kernels."""

import functools
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import faltung

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def off_afterwards():
    yield
    faltung.paddle.disable()


def whole(shape, seed=0, dtype="float64"):
    """Sums of whole numbers are exact in any order."""
    values = np.random.default_rng(seed).integers(-3, 4, shape)
    return paddle.to_tensor(values, dtype, stop_gradient=False)


def derivatives(convolve, x, w, order):
    y = convolve(x, w)
    first = paddle.grad((y * y).sum(), [x, w], create_graph=order > 1)
    second = paddle.grad(sum((g * g).sum() for g in first), [x, w]) if order > 1 else []
    return [each.numpy() for each in (y, *first, *second)]


def assert_same(ours, exact):
    for one, other in zip(ours, exact, strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


def codes():
    return {row.code for row in faltung.paddle.report()}


def drawn_call(seed):
    """With the highest derivative that Paddle has for it."""
    draw = random.Random(seed)
    rank, transposed, last = draw.choice([1, 2, 2, 3]), draw.random() < 0.4, draw.random() < 0.5

    def per_axis(*values):
        return [draw.choice(values) for _ in range(rank)]

    groups, c, k = draw.randint(1, 3), draw.randint(1, 3), draw.randint(1, 3)
    pairs = [count for _ in "ab" for count in per_axis(0, 1, 2)]
    space = "DHW"[3 - rank :] if rank > 1 else "L"
    options = {
        "stride": per_axis(1, 2, 3),
        "padding": draw.choice(["SAME", "VALID", per_axis(0, 1, 2), pairs]),
        "dilation": per_axis(1, 1, 2) if c > 1 else 1,
        "groups": groups,
        "data_format": f"N{space}C" if last else f"NC{space}",
    }
    if transposed and isinstance(options["padding"], list):
        options["output_padding"] = [draw.randrange(each) for each in options["stride"]]
    extents = per_axis(7, 8, 9)
    x = whole([2, *extents, groups * c] if last else [2, groups * c, *extents], seed)
    w = whole(
        [groups * c, k, *per_axis(1, 2, 3)] if transposed else [groups * k, c, *per_axis(1, 2, 3)]
    )
    convolve = functools.partial(getattr(F, f"conv{rank}d{'_transpose' * transposed}"), **options)
    is_depthwise = c == 1 and groups > 1 and rank < 3
    return convolve, x, w, 1 if transposed or is_depthwise else 2


@pytest.mark.parametrize("seed", range(150))
def test_values_gradients_and_second_gradients(seed):
    call = drawn_call(seed)
    exact = derivatives(*call)
    with faltung.paddle.enabled(search="estimate"):
        assert_same(derivatives(*call), exact)
    assert codes() == {"own"}


def test_a_depthwise_layer_gains_its_second_gradients():
    x, w = whole([2, 3, 7, 8]), whole([3, 1, 3, 2], 1)
    depthwise = functools.partial(F.conv2d, stride=2, padding=1, groups=3)
    diagonal = paddle.eye(3, dtype=w.dtype).reshape([3, 3, 1, 1])
    exact = derivatives(lambda x, w: F.conv2d(x, w * diagonal, stride=2, padding=1), x, w, 2)
    with faltung.paddle.enabled():
        assert_same(derivatives(depthwise, x, w, 2), exact)
    with pytest.raises(RuntimeError, match="depthwise_conv2d_double_grad"):
        derivatives(depthwise, x, w, 2)


@pytest.mark.parametrize("penalised", [(0, 1), (0,), (1,)])
def test_a_transposed_layer_gains_its_second_gradients(penalised):
    def second(convolve):
        x, w = whole([2, 3, 7, 8]), whole([3, 2, 3, 3], 1)
        first = paddle.grad((convolve(x, w) ** 2).sum(), [x, w], create_graph=True)
        return [
            g.numpy() for g in paddle.grad(sum((first[i] ** 2).sum() for i in penalised), [x, w])
        ]

    exact = second(lambda x, w: F.conv2d(x, w.flip([2, 3]).transpose([1, 0, 2, 3]), padding=2))
    with faltung.paddle.enabled():
        assert_same(second(F.conv2d_transpose), exact)


def test_a_static_graph_follows_the_switch():
    layer, x = paddle.nn.Conv2D(3, 4, 3), whole([2, 3, 7, 8], dtype="float32")
    layer.weight.set_value(whole(layer.weight.shape, 1, "float32"))
    exact = derivatives(lambda x, _: layer(x), x, layer.weight, 1)
    with faltung.paddle.enabled():
        static = paddle.jit.to_static(layer, full_graph=True)
        assert_same(derivatives(lambda x, _: static(x), x, layer.weight, 1), exact)
    assert_same(derivatives(lambda x, _: static(x), x, layer.weight, 1), exact)
    rows = [(row.problem.split()[0], row.calls) for row in faltung.paddle.report()]
    assert rows == [("forward", 1), ("data", 1), ("weight", 1)]


def test_views_and_a_frozen_filter():
    x, w = whole([2, 8, 3, 15]), whole([4, 3, 3, 3], 1).detach()

    def gradient():
        return paddle.grad((F.conv2d(x.transpose([0, 2, 1, 3])[..., 1::2], w) ** 2).sum(), x)[0]

    exact = gradient().numpy()
    with faltung.paddle.enabled():
        assert_same([gradient().numpy()], [exact])
    assert [row.problem.split()[0] for row in faltung.paddle.report()] == ["forward", "data"]


def test_what_faltung_declines_goes_to_paddle():
    x, w = whole([2, 3, 7, 8]), whole([4, 3, 3, 3], 1)
    exact = derivatives(F.conv2d, x, w, 1)
    with faltung.paddle.enabled(solvers="cpu.depthwise"):
        assert_same(derivatives(F.conv2d, x, w, 1), exact)
        assert F.conv2d(x[:0], w).shape == [0, 4, 5, 6]
        with pytest.raises(ValueError, match="channels"):
            F.conv2d(x[:, :2], w)
    assert codes() == {"paddle"}
    assert "the policy allows only" in " ".join(str(faltung.paddle.report()).split())


@pytest.mark.parametrize(
    ("flag", "search"), [("DETERMINISTIC", None), ("EXHAUSTIVE", "exhaustive")]
)
def test_paddles_flags_count_from_when_they_are_set(flag, search, monkeypatch, cache_folder):
    """A build for the CPU has neither flag, so one without effect there stands in."""
    stand_in = "FLAGS_use_stream_safe_cuda_allocator"
    monkeypatch.setattr(faltung.paddle._switch, flag, stand_in)
    channels = len(flag)

    def searched(extent):
        F.conv1d(whole([1, channels, extent]), whole([2, channels, 3]))
        texts = (path.read_text() for path in cache_folder.glob("tuning/*/*"))
        stored = [text for text in texts if f"c={channels} k=2 in={extent} " in text]
        return stored[0].split("search")[1].split()[0] if stored else None

    faltung.paddle.enable()
    paddle.set_flags({stand_in: False})
    assert searched(30) == "measure"
    paddle.set_flags({stand_in: True})
    assert searched(300) == search


def test_the_array_functions_take_paddles_tensors():
    x, w = whole([2, 3, 7, 8]), whole([4, 3, 3, 3], 1)
    y = faltung.conv(x.detach(), w.detach())
    assert isinstance(y, paddle.Tensor)
    assert_same([y.numpy()], [F.conv2d(x, w).numpy()])
    with pytest.raises(faltung.ArgumentError, match="x: expected an array that NumPy can take"):
        faltung.conv(x, w)


def test_a_release_that_does_not_fit_gets_a_clear_error(monkeypatch, tmp_path):
    source = tmp_path / "it's other.cpp"
    source.write_text("int kernel = phi::ConvKernel;")
    monkeypatch.setattr(faltung.paddle._library, "SOURCE", source)
    with pytest.raises(faltung.UnsupportedError, match=r"does not fit Paddle 3\..*phi"):
        faltung.paddle._library.library.__wrapped__()
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(faltung.UnsupportedError, match=r"needs a C\+\+ compiler"):
        faltung.paddle._library.library.__wrapped__()


def test_faltung_run_turns_it_on_from_the_cache_and_on_two_threads():
    faltung.paddle.enable()
    program = """if True:
        import paddle
        y = paddle.nn.functional.conv1d(paddle.ones([8, 32, 4096]), paddle.ones([32, 32, 3]))
        import faltung
        print(faltung.paddle.report()[0].code, *set(y.numpy().flat))
    """
    command = [sys.executable, "-m", "faltung", "run", "-c", program]
    environment = os.environ | {"CXX": "no-such-compiler", "OMP_NUM_THREADS": "2"}
    assert subprocess.check_output(command, env=environment, text=True).split() == ["own", "96.0"]


def test_the_manuals_sample_runs():
    page = (ROOT / "docs/paddle.md").read_text()
    (sample,) = re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    assert " own " in subprocess.check_output([sys.executable, "-c", sample], text=True)


def test_the_example_learns_as_well_with_faltung():
    command = [sys.executable, ROOT / "examples/digits_paddle.py", "--epochs", "2"]
    theirs, ours = map(float, re.findall(r"([\d.]+)%", subprocess.check_output(command, text=True)))
    assert ours > 90
    assert ours == pytest.approx(theirs, abs=2)
