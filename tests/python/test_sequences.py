"""Histories and segments, on arrays and in faltung.torch.conv, against PyTorch on each sequence."""

import itertools
import random
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import func

import faltung
from cases import BOUNDS, assert_within, channels_last

LIBRARIES = pytest.mark.parametrize("library", [faltung, faltung.torch], ids=["arrays", "torch"])


def random_layer(seed, device, dtype=torch.float64):
    """x has 24 positions on its first spatial axis, which every stride here divides."""
    draw = random.Random(seed)
    rank, groups = draw.choice([(1, 6), (1, 6), (1, 1), (2, 2), (3, 1), (3, 6)])
    kernel = [draw.choice([2, 4, 7]), *[3] * (rank - 1)]
    plain = seed % 2 == 0
    options = {
        "stride": [1 if plain else draw.choice([2, 3]), *[1] * (rank - 1)],
        "dilation": [1 if plain else draw.choice([1, 2]), *[1] * (rank - 1)],
        "padding": ["causal", *[1] * (rank - 1)],
        "groups": groups,
        "activation": draw.choice([None, "silu"]),
    }
    x = torch.randn(2, 6, 24, *[4] * (rank - 1), device=device, dtype=dtype)
    w = torch.randn(6, 6 // groups, *kernel, device=device, dtype=dtype)
    bias = torch.randn(6, device=device, dtype=dtype)
    return channels_last(x) if seed % 3 == 0 else x, w, bias, options


def history_for(x, w, options, rows):
    length = options["dilation"][0] * (w.shape[2] - 1)
    return torch.randn(rows, x.shape[1], length, *x.shape[3:], device=x.device, dtype=x.dtype)


def plain(x, w, bias, history, options):
    """y and the next history, in fp64 and PyTorch's own operators."""
    joined, w, bias = torch.cat([history, x], 2).double(), w.double(), bias.double()
    convolve = (F.conv1d, F.conv2d, F.conv3d)[x.dim() - 3]
    settings = (
        options["stride"],
        [0, *options["padding"][1:]],
        options["dilation"],
        options["groups"],
    )
    y = convolve(joined, w, bias, *settings) if x.shape[2] else x.double()
    return F.silu(y) if options["activation"] else y, joined[:, :, x.shape[2] :]


def plain_packed(x, w, bias, history, offsets, options):
    pieces = [x[:, :, a:b] for a, b in itertools.pairwise(offsets)]
    pairs = [
        plain(piece, w, bias, row[None], options)
        for piece, row in zip(pieces, history, strict=True)
    ]
    return torch.cat([y for y, _ in pairs], 2), torch.cat([ends for _, ends in pairs])


@LIBRARIES
def test_pieces_of_any_length_give_what_one_call_gives(library, device):
    for seed, dtype in zip(range(8), itertools.cycle(BOUNDS)):
        x, w, bias, options = random_layer(seed, device, dtype)
        stride = options["stride"][0]
        history, results = None, []
        for piece in x.split([stride, 0, 2 * stride, 24 - 3 * stride], 2):
            y, history = library.conv(
                piece, w, bias, history=history, return_history=True, **options
            )
            results.append(y)
        exact, ends = plain(x, w, bias, torch.zeros_like(history), options)
        assert_within(torch.cat(results, 2), exact, BOUNDS[dtype], f"{options}")
        assert torch.equal(history.double(), ends)


@LIBRARIES
def test_the_first_position_may_stand_in_for_the_history(library, device):
    x, w = torch.randn(1, 2, 5, 4, 4, device=device), torch.randn(3, 2, 3, 3, 3, device=device)
    options = {"padding": ["causal", 1, 1], "padding_mode": ["replicate", "reflect", "zeros"]}
    history, results = None, []
    for piece in x.split([0, 1, 0, 4], 2):
        y, history = library.conv(piece, w, history=history, return_history=True, **options)
        results.append(y)
    torch.testing.assert_close(torch.cat(results, 2), library.conv(x, w, **options))


@LIBRARIES
def test_segments_are_convolved_apart_and_no_nan_crosses_one(library, device):
    offsets = [0, 0, 6, 12, 12, 24, 24]
    for seed in range(6):
        x, w, bias, options = random_layer(seed, device)
        x, history = x[:1].clone(), history_for(x, w, options, 6)
        x[:, :, 11] = history[0] = torch.nan
        segments = torch.tensor(offsets, dtype=torch.int32, device=device)
        for given in (history, None):
            results = library.conv(
                x, w, bias, segments=segments, history=given, return_history=True, **options
            )
            rows = torch.zeros_like(history) if given is None else history
            torch.testing.assert_close(
                results, plain_packed(x, w, bias, rows, offsets, options), equal_nan=True
            )


def test_gradients_flow_through_histories_and_stay_in_their_segments(device):
    offsets = [0, 6, 6, 24]
    for seed, packed in itertools.product(range(6), (False, True)):
        x, w, bias, options = random_layer(seed, device)
        tensors = [x[:1] if packed else x, w, bias, history_for(x, w, options, 3 if packed else 2)]
        tensors = [each.detach().requires_grad_() for each in tensors]
        segments = offsets if packed else None
        ours = faltung.torch.conv(
            *tensors[:3], history=tensors[3], segments=segments, return_history=True, **options
        )
        exact = plain_packed(*tensors, offsets, options) if packed else plain(*tensors, options)
        arriving = [torch.randn_like(each) for each in exact]
        gradients = [
            torch.autograd.grad(each, tensors, arriving, retain_graph=True)
            for each in (ours, exact)
        ]
        torch.testing.assert_close(*gradients)
        if packed:
            arriving[0][:, :, -1] = torch.nan
            dx, dhistory = torch.autograd.grad(ours, [tensors[0], tensors[3]], arriving)
            assert dx[:, :, :6].isfinite().all()
            assert dhistory[:2].isfinite().all()


def test_the_array_function_gives_the_same_gradients(device):
    offsets = [0, 6, 6, 24]
    for seed, packed in itertools.product(range(4), (False, True)):
        x, w, bias, options = random_layer(seed, device)
        x, history = x[:1] if packed else x, history_for(x, w, options, 3 if packed else 2)
        options["activation"] = "silu" if seed < 2 else None
        for given in (history, None):
            rows = torch.zeros_like(history) if given is None else history
            tensors = [each.detach().requires_grad_() for each in (x, w, bias, rows)]
            y, _ = plain_packed(*tensors, offsets, options) if packed else plain(*tensors, options)
            dy = torch.randn_like(y)
            sequence = {"history": given, "segments": offsets if packed else None}
            ours = faltung.conv_backward(
                x, w, dy, bias=bias, search="estimate", **sequence, **options
            )
            exact = torch.autograd.grad(y, tensors, dy)
            torch.testing.assert_close(ours, exact[: 3 if given is None else 4])


def test_the_array_function_needs_the_bias_for_its_gradient_through_an_activation():
    x, w, dy = np.array([[-3.0], [1], [2]]), np.ones((1, 2, 1)), np.array([[1.0], [10], [100]])
    options = {"padding": "causal", "channels": "last", "activation": "relu"}
    dx, dw, db, dhistory = faltung.conv_backward(x, w, dy, history=np.array([[4.0]]), **options)
    assert (dx.ravel().tolist(), dw.ravel().tolist()) == ([1, 100, 100], [104, 197])
    assert (db, dhistory.tolist()) == (None, [[1]])
    with pytest.raises(faltung.ArgumentError, match="bias: expected"):
        faltung.conv_backward(x, w, dy, wanted=["db"], **options)
    with pytest.raises(faltung.ArgumentError, match="dhistory"):
        faltung.conv_backward(x, w, dy, wanted=["dx", "dhistory"], **options)


def gradients_by_each_route(layer, x, w, dy):
    """dx and dw, from plain autograd, with a graph of their own, and from torch.func."""
    leaves = [each.detach().requires_grad_() for each in (x, w)]
    for create_graph in (False, True):
        yield torch.autograd.grad(layer(*leaves), leaves, dy, create_graph=create_graph)
    pull_back = func.vjp(layer, x, w)[1]
    yield pull_back(dy)
    yield tuple(each[0] for each in func.vmap(pull_back)(dy[None]))


@pytest.mark.parametrize("groups", [1, 2])
def test_what_is_not_finite_reaches_only_the_gradients_of_its_own_windows(groups, device):
    """The last position of a segment meets only the last tap, in x's gradient as in w's."""

    def layer(x, w):
        return faltung.torch.conv(x, w, padding="causal", groups=groups, segments=[0, 4, 9])

    def apart(x, w):
        pieces = [F.conv1d(F.pad(each, (2, 0)), w, groups=groups) for each in x.split([4, 5], 2)]
        return torch.cat(pieces, 2)

    for spoiled, place in [(0, (0, 1, 3)), (1, (1, 0, 0))]:
        x, w, dy = (torch.rand(s).double() + 1 for s in [(1, 2, 9), (2, 2 // groups, 3), (1, 2, 9)])
        (x, w)[spoiled][place] = torch.inf
        exact = func.vjp(apart, x, w)[1](dy)
        assert not any(each.isnan().any() for each in exact)
        with faltung.torch.enabled(search="estimate"):
            for ours in gradients_by_each_route(layer, *(t.to(device) for t in (x, w, dy))):
                torch.testing.assert_close(ours, exact, check_device=False)


@pytest.mark.parametrize("segments", [None, [0, 2, 2, 7]], ids=["rows", "packed"])
@pytest.mark.parametrize("stride", [1, 2])
def test_it_is_differentiable_to_any_order_in_both_modes(segments, stride, device):
    def layer(x, w, bias, history):
        return faltung.torch.conv(
            x,
            w,
            bias,
            padding="causal",
            stride=stride,
            groups=2,
            activation="silu",
            history=history,
            segments=segments,
            return_history=True,
        )

    sizes = [(1, 2, 7), (2, 1, 3), (2,), (3 if segments else 1, 2, 2)]
    inputs = [torch.randn(s, device=device, dtype=torch.float64, requires_grad=True) for s in sizes]
    with faltung.torch.enabled(search="estimate"):
        assert torch.autograd.gradcheck(
            layer, inputs, check_forward_ad=True, check_batched_grad=True
        )
        assert torch.autograd.gradgradcheck(layer, inputs, fast_mode=True, check_fwd_over_rev=True)
        torch.testing.assert_close(func.jacrev(layer, 3)(*inputs), func.jacfwd(layer, 3)(*inputs))

        def loss(*inputs):
            return layer(*inputs)[0].square().sum()

        every = (0, 1, 2, 3)
        torch.testing.assert_close(
            func.hessian(loss, every)(*inputs), func.jacrev(func.grad(loss, every), every)(*inputs)
        )


def test_vmap_takes_offsets_of_its_own_for_each_sample(device):
    def loss(x, w, segments):
        return faltung.torch.conv(x, w, padding="causal", segments=segments).square().sum()

    x, w = (torch.randn(s, device=device, dtype=torch.float64) for s in [(2, 3, 7), (2, 3, 3)])
    offsets = torch.tensor([[0, 2, 7], [0, 6, 7]], device=device).int()
    gradients = func.grad(loss, (0, 1))
    mapped = func.vmap(gradients, (0, None, 0))(x, w, offsets)
    for i in range(2):
        torch.testing.assert_close([each[i] for each in mapped], gradients(x[i], w, offsets[i]))


def test_a_filters_backward_is_one_pass_that_keeps_only_x(device):
    x = torch.randn(2, 50, 40, device=device, requires_grad=True)
    w = torch.randn(32, 1, 4, device=device, requires_grad=True)
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with faltung.torch.enabled(solvers="*.causal", search="estimate"), hooks:
        view = x[:, :, 8:].transpose(1, 2)
        y = faltung.torch.conv(view, w, padding="causal", groups=32, activation="silu")
        y.backward(torch.ones_like(y))
        rows = faltung.torch.report()
    assert [row.problem.split()[0] for row in rows] == ["forward", "backward"]
    assert all(row.recipe.startswith(f"{device}.causal") for row in rows)
    assert str(rows).count("kernel=4") == 1  # Both passes print as one layer.
    assert [each.data_ptr() for each in saved] == [view.data_ptr(), w.data_ptr()]


def test_a_history_is_read_where_it_lies():
    """With too little workspace for a joined copy, a tuned kernel still takes it."""
    x, w = torch.randn(1, 16, 40, 16, 16), torch.randn(16, 16, 3, 3, 3)
    history = torch.randn(1, 16, 2, 16, 16)
    with faltung.torch.enabled(max_workspace=x.nbytes // 4, search="estimate"):
        y = faltung.torch.conv(x, w, padding=["causal", 1, 1], history=history)
        assert faltung.torch.report()[0].recipe.startswith("history(cpu.gemm")
    assert_within(
        y, F.conv3d(torch.cat([history, x], 2).double(), w.double(), padding=[0, 1, 1]), 1e-5, "y"
    )


def test_a_streamed_video_stack_equals_one_call_in_memory_that_does_not_grow():
    draw = np.random.default_rng(0)
    weights = [draw.standard_normal((4, 4, 3, 3, 3), np.float32) / 10 for _ in range(3)]
    video = draw.standard_normal((4, 96, 12, 12), np.float32)
    options = {"padding": ["causal", 1, 1], "activation": "silu", "search": "estimate"}
    whole = video
    for w in weights:
        whole = faltung.conv(whole, w, **options)

    def peak_of_streaming(frames):
        histories = [None] * len(weights)
        tracemalloc.start()
        for start in range(0, frames, 4):
            y = video[:, start : start + 4]
            for i, w in enumerate(weights):
                y, histories[i] = faltung.conv(
                    y, w, history=histories[i], return_history=True, **options
                )
            assert np.allclose(y, whole[:, start : start + 4], atol=1e-5)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    peak_of_streaming(12)
    assert peak_of_streaming(96) < 1.2 * peak_of_streaming(12) < video.nbytes


def test_numpy_channels_last_without_a_batch():
    x, w = np.arange(1.0, 6).reshape(5, 1), np.ones((1, 3, 1))
    options = {"padding": "causal", "channels": "last", "return_history": True}
    y, history = faltung.conv(x, w, history=np.array([[10.0], [20.0]]), **options)
    assert (y.ravel().tolist(), history.tolist()) == ([31, 23, 6, 9, 12], [[4], [5]])
    y, history = faltung.conv(x, w, segments=np.array([0, 1, 5]), **options)
    assert (y.ravel().tolist(), history.tolist()) == ([1, 2, 5, 9, 12], [[[0], [1]], [[4], [5]]])


class Streaming(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.randn(4, 1, 3))

    def forward(self, x, history, segments):
        return faltung.torch.conv(
            x,
            self.w,
            padding="causal",
            groups=4,
            activation="silu",
            history=history,
            segments=segments,
            return_history=True,
        )


def streaming_inputs(length, offsets, device="cpu"):
    x, history = (
        torch.randn(1, 4, length, device=device),
        torch.randn(len(offsets) - 1, 4, 2, device=device),
    )
    return x, history, torch.tensor(offsets, dtype=torch.int32, device=device)


def test_compilers_and_exporters_read_the_offsets_at_run_time():
    model, first = Streaming(), streaming_inputs(9, [0, 4, 9])
    length = {2: torch.export.Dim.DYNAMIC}
    programs = [
        torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True),
        torch.export.export(model, first, dynamic_shapes=(length, None, None)).module(),
        torch.fx.symbolic_trace(model),
    ]
    for inputs in (first, streaming_inputs(12, [0, 11, 12])):
        results = [program(*inputs) for program in (model, *programs)]
        for each in results[1:]:
            torch.testing.assert_close(each, results[0])
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), model.w) for y, _ in results[:2]))
    with pytest.raises(faltung.ArgumentError, match="segments: expected offsets from 0"):
        programs[0](*streaming_inputs(12, [0, 11, 13]))


