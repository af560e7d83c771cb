"""Under torch.compile: what is fused, what is left alone, and that neither changes a result."""

import copy
import itertools
import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import distributed, nn
from torch._inductor import config as inductor
from torch._inductor.lowering import lowerings
from torch.utils.checkpoint import checkpoint

import faltung
from cases import BOUNDS, QUICK_START, assert_within, run_program

ACTIVATIONS = {
    "relu": nn.ReLU(inplace=True),
    "relu6": nn.ReLU6(),
    "leaky_relu slope=0.2": nn.LeakyReLU(0.2, inplace=True),
    "silu": nn.SiLU(inplace=True),
    "gelu": nn.GELU(),
    "hardswish": nn.Hardswish(),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with inductor.patch(QUICK_START):
        yield


class Net(nn.Module):
    def __init__(self, forward, **layers):
        super().__init__()
        self.run = forward
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.run(self, x)


def bottleneck(self, x):
    """As torchvision writes it, with the skip's norm after the branch's."""
    y = self.norms[0](self.convs[0](x)).relu_()
    y = self.norms[1](self.convs[1](y))
    y += self.norms[2](self.convs[2](x))
    y = F.relu(y, inplace=True)
    z = self.norms[3](self.convs[3](y))
    z += y
    return z.relu()


def resnet():
    convs = nn.ModuleList(nn.Conv2d(8, 8, 3, padding=1, bias=False) for _ in range(4))
    return Net(bottleneck, convs=convs, norms=nn.ModuleList(nn.BatchNorm2d(8) for _ in range(4)))


def steps(model, forward, inputs):
    """Every result, gradient and running statistic of a step on each input."""
    results = {}
    for step, x in enumerate(inputs):
        wanted = {"x": x.detach().requires_grad_(), **dict(model.named_parameters())}
        y = forward(wanted["x"])
        noise = torch.randn(y.shape, generator=torch.Generator().manual_seed(step)).to(y)
        gradients = torch.autograd.grad(y, list(wanted.values()), noise)
        results[f"y {step}"] = y.clone()
        results |= {f"d{name} {step}": g.clone() for name, g in zip(wanted, gradients, strict=True)}
    return results | dict(model.named_buffers())


def fused(model, device, sizes=((3, 8, 9, 10),), last=False, settings=None, **options):
    """Holds the compiled model against eager PyTorch in fp64. Returns the kinds of norms run."""
    for parameter in model.parameters():
        if parameter.dim() == 1:
            nn.init.uniform_(parameter, 1, 3)
    layout = torch.channels_last if last else torch.contiguous_format
    model = model.to(device, torch.float64).to(memory_format=layout)
    inputs = [torch.randn(s, device=device).double().to(memory_format=layout) for s in sizes]
    twin = copy.deepcopy(model).cpu()  # On a GPU, PyTorch's hardswish has a constant in f32.
    exact = steps(twin, twin, [x.cpu() for x in inputs])
    with faltung.torch.enabled(search="estimate", **settings or {}):
        ours = steps(model, torch.compile(model, fullgraph=True, **options), inputs)
        norms = faltung.torch.report().norms
    for name, result in ours.items():
        torch.testing.assert_close(result.cpu(), exact[name], rtol=1e-9, atol=1e-9, msg=name)
    assert ours["y 0"].stride() == model(inputs[0]).stride()
    rows = (row.problem.split(" n=")[0].split() for row in norms if row.code == "own")
    return {" ".join([words[2], *words[4:]]) for words in rows if words[0] == "backward"}


RESNET = {"batch_norm relu", "batch_norm", "batch_norm residual relu"}


@pytest.mark.parametrize("last", [False, True])
def test_a_residual_block(last, device):
    assert fused(resnet(), device, [(3, 8, 9, 10)] * 2, last) == RESNET


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_causal_filters_as_models_write_them(dynamic, device):
    def forward(self, x):
        length = x.shape[1]
        y = F.silu(self.both(x.transpose(1, 2))[..., :length]).transpose(1, 2).contiguous()
        y = F.silu(self.before(F.pad(y.transpose(1, 2), (2, 0))))
        y = self.both(y)[:, :, :-3]
        return self.both(y)[..., 1 : length + 1] * 2  # This one sees a position ahead.

    model = Net(
        forward, both=nn.Conv1d(8, 8, 4, padding=3, groups=8), before=nn.Conv1d(8, 8, 3, groups=8)
    )
    fused(model, device, [(2, 20, 8), (2, 27, 8)] if dynamic else [(2, 20, 8)], dynamic=dynamic)
    first = [row.problem for row in faltung.torch.report() if " in=20 " in row.problem]
    assert [each.split()[0] for each in first if "silu" in each] == ["forward"] * 2 + [
        "backward"
    ] * 2
    assert "y=last" in first[0]
    assert sum(each.startswith("forward") and "out=23" in each for each in first) == 1


def test_every_activation_after_every_norm_with_and_without_a_residual(device):
    def forward(self, x):
        for i, (norm, activation) in enumerate(zip(self.norms, self.activations, strict=True)):
            x = activation(norm(x) + x if i >= len(ACTIVATIONS) else norm(x))
        return x

    kinds = {
        "batch_norm": lambda: nn.BatchNorm2d(8, momentum=0.3),
        "instance_norm": lambda: nn.InstanceNorm2d(8),
        "group_norm g=2": lambda: nn.GroupNorm(2, 8),
    }
    cases = list(zip(itertools.cycle(kinds), itertools.product(["", " residual"], ACTIVATIONS)))
    model = Net(
        forward,
        norms=nn.ModuleList(kinds[kind]() for kind, _ in cases),
        activations=nn.ModuleList(ACTIVATIONS[name] for _, (_, name) in cases),
    )
    assert fused(model, device) == {f"{kind}{residual} {name}" for kind, (residual, name) in cases}


def test_what_another_node_sees_is_not_fused_away(device):
    def forward(self, x):
        kept = self.norms[0](x)  # It has two users.
        x = kept.relu() * kept
        skip = x.sin()
        alias = skip.view(-1)
        skip += self.norms[1](x)  # Its alias sees the sum.
        late = self.norms[2](alias.view_as(x))
        x = x + 1  # This runs before the activation.
        x = self.norms[3](x * late.relu()) + x.mean((2, 3), keepdim=True)  # It is broadcast.
        return F.gelu(self.norms[4](x), approximate="tanh")

    model = Net(forward, norms=nn.ModuleList(nn.BatchNorm2d(8) for _ in range(5)))
    assert fused(model, device) == {"batch_norm"}


@pytest.mark.parametrize("kind", ["batch", "group"])
def test_a_result_that_only_inductors_code_reads_is_left_to_it(kind, device):
    def forward(self, x):
        y = F.silu(self.norms[0](x))
        return (self.norms[1](y * y.mean((2, 3), keepdim=True).sigmoid()) + x).relu().cos()

    norms = [nn.BatchNorm2d(8) if kind == "batch" else nn.GroupNorm(2, 8) for _ in range(2)]
    assert len(fused(Net(forward, norms=nn.ModuleList(norms)), device, last=kind == "batch")) == 2
    forward_rows = [r for r in faltung.torch.report().norms if r.problem.startswith("forward")]
    assert [("statistics" in row.problem, row.calls) for row in forward_rows] == [(True, 2)]


def test_what_pytorch_would_not_keep_may_be_overwritten(device):
    def forward(self, x):
        x = x * 2
        x += self.conv(F.pad(x, (1, 1, 1, 1)))
        y = F.silu(self.norms[0](x.sin()) + (skip := x * 3))
        skip.mul_(2)
        return F.leaky_relu(self.norms[1](y) + x).add_(skip)

    norms = nn.ModuleList(nn.BatchNorm2d(8) for _ in range(2))
    assert len(fused(Net(forward, conv=nn.Conv2d(8, 8, 3), norms=norms), device)) == 2
    assert "pad=1x1" in forward_problems()[0]


def forward_problems():
    return [row.problem for row in faltung.torch.report() if row.problem.startswith("forward")]


def test_a_convolution_takes_its_padding_residual_and_activation(device):
    def forward(self, x):
        h = F.leaky_relu(self.convs[0](F.pad(x, (2, 0, 0, 2))), 0.1)
        h = (x + self.convs[1](h)).relu_()
        return F.silu(self.up(self.convs[2](F.pad(h, (1, 1), value=3)) + h))

    convs = nn.ModuleList([nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, (1, 3))])
    fused(Net(forward, convs=convs, up=nn.ConvTranspose2d(8, 2, 2, 2)), device)
    first, second, third = forward_problems()[:3]
    assert re.search(
        r"in=9x10 out=9x10 kernel=3x3 pad=0x2 .* activation=leaky_relu slope=0.1$", first
    )
    assert re.search(r"bias=y residual=\w+ activation=relu$", second)
    assert re.search(r"in=9x12 .* residual=\w+$", third)


