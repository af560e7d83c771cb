"""Batch, instance and group norm through the drop-in, against PyTorch's own."""

import contextlib
import copy
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import faltung
from cases import BOUNDS, assert_within, aten, channels_last, run_program

LAYERS = {
    "batch": lambda rank, c: getattr(nn, f"BatchNorm{rank}d")(c),
    "batch, averaged": lambda rank, c: getattr(nn, f"BatchNorm{rank}d")(c, momentum=None),
    "batch, bare": lambda rank, c: getattr(nn, f"BatchNorm{rank}d")(c, affine=False),
    "batch, untracked": lambda rank, c: getattr(nn, f"BatchNorm{rank}d")(
        c, track_running_stats=False
    ),
    "sync": lambda _, c: nn.SyncBatchNorm(c),
    "instance": lambda rank, c: getattr(nn, f"InstanceNorm{rank}d")(c),
    "instance, tracked": lambda rank, c: getattr(nn, f"InstanceNorm{rank}d")(
        c, affine=True, track_running_stats=True
    ),
    "group": lambda _, c: nn.GroupNorm(3, c),
    "group, bare": lambda _, c: nn.GroupNorm(2, c, affine=False),
}
SIZES = {1: (4, 6, 33), 2: (3, 12, 7, 9), 3: (2, 6, 4, 5, 6)}


def make_layer(name, rank):
    layer = LAYERS[name](rank, SIZES[rank][1])
    for parameter in layer.parameters():
        nn.init.uniform_(parameter, 0.5, 2)
    return layer


def assert_norms_served():
    norms = faltung.torch.report().norms
    assert norms
    assert all(row.code == "own" for row in norms), norms


def train_and_evaluate(layer, batches):
    """Every result of three steps of training and one of evaluation, by name."""
    results = {}
    for step, (x, dy) in enumerate(batches):
        inputs = {"x": x.detach().requires_grad_(), **dict(layer.named_parameters())}
        y = results[f"y {step}"] = layer.train(step < 3)(inputs["x"])
        gradients = torch.autograd.grad(y, list(inputs.values()), dy)
        results |= {f"d{name} {step}": g for name, g in zip(inputs, gradients, strict=True)}
    return results | dict(layer.named_buffers())


@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_training_and_evaluation_match_fp64(name, dtype, device):
    for rank, last, mixed in itertools.product(SIZES, [False, True], {False, dtype.itemsize == 2}):
        if mixed and name.startswith("group") and device == "cuda":
            continue  # PyTorch has no such kernel.
        arrange = channels_last if last else torch.clone
        batches = [
            [arrange(torch.randn(SIZES[rank]).add(mean).to(device, dtype)) for mean in (1, 0)]
            for _ in range(4)
        ]
        layer = make_layer(name, rank).to(device, torch.float32 if mixed else dtype)
        wide = [[t.cpu().double().contiguous() for t in pair] for pair in batches]
        exact = train_and_evaluate(copy.deepcopy(layer).cpu().double(), wide)
        theirs = train_and_evaluate(copy.deepcopy(layer), batches)
        with faltung.torch.enabled():
            ours = train_and_evaluate(layer, batches)
            assert_norms_served()
        for what, result in ours.items():
            assert (result.dtype, result.stride()) == (theirs[what].dtype, theirs[what].stride()), (
                what
            )
            # Without f32 beside 16 bits, the statistics are rounded before they are used.
            rounds_twice = dtype.itemsize == 2 and (not mixed or name.startswith("instance"))
            assert_within(result, exact[what], BOUNDS[dtype] * (1 + rounds_twice), what)


def odd_tensor(sizes, draw, device):
    """In any order of axes, sometimes with gaps, and sometimes unaligned."""
    rank = len(sizes)
    order = draw.choice(
        [range(rank), [0, *range(2, rank), 1][:rank], draw.sample(range(rank), rank)]
    )
    gaps = draw.choice([0, 0, 0, 1])
    stored = [sizes[axis] + gaps for axis in order]
    flat = torch.randn(1 + torch.Size(stored).numel(), device=device)
    whole = (flat[1:] if draw.random() < 0.2 else flat[:-1]).view(stored)
    return whole.permute([list(order).index(a) for a in range(rank)])[tuple(map(slice, sizes))]


