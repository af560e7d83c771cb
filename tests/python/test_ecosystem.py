"""The rest of PyTorch keeps working around the drop-in. Each use runs with and without it."""

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import faltung
from cases import BOUNDS, assert_served, assert_within


def assert_unchanged(use, device, bound=BOUNDS[torch.float32]):
    def run():
        torch.manual_seed(0)
        with torch.device(device):
            return list(use())

    theirs = run()
    with faltung.torch.enabled(search="estimate"):
        ours = run()

    assert_served()
    for result, exact in zip(ours, theirs, strict=True):
        assert result.dtype == exact.dtype
        assert_within(result, exact, bound)


def network():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.Tanh(),
        nn.Conv2d(8, 8, 3, stride=2, groups=8),
        nn.Tanh(),
        nn.ConvTranspose2d(8, 4, 2, stride=2),
    )


def images():
    return torch.randn(4, 3, 10, 10)


def step(model, x, forward=None):
    y = (forward or model)(x)
    y.abs().square().sum().backward()
    return [y, *(parameter.grad for parameter in model.parameters())]


def test_autocast(device):
    def use():
        model = network()
        return step(model, images(), torch.autocast(device, torch.bfloat16)(model))

    # Each side rounds once in each of the six passes that lie between the input and a gradient.
    assert_unchanged(use, device, bound=2 * BOUNDS[torch.bfloat16])
    assert all("bf16" in row.problem for row in faltung.torch.report())


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_inductor_which_asserts_on_strides(layout, fresh_compiler, device):
    torch.manual_seed(0)
    model = network().to(device, memory_format=layout)
    x = images().to(device, memory_format=layout)
    theirs = step(model, x)
    model.zero_grad()

    with faltung.torch.enabled(search="estimate"):
        ours = step(model, x, torch.compile(model, fullgraph=True))

    assert_served()
    assert {row.problem.split()[0] for row in faltung.torch.report()} == {
        "forward",
        "data",
        "weight",
    }
    for result, exact in zip(ours, theirs, strict=True):
        assert_within(result, exact, BOUNDS[torch.float32])


def test_the_compiler_does_not_trace_into_the_drop_in():
    graphs = []

    @torch.compiler.disable(recursive=False)
    def eager(x):
        return F.conv1d(x, x)

    @torch.compile(backend=lambda graph, _: graphs.append(graph.code) or graph)
    def function(x):
        return eager(x.sin()).cos()

    with faltung.torch.enabled():
        function(torch.ones(1, 1, 3))
    assert_served()
    assert len(graphs) == 2, graphs


def test_vmap_over_inputs_and_over_weights(device):
    def use():
        x, w = torch.randn(3, 2, 4, 8), torch.randn(3, 5, 4, 3)
        for axes in [(0, None), (None, 0), (0, 0)]:
            inputs = [t if axis == 0 else t[0] for t, axis in zip((x, w), axes, strict=True)]
            yield func.vmap(F.conv1d, axes)(*inputs)

    assert_unchanged(use, device)


def test_per_sample_gradients(device):
    def use():
        model = network()

        def loss(parameters, x):
            return func.functional_call(model, parameters, x[None]).square().sum()

        return func.vmap(func.grad(loss), (None, 0))(
            dict(model.named_parameters()), images()
        ).values()

    assert_unchanged(use, device)


def test_hessians_by_every_route(device):
    def use():
        x, w = torch.randn(1, 2, 5).double(), torch.randn(2, 2, 2).double()

        def loss(w):
            return F.conv1d(F.conv1d(x, w).tanh(), w).square().sum()

        yield func.hessian(loss)(w)
        yield func.jacrev(func.jacrev(loss))(w)
        yield torch.autograd.functional.hessian(loss, w, vectorize=True)

    assert_unchanged(use, device, BOUNDS[torch.float64])


def test_forward_mode(device):
    def use():
        model, x, tangent = network(), images(), images()
        with forward_ad.dual_level():
            yield from forward_ad.unpack_dual(model(forward_ad.make_dual(x, tangent)))
        yield from func.jvp(model, (x,), (tangent,))

    assert_unchanged(use, device)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant, device):
    model = network().to(device)
    x = images().to(device).requires_grad_()

    def use():
        model.zero_grad()
        return step(model, x, lambda x: checkpoint(model, x, use_reentrant=reentrant))

    assert_unchanged(use, device)


def test_inference_mode(device):
    assert_unchanged(torch.inference_mode()(lambda: [network()(images())]), device)


def test_nn_grad(device):
    def use():
        x, w, dy = images(), torch.randn(5, 3, 3, 3), torch.randn(4, 5, 4, 4)
        yield nn.grad.conv2d_input(x.shape, w, dy, stride=2)
        yield nn.grad.conv2d_weight(x, w.shape, dy, stride=2)

    assert_unchanged(use, device)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LazyConv2d(5, 3),
        lambda: nn.LazyConvTranspose2d(5, 3, stride=2),
        lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 5, 3)),
        lambda: nn.Conv2d(3, 5, 3, padding="same", dilation=2),
        lambda: nn.Conv2d(3, 5, 3, padding=2, padding_mode="reflect"),
        lambda: nn.Conv2d(3, 5, 3, padding=2, padding_mode="replicate"),
        lambda: nn.Conv2d(3, 5, 3, padding=2, padding_mode="circular"),
        lambda: nn.Conv3d(4, 5, 2),  # The four images are then one unbatched volume.
    ],
    ids=[
        "lazy",
        "lazy-transposed",
        "weight-norm",
        "same",
        "reflect",
        "replicate",
        "circular",
        "unbatched",
    ],
)
def test_modules(make, device):
    assert_unchanged(lambda: step(make(), images()), device)


@pytest.mark.parametrize("module", [nn.Conv2d, nn.ConvTranspose2d])
def test_complex_numbers(module, device):
    def use():
        x = torch.randn(2, 3, 6, 6, dtype=torch.complex64)
        return step(module(3, 4, 3, dtype=torch.complex64), x.conj())

    assert_unchanged(use, device)


def test_meta_and_fake_tensors_are_left_alone():
    with faltung.torch.enabled():
        for context in (torch.device("meta"), torch._subclasses.FakeTensorMode()):
            with context:
                model, x = network(), images().requires_grad_()
                (dx,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
                dx.square().sum().backward()
            assert x.grad.shape == x.shape
    assert not faltung.torch.report()
