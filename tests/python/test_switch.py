"""Turning the drop-in on and off, what it follows, what it leaves alone, and what it reports."""

import ctypes
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import faltung
from cases import BOUNDS, assert_served, assert_within, run_program
from faltung.torch import _prepare, _report

OPERATORS = ("_convolution", "convolution_backward", "_convolution_double_backward")


def dispatch_tables():
    return [torch._C._dispatch_dump_table(f"aten::{name}") for name in OPERATORS]


def convolve(device="cpu", dtype=torch.float32, groups=1):
    x = torch.ones(2, 8, 6, 6, device=device, dtype=dtype)
    w = torch.ones(8, 8 // groups, 3, 3, device=device, dtype=dtype)
    return F.conv2d(x, w, groups=groups)


def calls():
    return sum(row.calls for row in faltung.torch.report())


def test_importing_faltung_does_not_import_pytorch():
    script = "import sys, faltung; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_an_old_pytorch_is_named_as_the_cause():
    script = """
import faltung, torch
torch.__version__ = torch.torch_version.TorchVersion("2.9.1")
faltung.torch.enable()
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "faltung.torch needs PyTorch 2.11, found 2.9.1" in ended.stderr


@pytest.mark.parametrize(
    "name",
    [
        "_C._select_conv_backend",
        "_C._dynamo.guards._empty_strided_cpu",
        "_C._dynamo.eval_frame.set_code_exec_strategy",
    ],
)
def test_without_a_private_name_it_says_so_and_leaves_pytorch_alone(name):
    program = f"""
        import warnings, torch
        del torch.{name}
        import faltung.torch

        def tables():
            return [torch._C._dispatch_dump_table(f"aten::{{each}}") for each in {OPERATORS}]

        before, x = tables(), torch.ones(1, 1, 3)
        with warnings.catch_warnings(record=True) as warned:
            faltung.torch.enable()
        assert tables() == before
        assert torch.conv1d(x, x).item() == 3
        assert faltung.torch.conv(x, x, padding="causal").tolist() == [[[1, 2, 3]]]
        assert not faltung.torch.report()
        print(*(each.message for each in warned))
    """
    assert re.match(
        f"faltung stays off, since PyTorch .* lacks torch.{name}$", run_program(program)
    )


def test_every_private_name_is_looked_up_in_one_place():
    private = re.compile(r"torch\.(?:\w+\.)*_[A-Za-z]")
    for path in Path(faltung.__file__).parent.rglob("*.py"):
        if path.name != "_private.py":
            assert not private.findall(path.read_text().replace("faltung.torch", "")), path


def test_a_registration_that_fails_half_way_is_undone(monkeypatch):
    impl = torch.library.Library.impl

    def refuse_the_last(library, name, *rest, **options):
        if name == "_convolution_double_backward":
            raise RuntimeError("no such key")
        impl(library, name, *rest, **options)

    before = dispatch_tables()
    monkeypatch.setattr(torch.library.Library, "impl", refuse_the_last)
    with pytest.warns(RuntimeWarning, match="faltung stays off.*no such key"):
        faltung.torch.enable()
    assert dispatch_tables() == before


def test_disable_restores_the_dispatcher():
    before = dispatch_tables()
    faltung.torch.enable()
    assert all(a != b for a, b in zip(dispatch_tables(), before, strict=True))
    convolve()
    faltung.torch.disable()
    convolve()
    assert dispatch_tables() == before
    assert calls() == 1


def test_a_process_ends_quietly_with_the_drop_in_on():
    script = """
import faltung, torch
faltung.torch.enable()
torch.nn.Conv2d(2, 2, 3)(torch.ones(1, 2, 5, 5)).sum().backward()
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")


def test_nested_blocks_restore_the_outer_policy():
    with faltung.torch.enabled(solvers="cpu.reference"):
        with faltung.torch.enabled(solvers="cpu.gemm"):
            convolve()
        convolve()
    convolve()
    recipes = [(row.recipe.partition("[")[0], row.calls) for row in faltung.torch.report()]
    assert sorted(recipes) == [("cpu.gemm", 1), ("cpu.reference", 1)]


def test_a_block_that_raises_still_ends():
    before = dispatch_tables()
    with pytest.raises(KeyError), faltung.torch.enabled():
        raise KeyError
    assert dispatch_tables() == before


def test_backward_may_run_after_the_block(device):
    layer, x = torch.nn.Conv2d(3, 4, 3, device=device), torch.randn(2, 3, 8, 8, device=device)
    (exact,) = torch.autograd.grad(layer(x).square().sum(), layer.weight)
    with faltung.torch.enabled():
        loss = layer(x).square().sum()
    loss.backward()
    assert_within(layer.weight.grad, exact, BOUNDS[torch.float32])
    assert calls() == 1


@pytest.mark.parametrize(
    ("policy", "error", "message"),
    [
        ({"search": "fast"}, ValueError, "search: expected 'estimate'.*got 'fast'"),
        ({"max_workspace": -1}, ValueError, "max_workspace: expected a count of bytes, got -1"),
        ({"math": "tf32"}, ValueError, "math: expected faltung.Math, got 'tf32'"),
        ({"vendor": "no"}, ValueError, "vendor: expected bool, got 'no'"),
        ({"solvers": "cpu.gem"}, ValueError, 'solvers: expected patterns .* got "cpu.gem"'),
        ({"solvers": "cpu.*,cpu.pytorch"}, ValueError, 'solvers: .* got "cpu.pytorch"'),
        ({"vendors": False}, TypeError, "unexpected argument 'vendors'"),
    ],
)
def test_a_bad_policy_is_refused_at_once(policy, error, message):
    before = dispatch_tables()
    with pytest.raises(error, match=message):
        faltung.torch.enable(**policy)
    assert dispatch_tables() == before


@pytest.fixture
def policies(monkeypatch, unprepared):
    """The policies that reach the planner, from an empty cache on."""
    seen = []
    to_core = _prepare.Policy.to_core
    monkeypatch.setattr(_prepare.Policy, "to_core", lambda self: seen.append(self) or to_core(self))
    return seen


def test_it_follows_the_deterministic_switch(policies, device):
    with faltung.torch.enabled():
        convolve(device)
        torch.use_deterministic_algorithms(True)
        try:
            convolve(device)
        finally:
            torch.use_deterministic_algorithms(False)
    assert [policy.deterministic for policy in policies] == [False, True]


@pytest.mark.parametrize(
    ("channels", "filters", "groups"), [(8, 8, 8), (8, 16, 8), (8, 4, 4), (1, 8, 1), (8, 1, 1)]
)
@pytest.mark.parametrize("transposed", [False, True])
def test_it_follows_the_tf32_switch_on_a_gpu_unless_a_side_of_a_group_has_one_channel(
    channels, filters, groups, transposed, policies, device
):
    kind = torch.nn.ConvTranspose1d if transposed else torch.nn.Conv1d
    layer = kind(channels, filters, 3, groups=groups, device=device).requires_grad_(False)
    signal = torch.ones(2, channels, 9, device=device)
    with faltung.torch.enabled(search="estimate"):
        convolve(device)
        torch.backends.cudnn.allow_tf32 = True
        convolve(device)
        layer(signal)
    with faltung.torch.enabled(search="estimate", math=faltung.Math(tf32=True)):
        layer(signal)
    assert [bool(policy.math.tf32) for policy in policies] == [False, device == "cuda", False, True]


def test_turning_off_the_vendors_library_in_pytorch_keeps_it_out(policies, device, monkeypatch):
    x = torch.ones(2, 8, 6, 6, device=device)
    with faltung.torch.enabled(search="estimate"):
        convolve(device)
        library = torch.backends.cudnn if device == "cuda" else torch.backends.mkldnn
        monkeypatch.setattr(library, "enabled", False)
        convolve(device)
        faltung.torch.conv(x, x)
    assert [policy.vendor for policy in policies] == [True, False, False]


def test_transforms_are_off_unless_asked_for(policies):
    faltung.conv(torch.ones(1, 1, 3), torch.ones(1, 1, 2))
    with faltung.torch.enabled(math=faltung.Math(tf32=True)):
        convolve()
    assert [policy.math.transforms for policy in policies] == [False, False]


def test_a_repeated_call_is_prepared_once_and_the_report_is_bounded(policies, monkeypatch):
    monkeypatch.setattr(_report, "_tallies", faltung._core.Report(4))
    with faltung.torch.enabled(search="estimate"):
        for length in range(1, 11):
            for _ in range(3):
                F.conv1d(torch.ones(1, 1, length), torch.ones(1, 1, 1))
            faltung.torch._native.context.cache.clear()  # It holds on to its calls' counts.
    assert len(policies) == 10
    assert [row.calls for row in faltung.torch.report()] == [3] * 4


def test_calls_that_differ_in_any_one_way_are_prepared_apart(policies, device):
    memory = torch.randn(200, device=device)
    x, w = memory[:72].view(2, 1, 6, 6), torch.randn(2, 1, 3, 3, device=device)
    variants = [
        lambda: F.conv2d(x, w),
        lambda: F.conv2d(x[:1], w),
        lambda: F.conv2d(x.mT, w),
        lambda: F.conv2d(memory[1:73].view_as(x), w),
        lambda: F.conv2d(x, w, memory[:2]),
        lambda: F.conv2d(x.half(), w.half()),
        lambda: F.conv2d(x.bfloat16(), w.bfloat16()),
        lambda: F.conv2d(x, w, stride=(1, 2)),
        lambda: F.conv2d(x, w, stride=(2, 1)),
        lambda: F.conv2d(x, w, dilation=(2, 1)),
        lambda: F.conv2d(x, w, padding=(2, 1)),
    ]
    expected = [variant() for variant in variants]
    with faltung.torch.enabled(search="estimate", vendor=False):
        for variant, exact in 2 * list(zip(variants, expected, strict=True)):
            assert_within(variant(), exact, BOUNDS[exact.dtype])
    assert len(policies) == len(variants)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x, w: F.conv2d(x, w, groups=3),
        lambda x, w: F.conv2d(x, w, stride=0),
        lambda x, w: F.conv2d(x, w, padding=-1),
        lambda x, w: F.conv2d(x, w, dilation=9),
        lambda x, w: F.conv2d(x, w.double()),
        lambda x, w: F.conv2d(x, w[:, :2]),
        lambda x, w: F.conv2d(x, w, w.new_ones(5)),
        lambda x, w: F.conv_transpose2d(x, w, output_padding=1),
    ],
    ids=["groups", "stride", "padding", "dilation", "dtype", "channels", "bias", "output_padding"],
)
def test_mistakes_raise_what_pytorch_raises(mistake, device):
    x, w = torch.ones(1, 4, 6, 6, device=device), torch.ones(4, 4, 3, 3, device=device)
    with pytest.raises(RuntimeError) as theirs:
        mistake(x, w)
    with faltung.torch.enabled(), pytest.raises(RuntimeError) as ours:
        mistake(x, w)
    assert (ours.type, str(ours.value)) == (theirs.type, str(theirs.value))