def test_a_list_of_offsets_may_follow_a_dynamic_length():
    def layer(x):
        return faltung.torch.conv(x, w, padding="causal", segments=[0, 3, x.shape[2]])

    w, compiled = torch.randn(2, 2, 3), torch.compile(layer, backend="aot_eager", dynamic=True)
    compiled(torch.randn(1, 2, 9))
    x = torch.randn(1, 2, 12)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(compiled(x), layer(x))


def test_tensors_without_values_get_their_sizes():
    x, w = torch.empty(1, 2, 9, device="meta"), torch.empty(4, 2, 3, device="meta")
    y, ends = faltung.torch.conv(x, w, padding="causal", segments=[0, 3, 3, 9], return_history=True)
    assert (y.shape, ends.shape) == ((1, 4, 9), (3, 2, 2))


def test_bad_offsets_that_the_host_cannot_see_reach_no_memory_outside(device):
    model = Streaming().to(device)
    if device == "cpu":
        model = torch.export.export(model, streaming_inputs(9, [0, 3, 4, 9])).module()
    for offsets in ([5, -7, 2**31 - 1, 3], [0, 8, 2, 9], [-(2**31), 0, 0, 99]):
        y, history = model(*streaming_inputs(9, offsets, device))
        assert y.isfinite().all()
        assert history.isfinite().all()