@pytest.mark.parametrize("last", [False, True])
def test_a_convolution_takes_circular_padding(last, device):
    layers = [nn.Conv2d(8, 8, 3, padding=1, padding_mode="circular", groups=g) for g in (1, 8)]
    fused(nn.Sequential(*layers), device, last=last)
    assert ["padding_mode=circular,circular" in each for each in forward_problems()] == [True] * 2


def test_on_the_cpu_a_convolution_takes_any_padding_mode():
    def forward(self, x):
        x = self.convs[1](F.pad(self.convs[0](x), (2, 0, 0, 0), "circular"))
        return self.convs[2](F.pad(x, (1, 1, 1, 1), "reflect"))  # Zeros follow on its width.

    replicated = nn.Conv2d(8, 8, 3, padding=1, padding_mode="replicate")
    convs = nn.ModuleList([replicated, *(nn.Conv2d(8, 8, 3, padding=p) for p in [(1, 0), (0, 1)])])
    fused(Net(forward, convs=convs), "cpu")
    first, second, third = forward_problems()
    assert "pad=1x1 padding_mode=replicate,replicate" in first
    assert "pad=1x2 padding_mode=zeros,circular" in second
    assert "in=11x12" in third


def test_only_a_dropout_that_drops_nothing_is_seen_through(device):
    """MONAI's blocks have one between the norm and the activation."""
    dropouts = [nn.Dropout(1), nn.Dropout(0), nn.Dropout2d(0.5).eval()]
    blocks = zip(dropouts, [nn.GELU(), nn.SiLU(), nn.ReLU(inplace=True)], strict=True)
    layers = nn.ModuleList(nn.Sequential(nn.BatchNorm2d(8), *block) for block in blocks)
    model = Net(lambda self, x: torch.cat([layer(x) for layer in self.layers]), layers=layers)
    assert fused(model, device) == {"batch_norm", "batch_norm silu", "batch_norm relu"}