def test_what_is_not_covered_goes_to_pytorch_and_is_reported():
    with faltung.torch.enabled():
        assert (convolve(dtype=torch.int64) == 72).all()
    (row,) = faltung.torch.report()
    assert (row.code, row.problem) == ("pytorch", "forward int64 x=2x8x6x6 w=8x8x3x3")
    assert "torch.int64" in row.recipe


def test_report_counts_each_pass_and_prints_the_sizes_of_a_layer_together():
    layer = torch.nn.Conv2d(3, 4, 3)
    with faltung.torch.enabled(solvers="cpu.reference"):
        for side in [5, 6, 7] * 4:
            layer(torch.ones(1, 3, side, side, requires_grad=True)).sum().backward()

    assert_served()
    assert [row.calls for row in faltung.torch.report()] == [4] * 9
    assert str(faltung.torch.report()).splitlines() == [
        "layer, and each pass       calls  code     solver, or reason",
        "f32 g=1 c=3 k=4 kernel=3x3, at n=1 in=5x5 and 2 other sizes",
        "  forward                     12  own      cpu.reference",
        "  data                        12  own      cpu.reference",
        "  weight                      12  own      cpu.reference",
    ]


def test_no_line_of_a_report_is_wider_than_100_columns():
    x, w = torch.ones(1, 10, 12, 12, 12), torch.ones(10, 10, 3, 3, 3)
    with faltung.torch.enabled(search="estimate"):
        faltung.torch.conv(x, w, stride=2, dilation=2, padding=2, padding_mode="replicate")
        with faltung.torch.enabled(solvers=",".join(["cpu.depthwise*"] * 9)):
            F.conv3d(x, w)
    assert {row.code for row in faltung.torch.report()} == {"own", "pytorch"}
    assert max(map(len, str(faltung.torch.report()).splitlines())) <= 100


