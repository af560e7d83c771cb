"""faltung.torch.conv and conv_transpose work wherever PyTorch's own convolutions do."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import faltung
import faltung.torch
from cases import assert_served, needs_tracer

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
    pytest.mark.filterwarnings("ignore:Constant folding"),
    pytest.mark.filterwarnings("error::torch.jit.TracerWarning"),
]


def same_padding(x, span, stride, mode="constant"):
    total = max(span - 1 - (x.shape[-1] - 1) % stride, 0)
    return F.pad(x, (total // 2, total - total // 2), mode)


def ours(function="conv", **options):
    return lambda *tensors: getattr(faltung.torch, function)(*tensors, groups=2, **options)


# Each has faltung's form and PyTorch's, for 4 channels in 2 groups and 3 taps.
LAYERS = {
    "causal": (ours(padding="causal"), lambda x, *t: F.conv1d(F.pad(x, (2, 0)), *t, groups=2)),
    "transposed": (
        ours("conv_transpose", padding="same", stride=2),
        lambda x, *t: F.conv_transpose1d(x, *t, stride=2, groups=2)[..., :-1],
    ),
    "ungrouped": (
        lambda x, w, b: faltung.torch.conv_transpose(x, w, b[:2], padding="causal", stride=2),
        lambda x, w, b: F.conv_transpose1d(x, w, b[:2], stride=2)[..., :-1],
    ),
    "same": (
        ours(padding="same", stride=2),
        lambda x, *t: F.conv1d(same_padding(x, 3, 2), *t, stride=2, groups=2),
    ),
    "sparse": (
        ours(padding="same", stride=5),
        lambda x, *t: F.conv1d(same_padding(x, 3, 5), *t, stride=5, groups=2),
    ),
    **{
        mode: (
            ours(padding=[(2, 1)], padding_mode=mode),
            lambda x, *t, mode=mode: F.conv1d(F.pad(x, (2, 1), mode), *t, groups=2),
        )
        for mode in ("reflect", "replicate", "circular")
    },
}
every_layer = pytest.mark.parametrize("layer", LAYERS)
both_kinds = pytest.mark.parametrize("layer", ["causal", "transposed"])


@pytest.fixture(autouse=True)
def empty_report():
    faltung.torch.enable()
    faltung.torch.disable()


def tensors(device="cpu", dtype=torch.float64, length=6):
    sizes = [(2, 4, length), (4, 2, 3), (4,)]
    return tuple(torch.randn(size, dtype=dtype, device=device) for size in sizes)


def stacked(t):
    return [torch.stack([each, each.sin(), each.cos()], 1) for each in t]


def loss(f):
    return lambda *t: f(*t).sin().sum()


def dual_numbers(f, t):
    with forward_ad.dual_level():
        y = f(*(forward_ad.make_dual(each, each.cos()) for each in t))
        return tuple(forward_ad.unpack_dual(y))


def tangent_of_a_recorded_backward(f, t):
    t = [each.clone().requires_grad_() for each in t]
    y = f(*t)
    with forward_ad.dual_level():
        gradients = torch.autograd.grad(y, t, forward_ad.make_dual(y.detach(), y.detach().cos()))
        return [forward_ad.unpack_dual(each).tangent for each in gradients]


ALL = (0, 1, 2)
THROUGH_FALTUNG = {
    "dual": dual_numbers,
    "dual-backward": tangent_of_a_recorded_backward,
    "jvp": lambda f, t: func.jvp(f, t, tuple(each.cos() for each in t)),
    "jacfwd": lambda f, t: [func.jacfwd(f, i)(*t) for i in ALL],
    "grad": lambda f, t: func.grad(loss(f), ALL)(*t),
    "jacrev": lambda f, t: func.jacrev(f, ALL)(*t),
    "hessian": lambda f, t: func.hessian(loss(f), ALL)(*t),
    "jacrev-jacrev": lambda f, t: func.jacrev(func.jacrev(loss(f), ALL), ALL)(*t),
    "jacrev-jacfwd": lambda f, t: func.jacrev(func.jacfwd(loss(f), ALL), ALL)(*t),
    "vmap": lambda f, t: func.vmap(f, 1)(*stacked(t)),
    "vmap-x": lambda f, t: func.vmap(f, (1, None, None))(stacked(t)[0], *t[1:]),
    "vmap-bias": lambda f, t: func.vmap(f, (None, None, 1))(*t[:2], stacked(t)[2]),
    "per-sample": lambda f, t: func.vmap(func.grad(loss(f), ALL), (0, None, None))(*t),
    "linearize": lambda f, t: func.linearize(f, *t)[1](*t),
    "vectorize": lambda f, t: torch.autograd.functional.hessian(loss(f), t, vectorize=True),
    "make_fx": lambda f, t: func.jvp(make_fx(f)(*t), t, t),
    "symbolic_trace": lambda f, t: torch.fx.symbolic_trace(lambda x, w, b: f(x, w, b))(*t),
    "complex": lambda f, t: func.grad(lambda *t: f(*t).abs().sum(), ALL)(
        *(torch.complex(each, each.cos()).conj() for each in t)
    ),
}
THROUGH_PYTORCH = {
    "jacfwd-jacfwd": lambda f, t: func.jacfwd(func.jacfwd(loss(f), ALL), ALL)(*t),
    "functionalize": lambda f, t: func.functionalize(f)(*t),
    "subclass": lambda f, t: f(*(TwoTensor(each, each.cos()) for each in t)).b,
    "vmap-empty": lambda f, t: func.vmap(f, (0, None, None))(t[0][:0], *t[1:]),
    "meta": lambda f, t: f(*(each.to("meta") for each in t)),
}


@both_kinds
@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")
@pytest.mark.parametrize("name", THROUGH_FALTUNG | THROUGH_PYTORCH)
def test_transforms_give_what_they_give_for_pytorch(name, layer):
    use, t = (THROUGH_FALTUNG | THROUGH_PYTORCH)[name], tensors()
    torch.testing.assert_close(*(use(f, t) for f in LAYERS[layer]))
    if name in THROUGH_FALTUNG:
        assert_served()


@pytest.mark.parametrize("name", ["jvp", "per-sample", "complex"])
def test_transforms_on_a_gpu(name, gpu):
    t = tensors(gpu)
    torch.testing.assert_close(*(THROUGH_FALTUNG[name](f, t) for f in LAYERS["causal"]))
    assert_served()


@every_layer
def test_derivatives_in_both_modes_agree_with_differences(layer):
    t = [each.requires_grad_() for each in tensors()]
    both = {"fast_mode": True, "check_batched_grad": True}
    assert gradcheck(
        LAYERS[layer][0], t, check_forward_ad=True, check_batched_forward_grad=True, **both
    )
    assert gradgradcheck(LAYERS[layer][0], t, check_fwd_over_rev=True, **both)


@both_kinds
@pytest.mark.parametrize("name", ["jvp", "grad", "vmap", "complex"])
def test_transforms_under_the_compiler(name, layer):
    use, t, (function, exact) = THROUGH_FALTUNG[name], tensors(), LAYERS[layer]
    torch.compiler.reset()
    compiled = torch.compile(lambda *t: use(function, t), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(*t), use(exact, t))
    assert_served()


def test_compiled_code_runs_faltung_in_every_pass():
    t = [each.requires_grad_() for each in tensors()]
    torch.compiler.reset()
    torch.compile(loss(LAYERS["causal"][0]), backend="aot_eager", fullgraph=True)(*t).backward()
    passes = {row.problem.split()[0] for row in faltung.torch.report()}
    assert passes == {"forward", "data", "weight"}


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_subclass_keeps_its_type(compiled):
    class Signal(torch.Tensor):
        pass

    (x, *rest), (function, exact) = tensors(), LAYERS["causal"]
    torch.compiler.reset()
    function = torch.compile(function, backend="eager", fullgraph=True) if compiled else function
    y = function(x.as_subclass(Signal), *rest)
    assert type(y) is Signal
    torch.testing.assert_close(y.as_subclass(torch.Tensor), exact(x, *rest))
    assert_served()


def test_integers_go_to_pytorch_even_under_autocast():
    t = [(10 * each).long() for each in tensors()]
    with torch.autocast("cpu"):
        torch.testing.assert_close(*(f(*t) for f in LAYERS["causal"]))


def test_zeros_need_no_padded_copy():
    t = [each.requires_grad_() for each in tensors()]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        LAYERS["causal"][0](*t).sum().backward()
    names = {event.name for event in profile.events()}
    assert {"faltung::conv", "faltung::conv_backward"} <= names
    assert not {"aten::pad", "aten::constant_pad_nd", "aten::cat"} & names


@both_kinds
@pytest.mark.parametrize("setting", ["training", "no_grad", "inference_mode", "backward"])
def test_flops_are_counted(setting, layer):
    def flops(f):
        t = [each.requires_grad_() for each in tensors()]
        y = checkpoint(f, *t, use_reentrant=False, early_stop=False)
        with FlopCounterMode(display=False) as counter:
            if setting in ("training", "backward"):
                (f(*t) if setting == "training" else y).sum().backward()
            else:
                getattr(torch, setting)()(f)(*t)
        return counter.get_total_flops()

    assert flops(LAYERS[layer][0]) == flops(LAYERS[layer][1]) > 0


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.w, self.bias = map(nn.Parameter, tensors(dtype=torch.float32)[1:])

    def forward(self, x):
        return self.function(x, self.w, self.bias)


def onnx_runner(model):
    reference = pytest.importorskip("onnx.reference").ReferenceEvaluator(model)
    return lambda x: torch.tensor(reference.run(None, {reference.input_names[0]: x.numpy()})[0])


def legacy_onnx(module, x):
    pytest.importorskip("onnx")
    file = io.BytesIO()
    names = {"input_names": ["x"], "dynamic_axes": {"x": {2: "length"}}}
    torch.onnx.export(module, (x,), file, dynamo=False, **names)
    return onnx_runner(file.getvalue())


def new_onnx(module, x):
    pytest.importorskip("onnxscript")
    shapes = [{2: torch.export.Dim.DYNAMIC}]
    program = torch.onnx.export(module.eval(), (x,), dynamic_shapes=shapes, verbose=False)
    return onnx_runner(program.model_proto)


def export(module, x, strict=False):
    shapes = [{2: torch.export.Dim("length", min=6)}]
    return torch.export.export(module, (x,), dynamic_shapes=shapes, strict=strict).module()


EXPORTERS = {
    "trace": lambda module, x: torch.jit.trace(module, x),
    "export": export,
    "strict": lambda module, x: export(module, x, strict=True),
    "legacy-onnx": legacy_onnx,
    "onnx": new_onnx,
}


# ONNX's reference evaluator gets a transposed convolution with groups wrong.
@pytest.mark.parametrize("layer", [name for name in LAYERS if name != "transposed"])
@pytest.mark.parametrize(
    "exporter", [pytest.param(n, marks=[needs_tracer] * (n == "trace")) for n in EXPORTERS]
)
def test_an_export_holds_for_any_length(exporter, layer):
    module = Layer(LAYERS[layer][0])
    exported = EXPORTERS[exporter](module, torch.randn(2, 4, 12))
    module.function = LAYERS[layer][1]
    for length in (6, 7, 8, 9, 10, 33):
        x = torch.randn(2, 4, length)
        torch.testing.assert_close(exported(x), module(x))


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@needs_tracer
def test_a_traced_border_may_wrap_more_than_once(mode):
    def function(x, w):
        return faltung.torch.conv(x, w, padding=[(7, 4), 1], padding_mode=mode, groups=x.shape[1])

    w = torch.randn(2, 1, 3, 2)
    traced = torch.jit.trace(function, (torch.randn(1, 2, 20, 5), w))
    for height in (1, 2, 3):
        x = torch.randn(1, 2, height, 4)
        torch.testing.assert_close(traced(x, w), function(x, w))