def test_any_strides_give_the_results_and_strides_of_pytorch(device):
    draw, other_strides = random.Random(1), []
    for _ in range(400):
        sizes = [draw.choice([1, 4, 5]), draw.choice([1, 2, 6])]
        sizes += [draw.choice([1, 1, 4, 5]) for _ in range(draw.randint(0, 3))]
        if torch.Size(sizes).numel() // sizes[1] < 4:
            continue
        x, dy = (odd_tensor(sizes, draw, device) for _ in "xy")
        weight, bias = (odd_tensor(sizes[1:2], draw, device) for _ in "wb")
        kind = draw.choice(["train", "eval", "group"] if x[0].numel() >= 4 else ["train", "eval"])
        with_cudnn = draw.random() < 0.5

        def run(x=x, dy=dy, weight=weight, bias=bias, kind=kind, with_cudnn=with_cudnn):
            inputs = [each.detach().requires_grad_() for each in (x, weight, bias)]
            running = [torch.full_like(weight, 2) for _ in "mv"]
            if kind == "group":
                y = F.group_norm(inputs[0], 1, *inputs[1:])
            else:
                with torch.backends.cudnn.flags(enabled=with_cudnn):
                    y = F.batch_norm(inputs[0], *running, *inputs[1:], training=kind == "train")
            return y, *torch.autograd.grad(y, inputs, dy), *running

        theirs = run()
        with faltung.torch.enabled():
            ours = run()
            assert_norms_served()
        case = f"{kind} {with_cudnn} {sizes} x {x.stride()} dy {dy.stride()}"
        if (strides := [t.stride() for t in ours]) != (wanted := [t.stride() for t in theirs]):
            other_strides.append(f"{case}: {strides[:2]}, not {wanted[:2]}")
        # PyTorch's own values are wrong for some of these strides.
        exact = run(
            *(
                t.cpu().double().clone(memory_format=torch.contiguous_format)
                for t in (x, dy, weight, bias)
            )
        )
        for result, other in zip(ours, exact, strict=True):
            torch.testing.assert_close(result.cpu().double(), other, rtol=1e-4, atol=1e-4, msg=case)
    assert not other_strides, "\n".join(other_strides)


@pytest.mark.parametrize("last", [False, True])
def test_a_mean_of_a_thousand_deviations(last, device):
    x = (1000 + torch.randn(8, 4, 64, 64, device=device)).to(
        memory_format=torch.channels_last if last else torch.contiguous_format
    )
    layer = nn.BatchNorm2d(4, momentum=1, device=device)
    with faltung.torch.enabled():
        y = layer(x)
        assert_norms_served()
    assert_within(layer.running_var, x.double().var((0, 2, 3)), 2e-5)
    assert_within(y, F.batch_norm(x.double(), None, None, training=True), 1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["batch", "instance, tracked", "group"])
def test_either_side_can_go_back_through_the_others_forward_pass(name, dtype, device):
    for training, last in itertools.product([True, False], repeat=2):
        layer = make_layer(name, 2).to(device, dtype if name == "group" else None).train(training)
        x, dy = (torch.randn(SIZES[2], device=device, dtype=dtype) for _ in "xy")
        inputs = [(channels_last(x) if last else x).requires_grad_(), *layer.parameters()]
        results = []
        for forward, backward in itertools.product(
            [contextlib.nullcontext, faltung.torch.enabled], repeat=2
        ):
            with forward():
                y = layer(inputs[0])
            with backward():
                results.append(torch.autograd.grad(y, inputs, dy))
        for gradients in results[1:]:
            for result, other in zip(gradients, results[0], strict=True):
                assert_within(result, other, 2 * BOUNDS[dtype])


