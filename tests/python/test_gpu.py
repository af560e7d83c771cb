"""What only a GPU has: streams, graphs, NVIDIA's libraries, and the time to train a real model."""

import copy
import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import faltung
from cases import BOUNDS, Case, assert_served, assert_within

DEPTHWISE = Case(x=(4, 32, 20, 20), w=(32, 1, 3, 3), padding=(1,), groups=32)
DENSE = Case(x=(4, 32, 20, 20), w=(16, 32, 3, 3), padding=(1,))


def test_work_is_queued_on_the_current_stream(gpu):
    t = DEPTHWISE.tensors(torch.float32, gpu)
    exact = DEPTHWISE.exact_results(t)["y"]
    x = torch.zeros_like(t["x"])

    with faltung.torch.enabled():
        DEPTHWISE.conv(x, t["w"], t["b"])  # Tuning waits for the device, which would hide a race.
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)
            y = DEPTHWISE.conv(x.copy_(t["x"]), t["w"], t["b"])
    torch.cuda.synchronize()

    assert_served()
    assert_within(y, exact, BOUNDS[torch.float32])


@pytest.mark.parametrize("case", [DEPTHWISE, DENSE], ids=str)
def test_threads_share_plans_across_streams_and_devices(case, gpu):
    devices = [f"{gpu}:{i % torch.cuda.device_count()}" for i in range(4)]
    inputs = [case.tensors(torch.float32, device) for device in devices]

    def repeat(t):
        stream = torch.cuda.Stream(t["x"].device)
        stream.wait_stream(torch.cuda.default_stream(stream.device))
        with torch.cuda.stream(stream):
            results = [case.results(t) for _ in range(20)]
        stream.synchronize()
        return results[-1]

    with faltung.torch.enabled(), ThreadPoolExecutor(len(inputs)) as pool:
        outcomes = list(pool.map(repeat, inputs))

    assert_served()
    for t, results in zip(inputs, outcomes, strict=True):
        for name, exact in case.exact_results(t).items():
            assert_within(results[name], exact, BOUNDS[torch.float32], name)


@pytest.mark.parametrize("case", [DEPTHWISE, DENSE], ids=str)
@pytest.mark.parametrize("warm", [True, False], ids=["warm", "cold"])
def test_calls_can_be_captured_in_a_graph(case, warm, gpu):
    # A cold capture needs a problem that no other test has planned.
    t = case.tensors(torch.float32 if warm else torch.float64, gpu, last=True)
    graph = torch.cuda.CUDAGraph()
    with faltung.torch.enabled():
        if warm:
            case.results(t)
        # A cold capture takes seconds. Other tests' garbage and JAX's threads must not end it.
        gc.collect()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            results = case.results(t)

    for tensor in t.values():
        tensor.normal_()
    graph.replay()

    assert_served()
    for name, exact in case.exact_results(t).items():
        assert_within(results[name], exact, BOUNDS[t["x"].dtype], name)


@pytest.mark.parametrize(("recording", "passes"), [(True, 3), (False, 1)])
def test_a_forward_pass_that_autograd_records_tunes_its_backward_too(
    recording, passes, gpu, tmp_path
):
    script = f"""
import torch, faltung
faltung.torch.enable(search="measure")
torch.set_grad_enabled({recording})
torch.nn.Conv2d(8, 8, 3, groups=8).cuda()(torch.ones(2, 8, 9, 9).cuda().requires_grad_())
"""
    environment = os.environ | {"FALTUNG_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    assert len(list(tmp_path.glob("tuning/*/*.txt"))) == passes


def test_the_process_has_one_cudnn(gpu):
    t = DENSE.tensors(torch.float16, gpu, last=True)
    with faltung.torch.enabled(solvers="cuda.cudnn*"):
        ours = DENSE.conv(t["x"], t["w"])
    assert_within(ours, DENSE.conv(t["x"], t["w"]), BOUNDS[torch.float16])

    assert {row.code for row in faltung.torch.report()} == {"vendor"}
    mapped = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    assert len({path for path in mapped if "libcudnn.so" in path}) == 1


def test_cudnn_stays_out_while_pytorch_has_it_off(gpu, monkeypatch):
    t = DENSE.tensors(torch.float16, gpu, last=True)
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    with faltung.torch.enabled():
        DENSE.results(t)
    assert {row.code for row in faltung.torch.report()} == {"own"}
    with faltung.torch.enabled(solvers="cuda.cudnn*"):
        DENSE.conv(t["x"], t["w"])
    assert {row.code for row in faltung.torch.report()} == {"pytorch"}


def test_convnext_trains_under_autocast_on_own_depthwise_kernels(gpu):
    timm = pytest.importorskip("timm")
    start = timm.create_model("convnext_tiny", num_classes=10, ls_init_value=0.1)
    start = start.to(gpu, memory_format=torch.channels_last)
    images = torch.randn(16, 3, 224, 224, device=gpu).to(memory_format=torch.channels_last)
    labels = torch.randint(10, (16,), device=gpu)

    def train():
        model = copy.deepcopy(start)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
        losses = []
        for _ in range(12):
            with torch.autocast("cuda", torch.bfloat16):
                loss = F.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    theirs = train()
    with faltung.torch.enabled():
        ours = train()

    assert ours[-1] < 0.9 * ours[0]
    assert ours == pytest.approx(theirs, abs=0.05)
    assert_served()
    depthwise = [row for row in faltung.torch.report() if "kernel=7x7" in row.problem]
    assert len(depthwise) >= 12  # Three passes in each of four stages.
    assert all(row.recipe.startswith("cuda.depthwise") for row in depthwise), depthwise
