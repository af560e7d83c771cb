"""Where PyTorch has room to run, so has faltung. Tuning takes memory in proportion to the job."""

import gc
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import faltung
import faltung.torch
from cases import BOUNDS, assert_served, assert_within, run_program
from faltung import _core, _frameworks
from faltung.torch import _private

pytestmark = pytest.mark.usefixtures("unprepared")

both_functions = pytest.mark.parametrize(
    "function", [F.conv2d, faltung.torch.conv], ids=["drop-in", "conv"]
)


class Allocator:
    """Has room for any result, and for `room` bytes of other memory at a time."""

    def __init__(self, monkeypatch):
        self.room, self.refusals, self.results = math.inf, 0, 0
        self.allocate = _private.empty_strided_cpu
        monkeypatch.setattr(_private, "empty_strided_cpu", self)

    def __call__(self, sizes, strides, dtype):
        if dtype != torch.uint8:
            self.results += 1
        elif sizes[0] > self.room:
            self.refusals += 1
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
        return self.allocate(sizes, strides, dtype)


@pytest.fixture
def allocator(monkeypatch):
    return Allocator(monkeypatch)


@pytest.fixture
def layer():
    """Its best plan packs the weights into the workspace."""
    x, w = torch.randn(4, 256, 26, 26), torch.randn(256, 256, 3, 3)
    return x, w, F.conv2d(x.double(), w.double())


def calls_by_recipe():
    return {row.recipe: row.calls for row in faltung.torch.report()}


@both_functions
@pytest.mark.parametrize("room", [0, 3 << 19])
def test_a_planned_layer_makes_do_with_less_until_memory_is_back(function, room, allocator, layer):
    x, w, exact = layer
    with faltung.torch.enabled(search="estimate"):
        function(x, w)
        allocator.room = room
        for _ in range(20):
            assert_within(function(x, w), exact, BOUNDS[torch.float32])
        assert 0 < allocator.refusals <= 10
        assert_served()

        allocator.room = math.inf
        (full,) = (recipe for recipe, calls in calls_by_recipe().items() if calls == 1)
        for _ in range(20):
            function(x, w)
        assert calls_by_recipe()[full] > 1


@both_functions
def test_a_first_step_needs_no_more_than_its_results(function, allocator, layer):
    x, w, exact = layer
    allocator.room = 0
    with faltung.torch.enabled(vendor=False):
        y = function(x.requires_grad_(), w.requires_grad_())
        y.sum().backward()
    assert_served()
    assert_within(y, exact, BOUNDS[torch.float32])
    assert allocator.refusals


def test_planning_allocates_no_results(allocator, layer):
    x, w, _ = layer
    with faltung.torch.enabled(), torch.profiler.profile() as profile:
        F.conv2d(x.requires_grad_(), w)
    assert allocator.results == 1
    assert not [event.name for event in profile.events() if "empty" in event.name]


@both_functions
def test_with_no_plan_that_fits_the_call_goes_to_pytorch(function, allocator, layer, monkeypatch):
    x, w, exact = layer
    plan = _core.Call

    def refuse_less(*arguments):
        if allocator.refusals:
            raise faltung.UnsupportedError("no solver can run it")
        return plan(*arguments)

    monkeypatch.setattr(_core, "Call", refuse_less)
    with faltung.torch.enabled(search="estimate"):
        allocator.room = 0
        assert_within(function(x, w), exact, BOUNDS[torch.float32])
    assert set(calls_by_recipe()) == {"no solver can run it"}


@pytest.mark.filterwarnings("ignore:faltung leaves most")
def test_a_planner_out_of_memory_leaves_calls_to_pytorch_for_a_while(monkeypatch):
    x, w = torch.randn(2, 2, 2, 3, 3)
    exact = F.conv2d(x, w)

    def fail(*_):
        raise faltung.OutOfMemoryError("no room for the check")

    with faltung.torch.enabled(search="estimate"):
        with monkeypatch.context() as patch:
            patch.setattr(_core, "Call", fail)
            assert_within(F.conv2d(x, w), exact, BOUNDS[torch.float32])
        for _ in range(99):
            F.conv2d(x, w)
    assert [(row.code, row.calls) for row in faltung.torch.report()] == [
        ("pytorch", 64),
        ("own", 36),
    ]


def test_results_that_do_not_fit_raise_what_pytorch_raises():
    x, w = torch.ones(1).expand(1 << 20, 1, 1 << 20), torch.ones(1 << 10, 1, 1)
    with faltung.torch.enabled(), pytest.raises(RuntimeError, match="allocate memory"):
        F.conv1d(x, w)


def test_the_array_functions_make_do_too_unless_the_bits_are_fixed(layer, monkeypatch):
    x, w, exact = (tensor.numpy() for tensor in layer)

    def only_results(self, shape):
        if len(shape) == 1:
            raise MemoryError
        return np.empty(shape, "f4")

    faltung.conv(x, w)
    monkeypatch.setattr(_frameworks.Framework, "empty", only_results)
    assert_within(torch.tensor(faltung.conv(x, w)), torch.tensor(exact), BOUNDS[torch.float32])
    with pytest.raises(faltung.OutOfMemoryError, match="could not allocate"):
        faltung.conv(x, w, deterministic=True)


@both_functions
def test_a_gpu_with_room_for_little_more_than_the_results(function, gpu):
    x = torch.randn(32, 512, 64, 64, dtype=torch.bfloat16, device=gpu, requires_grad=True)
    w = torch.randn(512, 512, 3, 3, dtype=torch.bfloat16, device=gpu, requires_grad=True)
    dy = torch.randn_like(x)

    def step(function):
        y = function(x, w, padding=1)
        return [each.detach().cpu() for each in (y, *torch.autograd.grad(y, (x, w), dy))]

    theirs = step(F.conv2d)
    with faltung.torch.enabled():
        step(function)
        gc.collect()
        torch.cuda.empty_cache()
        limit = torch.cuda.memory_reserved() + 2 * x.nbytes + w.nbytes + (96 << 20)
        torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
        refusals = torch.cuda.memory_stats()["num_ooms"]
        try:
            ours = step(function)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)

    print(faltung.torch.report())
    assert_served()
    assert torch.cuda.memory_stats()["num_ooms"] > refusals, "the tuned plans fitted after all"
    for result, other in zip(ours, theirs, strict=True):
        assert_within(result, other, BOUNDS[torch.bfloat16])


def growth_in_mib(setup, call):
    """Of a new process's peak memory."""
    program = f"""
        import re, numpy as np, faltung
        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
        {setup}
        before = peak()
        {call}
        print(peak() - before)
    """
    return int(run_program(program))


def test_tuning_a_crop_takes_memory_for_the_crop_alone():
    setup = "volume = np.zeros((1, 8, 6000, 6000), 'f4')"  # Its pages are never touched.
    call = "faltung.conv(volume[..., :64, :64], np.ones((8, 8, 3, 3), 'f4'))"
    assert growth_in_mib(setup, call) < 100


def test_tuning_in_the_drop_in_keeps_to_max_workspace():
    setup = "import torch; faltung.torch.enable(max_workspace=1 << 20)"
    call = "torch.conv1d(torch.ones(1, 1, 30000).double(), torch.ones(1, 1, 4096).double())"
    assert growth_in_mib(setup, call) < 100