@pytest.mark.parametrize("rank", [2, 3])
def test_dense_layers_run_channels_last_and_no_view_notices(rank, monkeypatch, device):
    monkeypatch.setattr("faltung.torch._fusion.layouts.DEVICES", ("cpu", "cuda"))
    convolution, norm = getattr(nn, f"Conv{rank}d"), getattr(nn, f"InstanceNorm{rank}d")
    body = nn.Sequential(convolution(1, 16, 3), norm(16), nn.ReLU())
    body.extend([nn.Upsample(scale_factor=2), convolution(16, 4, 3)])

    def forward(self, x):
        y = self.body(x)
        return y + y.view(3, -1).cumsum(1).view_as(y)

    fused(Net(forward, body=body), device, [(3, 1, *[7] * rank)])
    assert ["y=last" in problem for problem in forward_problems()] == [True, True]
    for row in faltung.torch.report().norms:
        assert ("x=last" in row.problem, "relayout" in row.recipe) == (True, False)


@pytest.mark.parametrize("way", ["last", "made last", "dynamic"])
def test_a_convolution_supplies_the_moments_for_its_norm(way, monkeypatch, device):
    if device == "cuda" and way != "made last":
        pytest.skip("on a GPU, PyTorch's convolutions in fp64 are never channels-last")
    monkeypatch.setattr("faltung.torch._fusion.layouts.DEVICES", ("cpu", "cuda"))

    def forward(self, x):
        y = self.tail(self.body(x))
        return self.other(y * y.mean((2, 3), keepdim=True))  # So Inductor applies the tail's norm.

    tail = nn.Sequential(nn.Conv2d(8, 8, 3, groups=8), nn.BatchNorm2d(8), nn.SiLU())
    other = nn.Sequential(nn.Conv2d(8, 8, 1), nn.GroupNorm(2, 8))
    sizes = [(3, 8, 9, 10), (5, 8, 12, 7) if way == "dynamic" else (3, 8, 9, 10)]
    model = Net(forward, body=resnet(), tail=tail, other=other)
    fused(model, device, sizes, last=way != "made last", dynamic=way == "dynamic")
    report = faltung.torch.report()
    assert sum(row.calls for row in report if " moments" in row.problem) == 2 * 6
    assert sum(row.calls for row in report.norms if " moments" in row.problem) == 2 * 6
    assert any("moments statistics" in row.problem for row in report.norms)