@pytest.mark.parametrize("name", ["batch", "instance", "group"])
def test_derivatives_of_the_second_order_and_in_forward_mode(name, device):
    layer = make_layer(name, 1).to(device, torch.float64)
    x = torch.randn(2, 6, 3, device=device, dtype=torch.float64, requires_grad=True)
    with faltung.torch.enabled():
        assert torch.autograd.gradcheck(layer, x, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(layer, x)
        assert_norms_served()


def test_the_operators_of_exported_programs_are_served(device):
    x = torch.randn(SIZES[2], device=device)

    def run():
        running = torch.ones(2, 12, device=device).unbind()
        return (
            *aten._native_batch_norm_legit(x, None, None, *running, True, 0.5, 1e-3),
            *aten._native_batch_norm_legit(x, None, None, True, 0.5, 1e-3),
            aten._native_batch_norm_legit_no_training(x, None, None, *running, 0.5, 1e-3)[0],
            *running,
        )

    theirs = run()
    with faltung.torch.enabled():
        for result, other in zip(run(), theirs, strict=True):
            assert_within(result, other, 1e-5)
        assert sum(row.calls for row in faltung.torch.report().norms if row.code == "own") == 3


MISTAKES = {
    "no running statistics": lambda x, v: F.batch_norm(x, None, None),
    "a short weight": lambda x, v: F.batch_norm(x, v, v.clone(), v[:2], training=True),
    "another dtype": lambda x, v: F.batch_norm(x, None, None, v.double(), v.double(), True),
    "one running statistic": lambda x, v: F.batch_norm(x, v, None, training=True),
    "integers": lambda x, v: F.batch_norm(x.int(), None, None, training=True),
    "uneven groups": lambda x, v: F.group_norm(x, 3),
    "a narrow weight": lambda x, v: F.group_norm(x, 2, v.half(), v.half()),
    "false sizes": lambda x, v: aten.native_group_norm(x, None, None, 2, 4, 99, 2, 1e-5),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_raises_what_pytorch_raises(name, device):
    tensors = torch.randn(2, 4, 5, device=device), torch.ones(4, device=device)
    with pytest.raises((RuntimeError, ValueError)) as theirs:
        MISTAKES[name](*tensors)
    with faltung.torch.enabled(), pytest.raises(theirs.type) as ours:
        MISTAKES[name](*tensors)
    assert str(ours.value) == str(theirs.value)


def test_a_changing_momentum_is_no_new_call(unprepared, monkeypatch, device):
    layer, x = make_layer("batch, averaged", 2).to(device), torch.randn(SIZES[2], device=device)
    with faltung.torch.enabled():
        layer(x)
        monkeypatch.setattr(faltung.torch._calls, "_run", None)
        layer(x + 2)
    assert_within(layer.running_mean, x.mean((0, 2, 3)) + 1, 1e-5)


def test_norms_can_be_left_to_pytorch(device):
    model = nn.Sequential(nn.Conv2d(12, 12, 1), make_layer("batch", 2)).to(device)
    x = torch.randn(SIZES[2], device=device)
    with faltung.torch.enabled(norms=False):
        model(x)
        assert faltung.torch.report()
        assert not faltung.torch.report().norms
        with faltung.torch.enabled():
            model(x)
        model(x)
        assert [row.calls for row in faltung.torch.report().norms] == [1]
        assert "batch_norm c=12" in str(faltung.torch.report())
    with pytest.raises(faltung.ArgumentError, match="norms: expected bool"):
        faltung.torch.enable(norms="no")


def test_a_workspace_that_is_not_allowed_leaves_the_call_to_pytorch(device):
    x = torch.randn(SIZES[2], device=device)
    with faltung.torch.enabled(max_workspace=0):
        F.group_norm(x, 3)
        ((_, code, reason, _),) = faltung.torch.report().norms
    assert (code, "workspace" in reason) == ("pytorch", True)


def test_compare_names_the_norms_and_moves_their_statistics_once_for_each_step(device):
    model = nn.Sequential(make_layer("batch", 2), make_layer("group, bare", 2)).to(device)
    x = torch.randn(SIZES[2], device=device) + 1
    model[0].momentum = 0.01
    comparison = faltung.torch.compare(lambda: model(x).pow(3).sum().backward(), model)
    assert [each.name for each in comparison.modules] == ["0", "1"]
    assert 0 < comparison.difference < 1e-3
    moved = 1 - 0.99 ** int(model[0].num_batches_tracked)
    assert_within(model[0].running_mean, moved * x.mean((0, 2, 3)), 1e-5)


def test_pytorch_stands_in_while_the_kernels_compile_but_not_in_a_capture(gpu):
    run_program("""
        import torch, faltung.torch
        faltung.torch.enable()
        x = torch.randn(4, 8, 100, device="cuda")
        def code_of(work):
            faltung.torch.disable(), faltung.torch.enable(), work()
            return [row.code for row in faltung.torch.report().norms]
        assert code_of(lambda: torch.group_norm(x, 2)) == ["pytorch"]
        faltung.torch.wait()
        assert code_of(lambda: torch.group_norm(x, 2)) == ["own"]
        x, results = x.double(), []
        def capture():
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                results.append(torch.group_norm(x, 2))
            graph.replay()
        assert code_of(capture) == ["own"]
        with faltung.torch.disabled():
            torch.testing.assert_close(results[0], torch.group_norm(x, 2))
    """)
