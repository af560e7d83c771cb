"""The array functions, on each library's arrays."""

import threading
import types

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import faltung
from cases import BOUNDS, Case, assert_within, channels_last, needs_gpu, needs_tracer, random_cases

PLAIN = Case(x=(2, 4, 9, 8), w=(6, 2, 3, 2), stride=(2, 1), padding=(1,), groups=2)
TRANSPOSED = Case(x=(2, 4, 7), w=(4, 3, 3), stride=(2,), transposed=True, output_padding=(1,))
NAMES = ("y", "dx", "dw", "db", "ddy", "second dx", "second dw")


class Library:
    """Carries tensors to one library's arrays on one device, and back."""

    def __init__(self, name, device):
        self.name, self.device = name, device
        self.module = pytest.importorskip(name)
        if name == "jax" and device == "cuda" and self.module.default_backend() != "gpu":
            pytest.skip("JAX lacks its CUDA plug-in")

    def array(self, tensor):
        if self.name == "torch":
            return tensor.to(self.device, copy=True)
        if self.name == "jax":
            return self.module.device_put(tensor.numpy(), self.module.devices(self.device)[0])
        return self.module.array(tensor.numpy())

    def tensor(self, array):
        if self.name == "torch":
            return array.cpu()
        return torch.tensor(array.get() if self.name == "cupy" else np.array(array))


CPU_LIBRARIES = [(name, "cpu") for name in ("numpy", "torch", "jax")]
GPU_LIBRARIES = [pytest.param((name, "cuda"), marks=needs_gpu) for name in ("torch", "cupy", "jax")]


@pytest.fixture(params=CPU_LIBRARIES + GPU_LIBRARIES, ids="-".join)
def library(request):
    return Library(*request.param)


def results(case, a, **more):
    keywords = case.keywords | more
    first = faltung.conv_backward(a["x"], a["w"], a["dy"], **keywords)
    second = faltung.conv_double_backward(*(a[n] for n in a if n != "b"), **keywords)
    if keywords.pop("transposed"):
        y = faltung.conv_transpose(a["x"], a["w"], a["b"], **keywords)
    else:
        del keywords["output_padding"]
        y = faltung.conv(a["x"], a["w"], a["b"], **keywords)
    return dict(zip(NAMES, (y, *first, *second), strict=True))


