"""Whatever records or intercepts operations sees the same with the drop-in as without it."""

import io
import re

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import faltung
from cases import BOUNDS, assert_served, assert_within, needs_tracer

pytestmark = [
    pytest.mark.usefixtures("unprepared"),  # Planning does the most that could be seen.
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]


@pytest.fixture
def model(device):
    layers = [nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Conv2d(8, 8, 3, groups=8)]
    layers += [nn.ConvTranspose2d(8, 4, 2, 2), nn.Flatten(2), nn.Conv1d(4, 2, 3, padding="same")]
    return nn.Sequential(*layers).to(device)


@pytest.fixture
def x(device):
    return torch.randn(2, 3, 9, 9, device=device)


def assert_same_view(observe):
    """With the drop-in, both when its calls are new and when they are cached."""
    theirs = observe()
    with faltung.torch.enabled(search="estimate"):
        assert observe() == theirs
        assert observe() == theirs
    assert_served()


@pytest.mark.parametrize("recording", [False, True])
@needs_tracer
def test_a_trace_is_that_of_pytorch(recording, model, x):
    def graph():
        with torch.set_grad_enabled(recording):
            traced = torch.jit.trace(model, x)
        torch.testing.assert_close(traced(x + 1), model(x + 1))
        return re.sub(r"\.___torch_mangle_\d+| #.*", "", str(traced.inlined_graph))

    assert_same_view(graph)


@needs_tracer
def test_a_module_that_was_traced_earlier_reaches_faltung(model, x):
    saved = io.BytesIO()
    torch.jit.save(torch.jit.trace(model, x), saved)
    traced = torch.jit.load(io.BytesIO(saved.getvalue()))
    with faltung.torch.enabled(search="estimate"):
        y = traced(x)
        y.sum().backward()
    assert_served()
    assert sum(row.calls for row in faltung.torch.report()) == 4 + 4 + 3
    assert_within(y, model(x), BOUNDS[torch.float32])


def test_the_legacy_onnx_exporter_writes_the_same_file(model, x):
    pytest.importorskip("onnx")

    def export():
        file = io.BytesIO()
        torch.onnx.export(model, (x,), file, dynamo=False)
        return file.getvalue()

    assert_same_view(export)


@needs_tracer
def test_tensorboard_draws_the_convolutions(model, x, tmp_path):
    pytest.importorskip("tensorboard")
    from torch.utils.tensorboard import SummaryWriter

    with faltung.torch.enabled(search="estimate"), SummaryWriter(tmp_path) as writer:
        writer.add_graph(model, x)
    (events,) = tmp_path.iterdir()
    assert events.read_bytes().count(b"aten::_convolution") >= 4


def step(model, x):
    return torch.autograd.grad(model(x).square().sum(), list(model.parameters()))


class Functions(TorchFunctionMode):
    def __init__(self):
        self.seen = []

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        self.seen.append(function)
        return function(*arguments, **(keywords or {}))


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.seen.append(operator)
        return operator(*arguments, **(keywords or {}))


@pytest.mark.parametrize("mode", [Functions, Operators])
@pytest.mark.parametrize("traced", [False, pytest.param(True, marks=needs_tracer)])
def test_a_mode_sees_nothing_of_what_faltung_does(mode, traced, model, x):
    model = torch.jit.trace(model, x) if traced else model

    def watch():
        with torch.jit.optimized_execution(False), mode() as watching:
            step(model, x)
        return watching.seen

    assert_same_view(watch)


def test_a_subclass_sees_nothing_of_what_faltung_does(model, x):
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), keywords=None):
            seen.append(function)
            return super().__torch_function__(function, types, arguments, keywords)

    def watch():
        seen.clear()
        loss = model(x.as_subclass(Watched)).sum().as_subclass(torch.Tensor)
        loss.backward()
        return list(seen)

    assert_same_view(watch)


def test_make_fx_and_the_flop_counter(model, x):
    def observe():
        with FlopCounterMode(display=False) as counter:
            step(model, x)
        return counter.get_total_flops(), make_fx(lambda x: step(model, x))(x).code

    assert_same_view(observe)


def test_the_default_device_and_dtype_do_not_matter(model, x):
    theirs = step(model, x)
    torch.set_default_dtype(torch.float16)
    try:
        with faltung.torch.enabled(), torch.device("meta"):
            ours = step(model, x)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_served()
    for result, exact in zip(ours, theirs, strict=True):
        assert_within(result, exact, BOUNDS[torch.float32])


def test_lazy_negatives_and_zeros_have_their_values(device):
    x = torch.full((1, 1, 3), 1j, device=device).conj().imag
    w = torch.ones(1, 1, 3, device=device)
    with faltung.torch.enabled(search="estimate"):
        for function in (torch.conv1d, faltung.torch.conv):
            assert function(x, w).item() == -3
            assert function(torch._efficientzerotensor(x.shape, device=device), w).item() == 0
    assert_served()
