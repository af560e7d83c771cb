"""The forms of padding that frameworks lack, on arrays and in faltung.torch's own functions."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import grad, gradcheck, gradgradcheck
from torch.utils.flop_counter import FlopCounterMode

import faltung
from cases import BOUNDS, assert_within, channels_last
from faltung import _core
from faltung._geometry import make_geometry, output_sizes, with_counts

NUMPY_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}
MODES = ["zeros", *NUMPY_MODES]


def padded(x, pairs, mode):
    if mode == "zeros":
        return F.pad(x, [count for pair in reversed(pairs) for count in pair])
    for axis, pair in enumerate(pairs, 2):
        sources = np.pad(np.arange(x.shape[axis]), pair, NUMPY_MODES[mode])
        x = x.index_select(axis, torch.from_numpy(sources))
    return x


def both_functions(name):
    return pytest.mark.parametrize(
        "function", [getattr(faltung, name), getattr(faltung.torch, name)], ids=["array", "torch"]
    )


@both_functions("conv")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("padding", "stride", "pairs"),
    [
        # On an input of 7x8, a kernel of 4x2 at dilation 1x3 spans 4x4.
        (2, 1, [(2, 2), (2, 2)]),
        ((1, 2), 1, [(1, 1), (2, 2)]),
        ([(0, 3), (2, 1)], 2, [(0, 3), (2, 1)]),
        ("VALID", 1, [(0, 0), (0, 0)]),
        ("Same", 1, [(1, 2), (1, 2)]),
        ("same", 2, [(1, 2), (1, 1)]),
        ("same", 5, [(1, 1), (0, 1)]),
        ("causal", 2, [(3, 0), (3, 0)]),
        (("causal", "same"), 1, [(3, 0), (1, 2)]),
        (["same", (17, 20)], 1, [(1, 2), (17, 20)]),
    ],
    ids=str,
)
def test_forms_of_padding(function, mode, padding, stride, pairs):
    x, w = torch.randn(2, 3, 7, 8).double(), torch.randn(2, 3, 4, 2).double()
    y = function(x, w, stride=stride, padding=padding, dilation=(1, 3), padding_mode=mode.title())
    assert_within(y, F.conv2d(padded(x, pairs, mode), w, stride=stride, dilation=(1, 3)), 1e-12)


@both_functions("conv_transpose")
@pytest.mark.parametrize(("kernel", "stride"), list(itertools.product([1, 2, 5], [1, 2, 3])))
@pytest.mark.parametrize("word", ["same", "causal"])
def test_words_for_a_transposed_convolution(function, word, kernel, stride):
    x, w, bias = (
        torch.randn(1, 2, 6).double(),
        torch.randn(2, 1, kernel).double(),
        torch.ones(1).double(),
    )
    whole = F.pad(F.conv_transpose1d(x, w, stride=stride), (0, stride)) + bias
    cut = max(kernel - stride, 0) // 2 if word == "same" else 0
    y = function(x, w, bias, stride=stride, padding=word)
    assert_within(y, whole[..., cut : cut + 6 * stride], 1e-12)


@pytest.mark.parametrize("mode", NUMPY_MODES)
@pytest.mark.parametrize("name", ["numpy", "torch", "jax.numpy"])
@pytest.mark.parametrize("channels", ["first", "last"])
def test_array_gradients_fold_the_border_back(mode, name, channels):
    xp = pytest.importorskip(name)
    pairs = [(7, 1), (2, 0), (0, 5)]
    x, w = (
        torch.randn(2, 2, 3, 1, 4, requires_grad=True),
        torch.randn(3, 2, 2, 2, 2, requires_grad=True),
    )
    y = F.conv3d(padded(x, pairs, mode), w)
    dy, ddx, ddw = torch.randn_like(y).requires_grad_(), torch.randn_like(x), torch.randn_like(w)
    first = grad(y, (x, w), dy, create_graph=True)
    second = grad(first, (dy, x, w), (ddx, ddw))

    def reform(tensor):
        return tensor.detach().movedim(1, -1) if channels == "last" else tensor.detach()

    arrays = [xp.asarray(reform(tensor).numpy()) for tensor in (x, w, dy, ddx, ddw)]
    keywords = {"padding": pairs, "padding_mode": mode, "channels": channels}
    ours = faltung.conv_backward(*arrays[:3], **keywords)[:2]
    ours += faltung.conv_double_backward(*arrays, **keywords)

    for result, exact in zip(ours, first + second, strict=True):
        assert_within(torch.tensor(result.tolist()), reform(exact), BOUNDS[torch.float32])


def test_a_folded_gradient_goes_to_out_and_accumulates():
    x, w, dy = np.ones((1, 1, 3)), np.ones((1, 1, 1)), np.ones((1, 1, 6))
    dx, dw = np.full((1, 1, 3), 10.0), np.full((1, 1, 1), 10.0)
    keywords = {"padding": [(2, 1)], "padding_mode": "replicate", "out": {"dx": dx, "dw": dw}}
    faltung.conv_backward(x, w, dy, accumulate=True, **keywords)
    assert (dx.tolist(), dw.item()) == ([[[13, 11, 12]]], 16)
    faltung.conv_backward(x, w, dy, **keywords)
    assert (dx.tolist(), dw.item()) == ([[[3, 1, 2]]], 6)


@both_functions("conv")
def test_each_axis_has_its_own_mode(function, device):
    x, w = torch.randn(2, 3, 4, 5, 6).double(), torch.randn(2, 3, 2, 3, 3).double()
    modes = ("replicate", "zeros", "circular")
    wide = x
    for axis, mode in enumerate(modes):
        wide = padded(wide, [(2, 2) if a == axis else (0, 0) for a in range(3)], mode)
    y = function(x.to(device), w.to(device), padding=2, padding_mode=modes)
    assert_within(y.cpu(), F.conv3d(wide, w), 1e-12)


@pytest.mark.parametrize("mode", NUMPY_MODES)
def test_the_operators_of_pytorch_give_the_same_gradients(mode):
    def loss(x, w):
        options = {"padding": [(5, 1), (1, 2)], "padding_mode": (mode, "zeros"), "groups": 2}
        return faltung.torch.conv(x, w, **options).sin().sum()

    x, w, _ = leaves("cpu")
    with FlopCounterMode(display=False):
        theirs = grad(loss(x, w), (x, w))
    torch.testing.assert_close(grad(loss(x, w), (x, w)), theirs)


def test_the_sizes_for_symbols_are_those_of_the_library():
    words = ["same", "causal", (0, 0), (3, 1)]
    for extent, kernel, stride, dilation, padding, transposed in itertools.product(
        range(9), (1, 2, 3), (1, 2, 5), (1, 2), words, (False, True)
    ):
        x, w = (1, 1, extent), (1, 1, kernel)
        geometry = make_geometry(w, stride, [padding], dilation, transposed, 0, 1, "zeros")
        try:
            expected = _core.output_sizes(x, w, geometry.to_core())
        except faltung.ArgumentError:
            continue
        assert output_sizes(x, w, with_counts(geometry, x[2:], w[2:])) == expected, geometry


def test_a_kernel_may_be_larger_than_an_input_that_wraps():
    y = faltung.conv(np.array([[1.0, 2.0]]), np.ones((1, 1, 5)), padding=2, padding_mode="circular")
    assert y.tolist() == [[7, 8]]


def differentiable_cases():
    conv, transpose = faltung.torch.conv, faltung.torch.conv_transpose
    words = {"padding": ("causal", "same"), "stride": (1, 2), "groups": 2}
    return {
        "words": lambda *t: conv(*t, **words),
        "reflect": lambda *t: conv(*t, padding=[(4, 0), 1], padding_mode="reflect", groups=2),
        "mixed": lambda *t: conv(*t, padding=2, padding_mode=("zeros", "circular"), groups=2),
        "transposed": lambda *t: transpose(*t, **words),
    }


def leaves(device, dtype=torch.float64, sizes=(1, 2, 3, 4)):
    shapes = (sizes, (2, 1, 2, 3), (2,))
    return [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("name", differentiable_cases())
def test_torch_functions_are_differentiable_to_third_order(name, device):
    function = differentiable_cases()[name]

    def gradients(*inputs):
        return grad(function(*inputs).sin().sum(), inputs, create_graph=True)

    with faltung.torch.enabled(search="estimate", vendor=False):
        assert gradcheck(function, leaves(device))
        assert gradgradcheck(function, leaves(device), fast_mode=True)
        assert gradgradcheck(gradients, leaves(device), fast_mode=True)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_torch_functions_keep_the_layout(mode, rank):
    x, w = torch.randn(2, 3, *[5] * rank), torch.randn(4, 3, *[3] * rank)
    first, last = (
        faltung.torch.conv(t, w, padding=1, padding_mode=mode) for t in (x, channels_last(x))
    )
    assert first.is_contiguous()
    assert last.movedim(1, -1).is_contiguous()
    assert_within(last, first, BOUNDS[torch.float32])


def test_torch_functions_follow_autocast_and_take_unbatched_and_empty_input(device):
    x, w = torch.randn(3, 9, device=device), torch.randn(4, 3, 3, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        y = faltung.torch.conv(x, w, padding="same")
    assert y.dtype == torch.bfloat16
    exact = F.conv1d(x.bfloat16().double(), w.bfloat16().double(), padding=1)
    assert_within(y, exact, BOUNDS[torch.bfloat16])

    faltung.torch.conv(x.expand(0, 3, 9), w).sum().backward()
    assert torch.equal(w.grad, torch.zeros_like(w))


@pytest.mark.parametrize("name", differentiable_cases())
def test_torch_functions_compile_whole_and_for_any_size(name):
    function = differentiable_cases()[name]
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for sizes in [(2, 2, 6, 7), (3, 2, 8, 10)]:  # The second makes the sizes symbols.
        inputs = leaves("cpu", sizes=sizes)
        ours, theirs = compiled(*inputs), function(*inputs)
        torch.testing.assert_close(ours, theirs, check_stride=True)
        torch.testing.assert_close(grad(ours.sin().sum(), inputs), grad(theirs.sin().sum(), inputs))


@pytest.mark.parametrize("transposed", [False, True])
def test_the_operator_passes_the_checks_of_pytorch(transposed):
    x, w, bias = leaves("cpu")
    x = channels_last(x.detach()).requires_grad_()
    geometry = (
        [1, 2],
        [1, 0, 2, 1],
        [2, 1],
        transposed,
        [0, int(transposed)],
        2,
        [0, 1 - transposed],
    )
    outcomes = torch.library.opcheck(torch.ops.faltung.conv.default, (x, w, bias, *geometry))
    assert set(outcomes.values()) == {"SUCCESS"}