@LIBRARIES
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"history": torch.ones(1, 2, 3)}, r"history: expected sizes \[1, 2, 2\], got \[1, 2, 3\]"),
        ({"history": [1, 2]}, "history: expected .*got list"),
        ({"history": torch.ones(1, 2, 2).double()}, "history: expected"),
        ({"history": torch.ones(1, 2, 2), "padding": 1}, "history: expected .*causal"),
        ({"return_history": True, "padding": "same"}, "history: expected .*causal"),
        ({"return_history": True, "padding_mode": "circular"}, "padding_mode: expected"),
        ({"segments": [0, 6], "padding": 0}, "segments: expected .*causal"),
        ({"segments": [0, 6], "padding_mode": "replicate"}, "padding_mode: expected"),
        ({"segments": [0, 2, 6], "history": torch.ones(1, 2, 2)}, r"history: expected sizes \[2,"),
        ({"segments": [0, 5]}, "segments: expected offsets from 0 to x's length, 6, got 0 to 5"),
        ({"segments": torch.tensor([1, 6]).int()}, "segments: expected offsets from 0"),
        ({"segments": torch.tensor([0, 4, 3, 6]).int()}, "never fall, got 3 after 4"),
        ({"segments": torch.tensor([0, 2**32 + 6])}, "segments: expected offsets from 0"),
        ({"segments": [0]}, "segments: expected at least two offsets"),
        ({"segments": [0, 1.5, 6]}, "segments: expected a row of integers"),
        ({"segments": torch.tensor([0.0, 6])}, "segments: expected"),
    ],
)
def test_bad_input_is_named(library, options, message):
    with pytest.raises(faltung.ArgumentError, match=message):
        library.conv(torch.ones(1, 2, 6), torch.ones(2, 2, 3), **{"padding": "causal"} | options)


@LIBRARIES
def test_segments_need_a_batch_of_one(library):
    with pytest.raises(faltung.ArgumentError, match="segments: expected x at batch 1"):
        library.conv(torch.ones(2, 2, 6), torch.ones(2, 2, 3), padding="causal", segments=[0, 6])