def test_a_disabled_block_restores_the_dispatcher_and_keeps_the_report():
    before = dispatch_tables()
    with faltung.torch.enabled():
        convolve()
        with faltung.torch.disabled():
            assert dispatch_tables() == before
            convolve()
        convolve()
    assert calls() == 2


def test_blocks_may_end_in_any_order():
    on, off = faltung.torch.enabled(), faltung.torch.disabled()
    for step in (on.__enter__, off.__enter__, lambda: on.__exit__(None, None, None)):
        step()
    off.__exit__(None, None, None)
    convolve()
    assert not faltung.torch.report()


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="it asks glibc's allocator")
def test_switching_at_every_step_leaves_nothing_on_the_heap():
    """Under glibc each crumb can pin a tensor's memory, which came to gigabytes."""
    bytes_for_each_switch = run_program(
        """
        import ctypes, gc, time, faltung.torch

        class Heap(ctypes.Structure):
            _fields_ = [("other", ctypes.c_size_t * 7), ("used", ctypes.c_size_t * 3)]

        mallinfo = ctypes.CDLL(None).mallinfo2
        mallinfo.restype = Heap

        def used_after(switches):
            for pause in [0] * switches + [0.1] + [0] * 4:
                time.sleep(pause)
                with faltung.torch.enabled():
                    pass
            gc.collect()
            return mallinfo().used[0]

        before = used_after(500)
        print((used_after(1000) - before) / 1000)
        """
    )
    assert float(bytes_for_each_switch) < 32


