"""The `activation` and `residual` of the array functions and of faltung.torch.conv."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.utils.flop_counter import FlopCounterMode

import faltung
from cases import BOUNDS, assert_within, channels_last, random_cases

ACTIVATIONS = {
    None: lambda z: z,
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky_relu": F.leaky_relu,
    ("leaky_relu", -0.5): lambda z: F.leaky_relu(z, -0.5),
    "silu": F.silu,
    "gelu": F.gelu,
    "hardswish": F.hardswish,
}


@pytest.mark.parametrize("library", [faltung, faltung.torch], ids=["arrays", "torch"])
def test_random_layers(library, device):
    for i, (activation, case) in enumerate(zip(itertools.cycle(ACTIVATIONS), random_cases(16, 5))):
        dtype = list(BOUNDS)[i // 4]
        t = case.tensors(dtype, device, last=i % 2 == 1)
        residual = [t["dy"], channels_last(t["dy"]), t["dy"][:1].expand_as(t["dy"])][i % 3]
        keywords = case.keywords
        convolve = library.conv_transpose if keywords.pop("transposed") else library.conv
        if not case.transposed:
            del keywords["output_padding"]
        y = convolve(t["x"], t["w"], t["b"], activation=activation, residual=residual, **keywords)
        exact = case.exact_results(t)["y"] + residual.cpu().double()
        assert_within(y, ACTIVATIONS[activation](exact), BOUNDS[dtype], f"{case} {activation}")


def test_numpy_channels_last_without_a_batch():
    x, w, residual = np.ones((5, 2)), np.ones((3, 2, 2)), np.arange(-8.0, 4).reshape(4, 3)
    y = faltung.conv(x, w, channels="last", activation="ReLU6", residual=residual)
    np.testing.assert_array_equal(y, np.clip(residual + 4, 0, 6))


def tensors(device):
    sizes = [(2, 3, 6), (4, 3, 3), (4,), (2, 4, 4)]
    return [torch.randn(s, device=device, dtype=torch.float64, requires_grad=True) for s in sizes]


@pytest.mark.parametrize("activation", [None, "relu", ("leaky_relu", -0.5), "gelu"], ids=str)
def test_it_is_differentiable_to_any_order_in_both_modes(activation, device):
    def layer(x, w, bias, residual):
        return faltung.torch.conv(x, w, bias, activation=activation, residual=residual)

    def gradient(*inputs):
        return torch.autograd.grad(layer(*inputs).pow(3).sum(), inputs, create_graph=True)

    with faltung.torch.enabled(search="estimate"):
        inputs = tensors(device)
        layer(*inputs)
        assert "residual" in faltung.torch.report()[0].problem
        assert torch.autograd.gradcheck(
            layer, inputs, check_forward_ad=True, check_batched_grad=True
        )
        assert torch.autograd.gradgradcheck(gradient, inputs, fast_mode=True)


def test_transforms_compilers_and_exporters_take_it(device):
    class Layer(torch.nn.Module):
        def forward(self, x, w, bias, residual):
            return faltung.torch.conv(x, w, bias, activation=("leaky_relu", 0.2), residual=residual)

    inputs = tensors(device)
    exact = F.leaky_relu(F.conv1d(*inputs[:3]) + inputs[3], 0.2)
    with FlopCounterMode(display=False) as counter:
        Layer()(*inputs)
    assert counter.get_total_flops() == 2 * exact.numel() * 9
    for layer in (
        func.vmap(Layer(), (0, None, None, 0)),
        torch.compile(Layer(), backend="aot_eager", fullgraph=True),
        torch.export.export(Layer(), tuple(inputs)).module(),
        torch.fx.symbolic_trace(Layer()),
    ):
        y = layer(*inputs)
        assert_within(y, exact, 1e-12)
        for ours, theirs in zip(
            *(torch.autograd.grad(each.sum(), inputs, retain_graph=True) for each in (y, exact)),
            strict=True,
        ):
            assert_within(ours, theirs, 1e-12)


@pytest.mark.parametrize("library", [faltung, faltung.torch], ids=["arrays", "torch"])
@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"activation": "tanh"}, "activation: expected None, one of"),
        ({"activation": ("relu", 1)}, "activation: expected"),
        ({"activation": ("leaky_relu", float("nan"))}, "activation: expected"),
        ({"activation": torch.relu}, "activation: expected"),
        ({"residual": torch.ones(1, 4, 4)}, r"residual: expected sizes \[2, 4, 4\]"),
        ({"residual": torch.ones(2, 4, 4).double()}, "residual: expected"),
    ],
)
def test_a_mistake_is_named(library, keywords, message):
    with pytest.raises(faltung.ArgumentError, match=message):
        library.conv(torch.ones(2, 3, 6), torch.ones(4, 3, 3), **keywords)


def test_out_may_neither_accumulate_nor_be_the_residual():
    x, w, out = np.ones((2, 3, 6)), np.ones((4, 3, 3)), np.zeros((2, 4, 4))
    with pytest.raises(faltung.ArgumentError, match="activation: expected none when accumulating"):
        faltung.conv(x, w, activation="relu", out=out, accumulate=True)
    with pytest.raises(faltung.ArgumentError, match="overlaps residual"):
        faltung.conv(x, w, residual=out, out=out)
    assert not out.any()