def test_moments_that_faltung_cannot_supply_come_from_pytorch(monkeypatch):
    monkeypatch.setattr("faltung.torch._fusion.layouts.DEVICES", ("cpu", "cuda"))
    model = nn.Sequential(nn.Conv2d(8, 6, 3), nn.BatchNorm2d(6))
    fused(model, "cpu", last=True, settings={"solvers": "*.depthwise*"})
    assert {row.code for row in faltung.torch.report()} == {"pytorch"}
    assert " moments" in faltung.torch.report().norms[0].problem


@pytest.fixture
def prologues_everywhere(monkeypatch):
    monkeypatch.setattr("faltung.torch._fusion.layouts.DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr("faltung.torch._fusion.prologues.DTYPES", (torch.float64,))
    monkeypatch.setattr("faltung.torch._fusion.prologues.LEAST_BYTES", 0)
    with inductor.patch(force_disable_caches=True):
        yield


def between_norms():
    """Only the last layer has too many products for a prologue."""
    return nn.Sequential(
        *(nn.Conv2d(8, 16, 1, bias=False), nn.BatchNorm2d(16), nn.SiLU()),
        *(nn.Conv2d(16, 16, 3, 2, 1, groups=16), nn.GroupNorm(4, 16), nn.ReLU6()),
        *(nn.Conv2d(16, 24, 1), nn.InstanceNorm2d(24), nn.Dropout(0), nn.LeakyReLU(0.2)),
        nn.Conv2d(24, 96, 3, padding=1),
    )


def passes_with_a_prologue():
    found = (re.match(r"(\w+).* prologue=(\w+)", row.problem) for row in faltung.torch.report())
    return {each.groups() for each in found if each}


@pytest.mark.parametrize("way", ["last", "made last", "dynamic", "checkpointed"])
def test_a_convolution_takes_the_norm_before_it_as_its_prologue(way, prologues_everywhere, device):
    if device == "cuda" and way != "made last":
        pytest.skip("on a GPU, PyTorch's convolutions in fp64 are never channels-last")
    model = between_norms()
    if way == "checkpointed":
        model[1] = nn.GroupNorm(8, 16)
        model = Net(lambda self, x: checkpoint(self.inner, x, use_reentrant=False), inner=model)
    sizes = [(3, 8, 9, 10), (5, 8, 12, 7) if way == "dynamic" else (3, 8, 9, 10)]
    found = fused(model, device, sizes, last=way != "made last")
    assert [kind.endswith(" sums") for kind in found] == [True] * 3, found
    whole = itertools.product(["forward", "data", "weight"], ["relu6", "silu"])
    assert passes_with_a_prologue() == {*whole, ("data", "leaky_relu")}


def test_gradients_keep_their_strides_in_a_graph_that_is_made_last(prologues_everywhere, device):
    model = between_norms().to(device)
    x = torch.randn(3, 8, 9, 10, device=device, requires_grad=True)
    inputs = [x, *model.parameters()]
    with faltung.torch.enabled(search="estimate"), torch.autocast(device, torch.bfloat16):
        gradients = torch.autograd.grad(torch.compile(model)(x).sum(), inputs)
    assert any("x=last" in row.problem for row in faltung.torch.report())
    assert all(gradient.is_contiguous() for gradient in gradients)


def test_a_prologue_without_a_backward_pass(prologues_everywhere, device):
    model, x = between_norms().to(device).double(), torch.randn(3, 8, 9, 10, device=device).double()
    with torch.no_grad():
        exact = copy.deepcopy(model)(x)
        with faltung.torch.enabled(search="estimate"):
            assert_within(torch.compile(model)(x), exact, 1e-10)
    assert passes_with_a_prologue() == {("forward", "relu6"), ("forward", "silu")}


def test_a_result_with_another_user_is_no_prologue(prologues_everywhere):
    def forward(self, x):
        y = self.norms[0](x).relu()
        y = self.norms[1](self.convs[0](y) * self.convs[1](y)).relu()
        return self.convs[2](y) + y

    convs = nn.ModuleList(nn.Conv2d(16, 16, 1) for _ in range(3))
    model = Net(forward, convs=convs, norms=nn.ModuleList(nn.BatchNorm2d(16) for _ in range(2)))
    assert fused(model, "cpu", [(3, 16, 5, 6)], last=True) == {"batch_norm relu"}


@pytest.mark.parametrize("rank", [1, 2])
def test_a_data_pass_goes_back_through_the_activation_before_it(rank, prologues_everywhere, device):
    def forward(self, x):
        y = self.convs[1](F.leaky_relu(self.convs[0](x), 0.25))
        y = self.convs[2]((y * 2).relu())
        y = F.leaky_relu(y, 0.5)  # Its gradient is the sum of two.
        return self.convs[3](y) + y

    conv = [nn.Conv1d, nn.Conv2d][rank - 1]
    model = Net(forward, convs=nn.ModuleList(conv(16, 16, 3, padding=1) for _ in range(4)))
    fused(model, device, [(3, 16, 9, 10)[: 2 + rank]])
    assert passes_with_a_prologue() == {("data", "leaky_relu"), ("data", "relu")}
    assert not any("prologue_slope=0.5" in row.problem for row in faltung.torch.report())


def test_a_data_pass_goes_back_through_an_activation_in_16_bits(
    prologues_everywhere, monkeypatch, device
):
    monkeypatch.setattr("faltung.torch._fusion.prologues.DTYPES", (torch.float16,))
    model = nn.Sequential(nn.Conv2d(16, 16, 1), nn.LeakyReLU(0.25), nn.Conv2d(16, 16, 3)).double()
    x = torch.randint(-2, 3, (3, 16, 9, 10)).double()
    for parameter in model.parameters():  # Whole numbers, so that no rounding changes a sign.
        parameter.data = torch.randint_like(parameter, -2, 3)
    exact = steps(model, model, [x])
    model.to(device, torch.float16)
    with faltung.torch.enabled(search="estimate"):
        ours = steps(model, torch.compile(model), [x.to(device, torch.float16)])
    for name, value in exact.items():
        assert_within(ours[name].cpu(), value, 2e-3)
    assert passes_with_a_prologue() == {("data", "leaky_relu")}


def test_a_prologue_that_faltung_cannot_run_goes_by_the_formula(prologues_everywhere):
    found = fused(between_norms(), "cpu", last=True, settings={"solvers": "*.causal"})
    assert [kind.endswith(" sums") for kind in found] == [True] * 3, found
    assert {row.code for row in faltung.torch.report()} == {"pytorch"}


@pytest.mark.parametrize("last", [False, True])
def test_an_empty_batch_leaves_the_running_statistics_alone(last, monkeypatch):
    """A detector's heads get one whenever it finds nothing."""
    monkeypatch.setattr("faltung.torch._fusion.layouts.DEVICES", ("cpu",))
    model = nn.Sequential(nn.ZeroPad2d(1), nn.Conv2d(8, 5, 3), nn.BatchNorm2d(5), nn.ReLU())
    fused(model, "cpu", [(3, 8, 9, 10), (0, 8, 9, 10), (4, 8, 9, 10), (0, 8, 9, 10)], last)


def test_a_transposed_sequence_is_convolved_as_it_lies(device):
    def forward(self, x):
        y = self.conv(x.transpose(1, 2))
        return F.silu(y[..., :9]).transpose(1, 2) + y.view(3, -1)[:, :8].unsqueeze(1)

    fused(Net(forward, conv=nn.Conv1d(8, 8, 4, padding=3, groups=8)), device, [(3, 9, 8)])
    assert "x=last w=first y=last" in forward_problems()[0]


def test_a_bias_that_a_norm_takes_away_gets_no_pass_for_its_gradient(device):
    model = nn.Sequential(nn.ZeroPad2d(1), nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8))
    fused(model, device)
    assert not any(
        "bias" in row.problem for row in faltung.torch.report() if row.problem.startswith("weight")
    )