def test_no_kernel_is_taken_from_under_a_thread_that_convolves():
    before = dispatch_tables()
    with ThreadPoolExecutor(1) as pool:
        with faltung.torch.enabled():
            pool.submit(convolve).result()
        assert dispatch_tables() != before
        assert (pool.submit(convolve).result() == 72).all()
    assert calls() == 1
    faltung.torch.disable()
    assert dispatch_tables() == before


def test_switching_is_safe_while_other_threads_convolve():
    program = """
        import threading, torch, faltung.torch
        from concurrent.futures import ThreadPoolExecutor
        done = threading.Event()
        def convolve():
            x, w = torch.ones(1, 2, 4), torch.ones(2, 2, 3, requires_grad=True)
            while not done.is_set():
                (dw,) = torch.autograd.grad(torch.conv1d(x, w).sum(), w)
                assert (dw == 2).all()
        def switch():
            for _ in range(300):
                with faltung.torch.enabled(search="estimate"), faltung.torch.disabled():
                    done.wait(1e-4)
                faltung.torch.enable()
                done.wait(1e-4)
                faltung.torch.disable()
        with ThreadPoolExecutor(5) as pool:
            convolving = [pool.submit(convolve) for _ in range(3)]
            try:
                [each.result() for each in [pool.submit(switch) for _ in range(2)]]
            finally:
                done.set()
            [each.result() for each in convolving]
            before = faltung.torch.report()
            torch.conv1d(torch.ones(1, 1, 1), torch.ones(1, 1, 1))
            assert faltung.torch.report() == before
    """
    run_program(program, PYTHONWARNINGS="error::RuntimeWarning")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_cached_call_runs_no_python(dtype, device):
    x = torch.ones(2, 8, 6, 6, device=device, dtype=dtype)
    w = torch.ones(8, 1, 3, 3, device=device, dtype=dtype, requires_grad=True)
    frames = []
    with faltung.torch.enabled(search="estimate"), torch.autograd.set_multithreading_enabled(False):
        for profile in (None, lambda frame, *_: frames.append(frame.f_code.co_filename)):
            sys.setprofile(profile)
            torch.autograd.grad(F.conv2d(x, w, groups=8).sum(), w)
            sys.setprofile(None)
    assert calls() == 4
    assert frames
    assert not [name for name in frames if name.startswith(str(Path(faltung.__file__).parent))]


@pytest.mark.usefixtures("unprepared")
def test_the_profiler_shows_each_call_by_name():
    layer = torch.nn.Conv2d(3, 4, 3)
    with faltung.torch.enabled(solvers="cpu.reference"), torch.profiler.profile() as profile:
        for _ in range(2):
            layer(torch.ones(1, 3, 5, 5, requires_grad=True)).sum().backward()
    assert {each.key: each.count for each in profile.key_averages() if "faltung" in each.key} == {
        "faltung::plan": 2,
        "faltung::forward cpu.reference": 2,
        "faltung::backward cpu.reference + cpu.reference": 2,
    }