@pytest.mark.parametrize("case", [PLAIN, TRANSPOSED], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_results_are_right_and_of_the_kind_that_came(case, dtype, library):
    tensors = case.tensors(dtype, "cpu")
    arrays = {name: library.array(tensor) for name, tensor in tensors.items()}
    exact = case.exact_results(tensors)

    for name, result in results(case, arrays).items():
        x = arrays["x"]
        assert (type(result), result.dtype, result.device) == (type(x), x.dtype, x.device)
        assert_within(library.tensor(result), exact[name], BOUNDS[dtype], name)
    for name, array in arrays.items():
        assert torch.equal(library.tensor(array), tensors[name])


@pytest.mark.parametrize("case", random_cases(12, seed=4), ids=str)
@pytest.mark.parametrize("channels", ["first", "last"])
@pytest.mark.parametrize("batched", [True, False], ids=["batched", "unbatched"])
def test_channels_may_come_last_and_the_batch_may_be_left_out(case, channels, batched):
    def reform(name, tensor):
        if channels == "last" and tensor.dim() > 1:
            tensor = tensor.movedim(1, -1).contiguous()
        return tensor[0] if not batched and name[-1] in "xy" else tensor

    tensors = {
        n: t[:1] if n[-1] in "xy" else t for n, t in case.tensors(torch.float64, "cpu").items()
    }
    exact = case.exact_results(tensors)
    arrays = {name: reform(name, tensor).numpy() for name, tensor in tensors.items()}

    for name, result in results(case, arrays, channels=channels, search="estimate").items():
        assert_within(torch.from_numpy(result), reform(name, exact[name]), 1e-12, name)


def test_a_result_has_the_memory_order_of_its_input():
    t = PLAIN.tensors(torch.bfloat16, "cpu")
    t["x"] = channels_last(t["x"])
    ours, exact = results(PLAIN, t), PLAIN.exact_results(t)
    for name in ("y", "dx"):
        assert ours[name].is_contiguous(memory_format=torch.channels_last)
        assert_within(ours[name], exact[name], BOUNDS[torch.bfloat16])
    assert ours["dw"].is_contiguous()


def test_reversed_broadcast_and_read_only_arrays_are_taken_as_they_are():
    x = np.arange(10.0).reshape(1, 1, 10)[..., ::-2]
    w = np.broadcast_to(np.float64(2), (1, 1, 2))
    assert faltung.conv(x, w).tolist() == [[[32, 24, 16, 8]]]


def test_empty_sums_are_zero():
    dx, dw, db = faltung.conv_backward(np.ones((0, 2, 5)), np.ones((3, 2, 2)), np.ones((0, 3, 4)))
    assert (dx.shape, dw.tolist(), db.tolist()) == ((0, 2, 5), [[[0, 0]] * 2] * 3, [0] * 3)
    y = faltung.conv(np.ones((1, 0, 3)), np.ones((2, 0, 2)), np.array([4.0, 5.0]))
    assert y.tolist() == [[[4, 4], [5, 5]]]


@pytest.mark.parametrize("accumulate", [False, True])
def test_out_is_written_in_place(accumulate, library):
    t = PLAIN.tensors(torch.float32, "cpu")
    x, w, dy, total = (library.array(t[name]) for name in ("x", "w", "dy", "ddw"))
    keywords = PLAIN.keywords | {"out": {"dw": total}, "accumulate": accumulate}
    if library.name == "jax":
        with pytest.raises(
            faltung.ArgumentError, match="dw: expected an array that can be written"
        ):
            faltung.conv_backward(x, w, dy, **keywords)
        return

    dx, dw, db = faltung.conv_backward(x, w, dy, **keywords)

    assert (dx, dw is total, db) == (None, True, None)
    exact = PLAIN.exact_results(t)["dw"] + accumulate * t["ddw"]
    assert_within(library.tensor(total), exact, BOUNDS[torch.float32])


def test_out_may_be_part_of_a_larger_array():
    joined = np.zeros((1, 3, 2))
    faltung.conv(np.ones((1, 1, 3)), np.ones((1, 1, 2)), out=joined[:, 1:2])
    assert joined.tolist() == [[[0, 0], [2, 2], [0, 0]]]


def test_autograd_notices_when_out_overwrites_a_saved_tensor():
    leaf, saved = torch.ones(1, 1, 2, requires_grad=True), torch.ones(1, 1, 2)
    loss = (leaf * saved).sum()
    faltung.conv(torch.ones(1, 1, 3), torch.ones(1, 1, 2), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_only_what_is_wanted_is_computed_and_absent_terms_are_zero():
    x, w, dy = np.ones((1, 1, 3)), np.ones((1, 1, 2)), np.ones((1, 1, 2))
    dx, dw, db = faltung.conv_backward(x, w, dy, wanted=["db"])
    assert (dx, dw, db.tolist()) == (None, None, [2])
    ddy, dx, dw = faltung.conv_double_backward(x, w, dy, ddb=np.array([3.0]))
    assert (ddy.tolist(), dx.tolist(), dw.tolist()) == ([[[3, 3]]], [[[0, 0, 0]]], [[[0, 0]]])


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_work_follows_the_stream_of_the_producer(name, gpu):
    library = Library(name, gpu)
    t = PLAIN.tensors(torch.float32, "cpu")
    x, w, b = (library.array(t[n]) for n in ("x", "w", "b"))
    late = x * 0
    keywords = {"stride": (2, 1), "padding": 1, "groups": 2}
    faltung.conv(late, w, b, **keywords)  # Tuning waits for the device, which would hide a race.
    torch.cuda.synchronize()

    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
    external = library.module.cuda.ExternalStream(stream.cuda_stream)
    with torch.cuda.stream(external) if name == "torch" else external:
        late += x
        y = faltung.conv(late, w, b, **keywords)
    torch.cuda.synchronize()

    assert_within(library.tensor(y), PLAIN.exact_results(t)["y"], BOUNDS[torch.float32])


def test_other_threads_run_during_a_call():
    x, w = np.ones((1, 64, 8192)), np.ones((64, 64, 3))
    y = np.zeros((1, 64, 8190))
    keywords = {"out": y, "solvers": "cpu.reference", "search": "estimate"}
    worker = threading.Thread(target=faltung.conv, args=(x, w), kwargs=keywords)
    saw_half_written = False
    worker.start()
    while worker.is_alive():
        saw_half_written |= len(set(y[0, [0, -1], [0, -1]].tolist())) == 2
    assert saw_half_written


class Metres(np.ndarray):
    """As in the libraries for units, whose arrays carry them through arithmetic."""

    def __array_ufunc__(self, *arguments, **keywords):
        return NotImplemented


X, W = np.ones((1, 4, 6, 6), np.float32), np.ones((4, 4, 3, 3), np.float32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"groups": 3}, "groups: expected a divisor of x's 4 channels, got 3"),
        ({"stride": 0}, "stride: expected an integer from 1 to 2.60, got 0"),
        ({"stride": 1.5}, "stride: expected an integer .* got 1.5"),
        ({"dilation": (1, 1, 1)}, "dilation: expected one value, or one for each of 2"),
        ({"dilation": 3}, "w: expected a kernel that spans at most the padded input's 6"),
        ({"padding": 2**63 - 1}, "padding: expected an integer from 0 to 2.60"),
        ({"padding": 2**60}, "padding: expected a value that keeps sizes within 2.60"),
        ({"padding": "full"}, "padding: expected one of the words .* got 'full'"),
        ({"padding": [(1, 2, 3), 0]}, r"padding: expected a \(before, after\) pair"),
        ({"padding_mode": "edge"}, "padding_mode: expected one of .* got 'edge'"),
        ({"channels": "NHWC"}, "channels: expected 'first' or 'last', got 'NHWC'"),
        ({"w": W.astype(np.float64)}, "w: expected dtype f32, as x has, got f64"),
        ({"w": torch.ones(4, 4, 3, 3)}, "w: expected the kind of array that x is, got Tensor"),
        ({"w": None}, "w: expected the kind of array that x is, got NoneType"),
        ({"x": X.tolist()}, "x: expected an array that offers DLPack, .* got list"),
        ({"x": X.astype(np.int32)}, "x: expected f32, f64, bf16 or f16 .* got int32"),
        ({"x": np.ma.masked_equal(X, 1)}, "x: expected an array with nothing masked"),
        ({"w": np.ma.masked_equal(W, 1), "padding_mode": "reflect"}, "w: .* nothing masked"),
        ({"out": np.ma.masked_all((1, 4, 4, 4), "f4")}, "y: expected an array with nothing masked"),
        ({"x": X.view(Metres)}, "x: expected a plain array, got a Metres"),
        ({"solvers": "cpu.gem"}, "solvers: expected patterns that each match a name"),
        ({"x": X[0, 0]}, "x: expected 4 axes, as w has, or one fewer without a batch, got 2"),
        ({"bias": np.ones(3, np.float32)}, r"bias: expected sizes \[4\], got \[3\]"),
        ({"padding": 1}, r"y: expected sizes \[1, 4, 6, 6\], got \[1, 4, 4, 4\]"),
        ({"out": X[..., :4, :4]}, "y: expected an output with memory of its own"),
        ({"out": np.broadcast_to(X[..., :4, :4], (1, 4, 4, 4))}, "y: .* got a read-only one"),
        ({"out": None, "accumulate": True}, "out: expected an array to accumulate y into"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(changes, message):
    out = np.full((1, 4, 4, 4), 7, np.float32)
    with pytest.raises(faltung.ArgumentError, match=message):
        faltung.conv(**{"x": X, "w": W, "out": out} | changes)
    assert (out == 7).all()
    assert (X == 1).all()


def test_mistakes_of_the_other_functions_are_named():
    with pytest.raises(ValueError, match=r"dy: expected sizes \[1, 4, 4, 4\], got \[1, 4, 6, 6\]"):
        faltung.conv_backward(X, W, X)
    with pytest.raises(ValueError, match=r"expected results among .* got 'dbias'"):
        faltung.conv_backward(X, W, X, wanted=["dbias"])
    with pytest.raises(ValueError, match="padding_mode: expected 'zeros' for a transposed"):
        faltung.conv_transpose(X, W, padding_mode="reflect")
    with pytest.raises(ValueError, match=r"w: .* needs no gradient.*faltung.torch.conv"):
        faltung.conv(torch.ones(1, 1, 3), torch.ones(1, 1, 2, requires_grad=True))


@pytest.mark.parametrize("mode", ["zeros", "reflect"])
@pytest.mark.parametrize("kind", [np.ma.MaskedArray, np.matrix, np.memmap])
def test_a_subclass_that_holds_only_values_is_taken(kind, mode):
    x, w = np.arange(8.0).reshape(2, 4), np.ones((1, 2, 3))
    y = faltung.conv(x.view(kind), w, padding=1, padding_mode=mode)
    assert type(y) is np.ndarray
    assert y.tolist() == faltung.conv(x, w, padding=1, padding_mode=mode).tolist()


def with_tangent(function, x):
    with torch.autograd.forward_ad.dual_level():
        return function(torch.autograd.forward_ad.make_dual(x, x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "use",
    [
        lambda f, x: f(torch.masked.masked_tensor(x, x > 0)),
        lambda f, x: f(torch.nested.nested_tensor(list(x))),
        lambda f, x: f(torch.nested.nested_tensor(list(x), layout=torch.jagged)),
        lambda f, x: f(x.to_sparse()),
        lambda f, x: f(x.cfloat().conj()),
        pytest.param(lambda f, x: torch.jit.trace(f, x), marks=needs_tracer),
        lambda f, x: make_fx(f)(x),
        lambda f, x: torch.func.vmap(f)(x),
        with_tangent,
    ],
    ids=["masked", "nested", "jagged", "sparse", "conj", "trace", "make_fx", "vmap", "dual"],
)
def test_a_tensor_that_means_more_than_its_memory_is_refused(use):
    with pytest.raises(faltung.ArgumentError, match="x: expected"):
        use(lambda x: faltung.conv(x, torch.ones(1, 2, 3)), torch.randn(2, 2, 5))


def test_a_lazily_negated_tensor_is_read_and_written_as_such():
    x, out = (torch.full((1, 1, 2), 1j).conj().imag for _ in range(2))
    assert faltung.conv(x, torch.full((1, 1, 1), 2.0), out=out, accumulate=True) is out
    assert out.tolist() == [[[-3, -3]]]


def test_flipped_cupy_arrays_are_taken_as_they_are(gpu):
    library = Library("cupy", gpu)
    t = PLAIN.tensors(torch.float32, "cpu")
    flip = library.module.flip
    arrays = {n: flip(library.array(v.flip(list(range(v.dim()))))) for n, v in t.items()}
    assert min(arrays["x"].strides) < 0
    exact = PLAIN.exact_results(t)
    for name, result in results(PLAIN, arrays).items():
        assert_within(library.tensor(result), exact[name], BOUNDS[torch.float32], name)

    out = flip(library.module.zeros(PLAIN.w, "f4"))
    faltung.conv_backward(arrays["x"], arrays["w"], arrays["dy"], out={"dw": out}, **PLAIN.keywords)
    assert_within(library.tensor(out.copy()), exact["dw"], BOUNDS[torch.float32])


def test_a_problem_that_no_solver_takes_is_told_from_a_bad_argument():
    with pytest.raises(faltung.UnsupportedError, match="no solver can run"):
        faltung.conv(X, W, solvers="cpu.depthwise*")


def test_arrays_on_different_devices_are_refused(gpu):
    with pytest.raises(faltung.ArgumentError, match="w: expected device cuda:0, as x has, got cpu"):
        faltung.conv(torch.ones(1, 1, 3, device=gpu), torch.ones(1, 1, 2))


def test_an_array_that_jax_is_tracing_is_refused():
    jax = pytest.importorskip("jax")
    with pytest.raises(faltung.ArgumentError, match="x: expected a concrete array"):
        jax.jit(faltung.conv)(X, W)


def test_jax_gets_its_results_only_once_they_are_written(monkeypatch):
    jax = pytest.importorskip("jax")
    cpu, put, seen = jax.devices("cpu")[0], jax.device_put, []
    x, w = (put(np.full((1, 1, n), 2, jax.numpy.bfloat16), cpu) for n in (3, 2))
    monkeypatch.setattr(jax, "device_put", lambda a, to: seen.append(a.tolist()) or put(a, to))
    y = faltung.conv(x, w)
    assert (y.dtype, [y.tolist()]) == (x.dtype, seen) == (x.dtype, [[[[8, 8]]]])


class Foreign:
    """An array of which nothing is known but the array API's ways to exchange it."""

    def __init__(self, values):
        self.values = np.from_dlpack(values)
        self.__dlpack__ = self.values.__dlpack__
        self.__dlpack_device__ = self.values.__dlpack_device__

    def __array_namespace__(self):
        return types.SimpleNamespace(from_dlpack=Foreign)


def test_any_array_that_offers_dlpack():
    x, w = Foreign(np.arange(8.0).reshape(1, 1, 8)[..., ::2]), Foreign(np.array([[[10.0, 1]]]))
    assert faltung.conv(x, w, padding=1, padding_mode="circular").values.tolist() == [
        [[60, 2, 24, 46, 60]]
    ]
    out = Foreign(np.zeros((1, 1, 3)))
    assert faltung.conv(x, w, out=out) is out
    assert out.values.tolist() == [[[2, 24, 46]]]
    with pytest.raises(faltung.ArgumentError, match="y: expected an array that can be written"):
        faltung.conv(x, w, out=Foreign(np.broadcast_to(np.zeros(3), (1, 1, 3))))


class ForeignOnGpu:
    """Its library has the array API, and keeps its values in PyTorch's tensors."""

    def __init__(self, values):
        self.values, self.dtype, self.device = values, values.dtype, values.device
        self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__

    def __array_namespace__(self):
        return types.SimpleNamespace(
            float32=torch.float32,
            empty=lambda shape, **where: ForeignOnGpu(torch.empty(shape, **where)),
        )


def test_any_array_on_a_gpu_that_offers_dlpack_and_the_array_api(gpu):
    x, w = (ForeignOnGpu(torch.tensor([[v]], device=gpu)) for v in ([0.0, 2, 4, 6], [10.0, 1]))
    y = faltung.conv(x, w, padding=1, padding_mode="circular")
    assert y.values.tolist() == [[[60, 2, 24, 46, 60]]]
    with pytest.raises(faltung.ArgumentError, match="y: expected an array that is known to be"):
        faltung.conv(x, w, padding=1, out=y)


def test_an_array_on_a_gpu_without_the_array_api_is_refused():
    x = types.SimpleNamespace(__dlpack__=None, __dlpack_device__=lambda: (2, 0))
    with pytest.raises(faltung.ArgumentError, match=r"x: expected .* the array API"):
        faltung.conv(x, x)


def test_a_repeated_call_is_prepared_once_and_checked_every_time(monkeypatch):
    made, make = [], faltung._core.Call
    monkeypatch.setattr(faltung._core, "Call", lambda *a: made.append(a) or make(*a))
    monkeypatch.setattr(faltung._array_call, "_cache", faltung._core.CallCache())
    x, w = np.ones((1, 1, 4)), np.full((1, 1, 1), 2.0)
    for scale in (1, 2, 3):
        y = faltung.conv(scale * x, w, stride=[np.int64(1)], out=np.empty_like(x))
        assert (y == 2 * scale).all()
    assert len(made) == 1
    with pytest.raises(faltung.ArgumentError, match="overlaps x"):
        faltung.conv(x, w, stride=[np.int64(1)], out=x)

    faltung.conv(x, w, stride=1, vendor=True)
    for equal_but_wrong in ({"stride": 1.0, "vendor": True}, {"stride": 1, "vendor": 1}):
        with pytest.raises(faltung.ArgumentError):
            faltung.conv(x, w, **equal_but_wrong)
