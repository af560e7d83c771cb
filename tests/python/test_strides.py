"""The drop-in's results have PyTorch's strides, even on axes of extent one, as DDP expects."""

import random

import pytest
import torch
from torch import nn

import faltung
from cases import BOUNDS, Case, assert_served, assert_within, aten
from faltung._operations import BACKWARD, DOUBLE_BACKWARD, FORWARD
from faltung.torch._pytorch_layouts import layouts_like_pytorch
from faltung.torch._request import in_full


def draw_case(draw):
    """Most have an extent of one somewhere, so that some tensor is dense in both orders."""
    transposed, groups = draw.random() < 0.3, draw.choice([1, 1, 2, 3])
    channels, filters = draw.choice([1, 1, 2, 3]), draw.choice([1, 1, 2, 4])
    pointwise, one_output = draw.random() < 0.3, draw.random() < 0.25
    axes = []
    for _ in range(draw.randint(1, 3)):
        kernel, dilation = 1 if pointwise else draw.randint(1, 3), draw.choice([1, 1, 1, 2])
        stride, span = 1 if pointwise else draw.choice([1, 1, 2]), dilation * (kernel - 1) + 1
        size = (1 if transposed else span) + (0 if one_output else draw.choice([0, 1, 3]))
        extra = draw.randrange(max(stride, dilation)) if transposed else 0
        axes.append((size, kernel, stride, draw.choice([0, 0, (span - 1) // 2]), dilation, extra))
    size, kernel, stride, padding, dilation, extra = zip(*axes, strict=True)
    if max(kernel) == 1 and max(stride) > 1:
        return draw_case(draw)  # PyTorch's own kernel may crash on it.
    x = (draw.choice([1, 2, 2, 16]), groups * channels, *size)
    w = (x[1], filters, *kernel) if transposed else (groups * filters, channels, *kernel)
    return Case(x, w, stride, padding, dilation, transposed, extra, groups)


def laid_out(draw, tensor):
    """The same values with the channels first or last, in any order, or as a slice."""
    axes = list(range(tensor.dim()))
    first, last = axes, [0, *axes[2:], *axes[1:2]]
    order = draw.choice([first] * 3 + [last] * 4 + [draw.sample(axes, len(axes))])
    gaps = draw.random() < 0.1
    strides, step = [0] * len(axes), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= tensor.shape[axis] + gaps * draw.randint(0, 1)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def trials(count, seed, device, monkeypatch):
    """Yields calls of the three operators, and what PyTorch gives. Its switches vary meanwhile."""
    draw = random.Random(seed)
    library = torch.backends.cudnn if device == "cuda" else torch.backends.mkldnn
    for _ in range(count):
        case = draw_case(draw)
        t = case.tensors(draw.choice([torch.float32, *BOUNDS]), device)
        t = {name: laid_out(draw, tensor) for name, tensor in t.items()}
        t |= dict.fromkeys(draw.sample(["ddx", "ddw", "ddb"], draw.randint(0, 2)))
        mask = draw.choice([[True] * 3, [True] * 3, [True, False, False], [False, True, True]])
        torch.set_num_threads(draw.choice([1, 2]))
        monkeypatch.setattr(library, "enabled", draw.random() < 0.8)
        try:
            theirs = run(case, t, mask)
        except RuntimeError as error:
            if "contiguous" not in str(error):  # PyTorch itself fails on a few of these layouts.
                raise
        else:
            yield case, t, mask, theirs


def run(case, t, mask):
    first = aten.convolution_backward(t["dy"], t["x"], t["w"], t["b"].shape, *case.geometry, mask)
    second = aten._convolution_double_backward(
        t["ddx"], t["ddw"], t["ddb"], t["dy"], t["w"], t["x"], *case.geometry, [True] * 3
    )
    return {
        FORWARD: [case.conv(t["x"], t["w"], t["b"])],
        BACKWARD: [result if want else None for result, want in zip(first, mask, strict=True)],
        DOUBLE_BACKWARD: second,
    }


def mismatches(case, t, theirs, operation, strides):
    given = ", ".join(f"{n} {t[n].stride()}" for n in operation.inputs if t.get(n) is not None)
    switches = f"cudnn={torch.backends.cudnn.enabled} mkldnn={torch.backends.mkldnn.enabled}"
    return [
        f"{operation.kind.name} {name} {tuple(result.shape)}: PyTorch {result.stride()}, faltung "
        f"{strides[name]}\n    {case!r}\n    {result.dtype}, {switches}, {given}"
        for name, result in zip(operation.outputs, theirs[operation], strict=True)
        if result is not None and result.stride() != strides[name]
    ]


def test_predicted_strides_are_those_of_pytorch(device, monkeypatch):
    """Nothing of faltung's is compiled or run, so this can try many."""
    found, tried, count = [], 0, 600 if device == "cpu" else 400
    for case, t, _, theirs in trials(count, 3, device, monkeypatch):
        tried += 1
        given = {name: tensor for name, tensor in t.items() if tensor is not None}
        for operation, results in theirs.items():
            wanted = [result is not None for result in results]
            geometry = in_full(case.geometry, len(case.x) - 2)
            layouts = layouts_like_pytorch(operation, given, geometry, wanted)
            strides = {name: layout.strides for name, layout in layouts.items()}
            found += mismatches(case, t, theirs, operation, strides)
    assert tried > 0.9 * count
    if found:
        pytest.fail("\n".join([f"{len(found)} in {tried} trials:", *found[:40]]), pytrace=False)


@pytest.mark.parametrize("recorded", [False, True], ids=["direct", "recorded"])
def test_results_have_the_strides_of_pytorch(recorded, device, monkeypatch):
    found = []
    for case, t, mask, theirs in trials(100 if device == "cpu" else 6, 4, device, monkeypatch):
        t["dy"].requires_grad_(recorded)
        with faltung.torch.enabled(search="estimate"):
            ours = run(case, t, mask)
        assert_served()
        for operation, results in ours.items():
            named = {n: r for n, r in zip(operation.outputs, results, strict=True) if r is not None}
            found += mismatches(
                case, t, theirs, operation, {n: r.stride() for n, r in named.items()}
            )
        if t["x"].dtype == torch.float64:
            torch.testing.assert_close(list(ours.values()), list(theirs.values()))
    if found:
        pytest.fail("\n".join(found[:40]), pytrace=False)


def test_calls_that_differ_only_on_an_axis_of_extent_one_are_told_apart(device):
    x, w = torch.randn(2, 4, 5, 5, device=device), torch.randn(4, 4, 1, 1, device=device)
    weights = [w, w.to(memory_format=torch.channels_last)]
    theirs = [torch.conv2d(x, w).stride() for w in weights]
    assert theirs[0] != theirs[1]
    with faltung.torch.enabled(search="estimate"):
        assert [torch.conv2d(x, w).stride() for w in weights] == theirs


@pytest.mark.parametrize("threads", [1, 2])
def test_a_pointwise_weight_gradient_on_a_channels_last_input(threads, device):
    torch.set_num_threads(threads)
    layer = nn.Conv2d(16, 16, 1, device=device)
    x = torch.randn(2, 16, 32, 32, device=device).to(memory_format=torch.channels_last)
    (theirs,) = torch.autograd.grad(layer(x).sum(), layer.weight)
    with faltung.torch.enabled(search="estimate"):
        (ours,) = torch.autograd.grad(layer(x).sum(), layer.weight)
    assert ours.stride() == theirs.stride()
    assert_within(ours, theirs, BOUNDS[torch.float32])
