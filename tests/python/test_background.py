"""Tuning while the program runs on. It is a GPU's default, and on the CPU can be asked for."""

import contextlib
import os
import pty
import re
import subprocess
import sys
import textwrap

import pytest

from cases import run_program

TRAINING = """
    import copy, os, pathlib, sys, time, torch, faltung.torch
    from torch import nn
    from faltung import _core
    device = sys.argv[1]
    torch.backends.cudnn.allow_tf32 = False
    model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.Conv2d(16, 16, 5, groups=16)).to(device)
    x = torch.randn(4, 8, 24, 24, device=device, requires_grad=True)
    def step(model=model, x=x):
        return torch.autograd.grad(model(x).square().sum(), [x, *model.parameters()])
    exact = step(copy.deepcopy(model).double(), x.detach().double().requires_grad_())
    def check(results):
        for result, other in zip(results, exact, strict=True):
            assert (result - other).norm() <= 1e-5 * other.norm()
    def stored():
        files = pathlib.Path(os.environ["FALTUNG_CACHE_DIR"]).glob("tuning/*/*.txt")
        return {each.read_text().splitlines()[7].split(maxsplit=1)[1] for each in files}
    def recipes(work):
        faltung.torch.disable()
        faltung.torch.enable(**policy)
        work()
        return {row.recipe for row in faltung.torch.report()}
    policy = {"search": "background"} if device == "cpu" else {}
    faltung.torch.enable(**policy)
"""


@pytest.fixture
def train(tmp_path):
    def run(text, device):
        program = textwrap.dedent(TRAINING) + textwrap.dedent(text)
        return run_program(program, device, FALTUNG_CACHE_DIR=str(tmp_path))

    return run


def test_training_alone_finishes_the_tuning_and_is_right_all_along(train, device):
    text = """
        check(step())
        assert _core.backlog() and "still being tuned" in str(faltung.torch.report())
        deadline = time.monotonic() + 150
        while _core.backlog() and time.monotonic() < deadline:
            check(step())
        assert recipes(lambda: check(step())) == stored()
    """
    train(text, device)
    train("assert recipes(step) == stored() and not _core.backlog()", device)


def test_after_wait_the_winners_run(train, device):
    train("step(); faltung.torch.wait(); assert recipes(step) == stored()", device)


def test_the_array_functions_can_tune_in_the_background_too(train, device):
    text = """
        x, w = x.detach(), model[0].weight.detach()
        first = faltung.conv(x, w, search="background")
        deadline = time.monotonic() + 150
        while _core.backlog() and time.monotonic() < deadline:
            torch.testing.assert_close(faltung.conv(x, w, search="background"), first)
        assert len(stored()) == 1
    """
    train(text, device)


def test_a_fork_and_an_exit_may_come_while_kernels_compile(train, device):
    text = """
        step()
        for _ in range(10):
            time.sleep(0.05)
            if (child := os.fork()) == 0:
                torch.set_num_threads(1)
                assert torch.conv1d(torch.ones(1, 1, 3), torch.ones(1, 1, 3)) == 3
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
        step(nn.Conv2d(8, 8, 7, groups=8).to(device))
        assert _core.backlog()
    """
    train(text, device)


@pytest.mark.parametrize("warm_up", ["step()", "pass"])
def test_a_graph_that_is_captured_by_hand_holds_the_winners(warm_up, train, gpu):
    text = f"""
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            {warm_up}
        graph, results = torch.cuda.CUDAGraph(), []
        def capture():
            with torch.cuda.graph(graph, stream=stream):
                results.extend(step())
        assert recipes(capture) == stored()
        graph.replay()
        check(results)
    """
    train(text, gpu)
    train(text, gpu)  # From the stored results, and with kernels that have never run.


def test_no_compiled_engine_of_cudnn_ends_a_capture(train, gpu):
    """For such layers cuDNN has an engine that loads and unloads code of its own."""
    text = """
        x = torch.randn(32, 256, 512, device=device, dtype=torch.bfloat16)
        w = torch.randn(256, 256, 7, device=device, dtype=torch.bfloat16)
        def convolve(dilation):
            return torch.conv1d(x, w, None, 1, 3 * dilation, dilation)
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            before = [convolve(dilation) for dilation in (3, 5, 7)]
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            results = [convolve(dilation) for dilation in (3, 5, 7)]
        graph.replay()
        for result, other in zip(results, before, strict=True):
            assert (result - other).float().norm() < 8e-3 * other.float().norm()
    """
    train(text, gpu)


def test_reduce_overhead_captures_the_winners(train, gpu):
    text = """
        compiled = torch.compile(model, mode="reduce-overhead")
        check(step(compiled))
        assert _core.backlog()
        assert recipes(lambda: check(step(compiled))) == stored()
        assert not recipes(lambda: check(step(compiled)))
    """
    train(text, gpu)


LONG_WAIT = """
    import time, numpy as np, faltung
    deadline, channels = time.monotonic() + 4, 64
    while time.monotonic() < deadline:
        channels += 1
        faltung.conv(np.ones((8, channels, 40, 40), "f4"), np.ones((64, channels, 3, 3), "f4"))
"""


def standard_error(program, on_terminal, **variables):
    environment = os.environ | {"FALTUNG_CACHE_DIR": "", "FALTUNG_QUIET": ""} | variables
    reader, writer = pty.openpty() if on_terminal else os.pipe()
    command = [sys.executable, "-c", textwrap.dedent(program)]
    with subprocess.Popen(command, env=environment, stderr=writer), os.fdopen(reader, "rb") as file:
        os.close(writer)
        text = b""
        with contextlib.suppress(OSError):  # A terminal ends with an error.
            while piece := file.read1():
                text += piece
    return text.decode()


def test_a_long_wait_shows_progress_on_a_terminal_and_leaves_no_trace():
    *lines, last = standard_error(LONG_WAIT, on_terminal=True).split("\r\033[K")
    counts = [int(re.search(r"(\d+) passes done", line)[1]) for line in lines if line]
    assert counts == sorted(counts)
    assert counts[0] < counts[-1]
    assert not last


@pytest.mark.parametrize(("rank", "lines"), [("0", 1), ("1", 0)])
def test_elsewhere_it_costs_one_line_on_one_rank(rank, lines):
    text = standard_error(LONG_WAIT, on_terminal=False, RANK=rank)
    assert text.count("\n") == text.count("# faltung is tuning") == lines