def test_dynamic_shapes(device):
    sizes = [(3, 8, 9, 10), (5, 8, 12, 7)]
    norms = nn.ModuleList([nn.BatchNorm2d(8), nn.GroupNorm(2, 8)])
    model = Net(lambda self, x: F.relu(self.norms[1](F.silu(self.norms[0](x))) + x), norms=norms)
    with torch._dynamo.config.patch(error_on_recompile=True):
        found = fused(model, device, sizes, dynamic=True)
    assert found == {"batch_norm silu", "group_norm g=2 residual relu"}


def test_activation_checkpointing(device):
    inner = nn.Sequential(nn.Conv2d(8, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 1))
    model = Net(lambda self, x: checkpoint(self.inner, x, use_reentrant=False), inner=inner)
    assert fused(model, device) == {"group_norm g=2 silu"}
    assert sum(row.calls for row in faltung.torch.report().norms) == 3


def test_each_of_the_pieces_that_distributed_training_cuts_a_graph_into(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    # Each filter fills a bucket.
    layers = (nn.Conv2d(128, 128, 3), nn.BatchNorm2d(128), nn.ReLU(), nn.Conv2d(128, 128, 3))
    body = nn.Sequential(*layers, nn.GroupNorm(2, 128), nn.SiLU())
    model = Net(lambda self, x: self.body(x), body=body).double()
    twin, inputs = copy.deepcopy(model), [torch.randn(3, 128, 6, 7).double()]
    exact = steps(twin, twin, inputs)
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        shared = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
        with faltung.torch.enabled(search="estimate"):
            ours = steps(model, torch.compile(shared), inputs)
            ran = str(faltung.torch.report())
    finally:
        distributed.destroy_process_group()
    torch.testing.assert_close(ours, exact, rtol=1e-9, atol=1e-9)
    assert "c=128 relu" in ran
    assert "g=2 silu" in ran


def test_cuda_graphs(gpu):
    assert fused(resnet(), gpu, [(3, 8, 9, 10)] * 4, mode="reduce-overhead") == RESNET


def test_a_call_that_faltung_cannot_run_goes_by_the_formula(device):
    model = nn.Sequential(resnet(), nn.GroupNorm(2, 8), nn.SiLU())
    assert not fused(model, device, settings={"max_workspace": 0})
    assert {row.code for row in faltung.torch.report().norms} == {"pytorch"}


@pytest.mark.parametrize("switch", ["fuse", "norms"])
def test_opting_out(switch, device):
    assert not fused(resnet(), device, settings={switch: False})


def test_a_graph_follows_the_switch(device):
    compiled = torch.compile(nn.Sequential(nn.GroupNorm(2, 8), nn.ReLU()).to(device))
    x = torch.randn(2, 8, 5, device=device)
    with faltung.torch.enabled(), torch.no_grad():
        compiled(x)
        with faltung.torch.disabled():
            compiled(x)
        compiled(x)
        assert [row.calls for row in faltung.torch.report().norms] == [2]


def test_autocast(device):
    model = nn.Sequential(
        *(nn.Conv2d(8, 8, 1), nn.GroupNorm(2, 8), nn.SiLU(), nn.Dropout(0)),
        *(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.GELU(), nn.GroupNorm(4, 8)),
    ).to(device)
    inputs = [torch.randn(4, 8, 12, 12, device=device)]
    twin, autocast = copy.deepcopy(model), torch.autocast(device, torch.bfloat16)
    theirs = steps(twin, autocast(twin), inputs)
    with faltung.torch.enabled(search="estimate"):
        ours = steps(model, autocast(torch.compile(model)), inputs)
        assert "bf16 group_norm c=8 g=2 silu" in str(faltung.torch.report())
    del ours["d4.bias 0"]  # The next norm takes it away, so its gradient is noise.
    for name, result in ours.items():
        assert result.dtype == theirs[name].dtype
        assert_within(result, theirs[name], 4 * BOUNDS[torch.bfloat16], name)


def test_a_users_own_passes_run_first(device):
    seen = []

    def to_silu(graph):
        for node in graph.find_nodes(op="call_function", target=F.relu):
            node.target = F.silu

    compiled = torch.compile(
        lambda x: F.relu(F.group_norm(x, 2)), options={"post_grad_custom_post_pass": seen.append}
    )
    x = torch.randn(2, 8, 5, device=device)
    with faltung.torch.enabled(), inductor.patch(pre_grad_custom_pass=to_silu):
        y = compiled(x)
        assert "g=2 silu" in str(faltung.torch.report())
    assert seen
    assert_within(y, F.silu(F.group_norm(x, 2)), BOUNDS[torch.float32])


@pytest.mark.parametrize("way", ["drop_in", "function"])
def test_an_error_behind_many_residuals_is_described_briefly(way, device):
    """Inductor's usual text doubles with each block, and in a deep model it never ends."""
    w = torch.randn(8, 8, 1, 1, device=device)

    def forward(x):
        for _ in range(8):
            if way == "drop_in":
                x = F.relu(F.batch_norm(F.conv2d(x, w), None, None, training=True) + x)
            else:
                x = faltung.torch.conv(x, w, residual=x)
        return faltung.torch.conv(x, w).erfinv()

    def refuse(x):
        raise ValueError("no lowering")

    with (
        faltung.torch.enabled() if way == "drop_in" else faltung.torch.disabled(),
        mock.patch.dict(lowerings, {torch.ops.aten.erfinv.default: refuse}),
        pytest.raises(Exception, match=r"(?s)no lowering.*faltung") as raised,
    ):
        torch.compile(forward)(torch.randn(3, 8, 9, 10, device=device))
    assert len(str(raised.value)) < 10_000


def test_function_transforms_inside_a_graph_are_left_alone(device):
    gradient = torch.func.grad(lambda x: F.group_norm(x, 2).relu().pow(3).sum())
    x = torch.randn(2, 8, 5, device=device, dtype=torch.float64)
    exact = gradient(x)
    with faltung.torch.enabled():
        assert_within(torch.compile(gradient, fullgraph=True)(x), exact, 1e-10)


def test_the_compile_caches_keep_fused_and_plain_code_apart(tmp_path):
    program = """
        import sys, torch, faltung.torch
        from torch._dynamo.utils import counters
        faltung.torch.enable(fuse=sys.argv[1] == "fuse")
        model = torch.nn.Sequential(torch.nn.GroupNorm(2, 8), torch.nn.ReLU())
        compiled = torch.compile(model, options={"cpp.vec_isa_ok": False})
        compiled(torch.ones(2, 8, 5)).sum().backward()
        print(counters["aot_autograd"]["autograd_cache_hit"], len(faltung.torch.report().norms))
    """
    printed = [
        run_program(program, way, TORCHINDUCTOR_CACHE_DIR=str(tmp_path)).split()
        for way in ("fuse", "fuse", "plain")
    ]
    assert printed == [["0", "2"], ["1", "2"], ["0", "0"]]
