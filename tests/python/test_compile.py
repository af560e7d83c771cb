"""Fusion with the rest of torch.compile: dynamic shapes, autocast, DDP, caches and user passes."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import distributed, nn
from torch._inductor import config as inductor
from torch._inductor.lowering import lowerings
from torch.utils.checkpoint import checkpoint

import faltung
from cases import BOUNDS, assert_within, run_program
from fusion_cases import RESNET, Net, fused, resnet, steps

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def test_dynamic_shapes(device):
    sizes = [(3, 8, 9, 10), (5, 8, 12, 7)]
    norms = nn.ModuleList([nn.BatchNorm2d(8), nn.GroupNorm(2, 8)])
    model = Net(lambda self, x: F.relu(self.norms[1](F.silu(self.norms[0](x))) + x), norms=norms)
    with torch._dynamo.config.patch(error_on_recompile=True):
        found = fused(model, device, sizes, dynamic=True)
    assert found == {"batch_norm silu", "group_norm g=2 residual relu"}


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_modules_floats_under_dynamic_shapes(checkpointed, device):
    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False) if checkpointed else self.inner(x)

    inner = nn.Sequential(nn.GroupNorm(4, 8), nn.ReLU6(), nn.GroupNorm(2, 8), nn.LeakyReLU(0.2))
    model = Net(forward, inner=inner)
    found = fused(model, device, [(3, 8, 9, 10), (5, 8, 12, 7)], dynamic=True)
    assert found == {"group_norm g=4 relu6", "group_norm g=2"}
    # Neither Dynamo nor a compile cache may keep the old values.
    inner[0].eps, inner[1].max_val = 0.5, 2.0
    fused(model, device, dynamic=True)


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_slope_that_changes_is_not_compiled_for_each_time(dynamic, device):
    model = nn.Sequential(nn.GroupNorm(2, 8), nn.LeakyReLU()).to(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic)
    x = torch.randn(3, 8, 5, device=device)
    with faltung.torch.enabled(), torch.no_grad(), torch._dynamo.config.patch(recompile_limit=2):
        for slope in (0.1, 0.2, 0.3, 0.4):
            model[1].negative_slope = slope
            assert_within(compiled(x), model(x), BOUNDS[torch.float32])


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
