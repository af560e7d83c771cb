"""causal_conv1d_fn and causal_conv1d_update, against the meanings that their package documents."""

import inspect
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import faltung
from cases import BOUNDS, assert_within
from faltung.torch import causal_conv1d_fn, causal_conv1d_update


def filtered(joined, weight, bias):
    """One result for each whole window, in fp64."""
    windows = joined.double().unfold(-1, weight.shape[1], 1)
    return F.silu((windows * weight.double()[:, None]).sum(-1) + bias.double()[:, None])


def layer(width, device, dtype=torch.float64, dim=12):
    return [
        torch.randn(s, device=device, dtype=dtype, requires_grad=True) for s in [(dim, width), dim]
    ]


def test_the_signatures_are_those_of_release_1_7():
    assert " ".join(inspect.signature(causal_conv1d_fn).parameters) == (
        "x weight bias seq_idx initial_states return_final_states final_states_out activation"
    )
    assert " ".join(inspect.signature(causal_conv1d_update).parameters) == (
        "x conv_state weight bias activation cache_seqlens conv_state_indices"
    )


@pytest.mark.parametrize(("width", "length"), [(2, 40), (4, 2), (4, 70), (33, 70)])
def test_states_go_in_and_out_with_their_gradients(width, length, device):
    wide = torch.randn(2, length, 20, device=device, dtype=torch.float64, requires_grad=True)
    x, (weight, bias) = wide[..., 4:16].transpose(1, 2), layer(width, device)
    states = torch.randn(2, 12, width - 1, device=device, dtype=x.dtype, requires_grad=True)
    out = torch.empty_like(states)
    ours = causal_conv1d_fn(x, weight, bias, None, states, True, out, "swish")
    joined = torch.cat([states, x], 2)
    exact = filtered(joined, weight, bias), joined[..., length:]
    torch.testing.assert_close(ours, exact)
    assert ours[1] is out
    assert ours[0].stride(1) == 1
    arriving = [torch.randn_like(each) for each in exact]
    torch.testing.assert_close(
        *(
            torch.autograd.grad(each, [wide, weight, bias, states], arriving)
            for each in (ours, exact)
        )
    )


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("has_states", [False, True], ids=["plain", "states"])
def test_seq_idx_parts_sequences_and_marks_padding(compiled, has_states, device):
    seq_idx = torch.tensor(
        [[0, 0, 0, 0, 0, 1, 2, 2, 2], [2, 2, 7, 7, 7, 7, 7, -1, -1]], device=device
    ).int()
    x = torch.randn(2, 12, 9, device=device, dtype=torch.float64, requires_grad=True)
    weight, bias = layer(4, device)
    states = torch.randn(2, 12, 3).to(x) if has_states else None
    function = (
        torch.compile(causal_conv1d_fn, backend="aot_eager", fullgraph=True)
        if compiled
        else causal_conv1d_fn
    )
    y = function(x, weight, bias, seq_idx, states, activation="silu")

    exact = torch.zeros_like(y)
    for sample, start, end in [(0, 0, 5), (0, 5, 6), (0, 6, 9), (1, 0, 2), (1, 2, 7)]:
        before = states[sample] if has_states and start == 0 else x.new_zeros(12, 3)
        exact[sample, :, start:end] = filtered(
            torch.cat([before, x[sample, :, start:end]], 1), weight, bias
        )
    torch.testing.assert_close(y, exact)
    dy = torch.randn_like(y)
    torch.testing.assert_close(
        *(torch.autograd.grad(each, [x, weight, bias], dy) for each in (y, exact))
    )


def test_the_result_has_the_dtype_of_x_whatever_the_weights_and_autocast(device):
    weight, bias = layer(4, device, torch.float32)
    for dtype in (torch.float32, torch.bfloat16):
        x = torch.randn(1, 12, 30, device=device, dtype=dtype)
        with torch.autocast(device, torch.float16):
            y = causal_conv1d_fn(x, weight, bias, activation="silu")
        assert y.dtype == dtype
        assert_within(y, filtered(F.pad(x, (3, 0)), weight, bias), BOUNDS[dtype], "y")


@pytest.mark.parametrize("way", ["kernel", "autograd", "compiled"])
def test_decoding_follows_the_whole_sequence(way, device):
    """In a shifted state and in a ring, in rows of its own and in chosen ones."""
    step = causal_conv1d_update
    if way == "compiled":
        step = torch.compile(step, backend="aot_eager", fullgraph=True)
    cases = list(itertools.product([3, 5], [False, True], [False, True]))
    for (held, is_ring, is_indexed), dtype in zip(
        cases[-1:] if way == "compiled" else cases, itertools.cycle(BOUNDS)
    ):
        weight, bias = layer(4, device, dtype, dim=70)
        x = torch.randn(3, 70, 11, device=device, dtype=dtype)
        state = torch.zeros(5 if is_indexed else 3, 70, held, device=device, dtype=dtype)
        rows = torch.tensor([4, -1, 1], device=device).int() if is_indexed else None
        starts = torch.tensor([0, 2, 9], device=device).int()
        results = []
        with torch.set_grad_enabled(way == "autograd"):
            for first, end in itertools.pairwise([0, 1, 2, 3, 9, 11]):
                piece = x[..., first] if end - first == 1 else x[..., first:end]
                y = step(
                    piece, state, weight, bias, "silu", starts + first if is_ring else None, rows
                )
                assert (y.shape, y.requires_grad) == (piece.shape, way == "autograd")
                results.append(y.reshape(3, 70, -1))

        exact, kept = filtered(F.pad(x, (3, 0)), weight, bias), x[..., -held:].clone()
        for sample in range(3 if is_ring else 0):
            kept[sample] = kept[sample].roll(int(starts[sample]) + 11, -1)
        if is_indexed:
            exact[1] = 0
            kept = torch.stack([0 * kept[0], kept[2], 0 * kept[0], 0 * kept[0], kept[0]])
        assert_within(torch.cat(results, 2), exact, BOUNDS[dtype], f"{held} {is_ring} {is_indexed}")
        assert torch.equal(state, kept)


def test_a_step_that_has_been_seen_is_one_kernel_and_no_operator(device):
    x, state = torch.randn(2, 12, device=device), torch.zeros(2, 12, 4, device=device)
    weight, bias = layer(4, device, torch.float32)
    with faltung.torch.enabled(), torch.no_grad():
        causal_conv1d_update(x, state, weight, bias, "silu")
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            causal_conv1d_update(x, state, weight, bias, "silu")
        assert [(row.recipe, row.calls) for row in faltung.torch.report()] == [
            (f"{device}.causal[decode]", 2)
        ]
    assert "decode" in str(faltung.torch.report())
    assert [event.name for event in profile.events() if "::" in event.name] == ["faltung::decode"]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("record", [torch.jit.trace, lambda step, inputs: make_fx(step)(*inputs)])
def test_a_step_that_has_been_seen_is_still_traced(record, device):
    weight, bias = (each.detach() for each in layer(4, device, torch.float32))
    tokens = torch.randn(2, 12, 4, device=device)

    def step(x, state):
        return causal_conv1d_update(x, state.clone(), weight, bias, "silu")

    zeros = torch.zeros(2, 12, device=device), torch.zeros(2, 12, 3, device=device)
    step(*zeros)
    y = record(step, zeros)(tokens[..., 3].contiguous(), tokens[..., :3].contiguous())
    assert_within(y, filtered(tokens, weight, bias)[..., -1], 1e-5, "y")


def test_a_step_can_be_captured_in_a_graph(gpu):
    weight, bias = (each.detach() for each in layer(4, gpu, torch.float32))
    tokens, state = torch.randn(2, 12, 5, device=gpu), torch.zeros(2, 12, 3, device=gpu)
    x, graph = torch.empty(2, 12, device=gpu), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = causal_conv1d_update(x, state, weight, bias, "silu")
    for t in range(5):
        x.copy_(tokens[..., t])
        graph.replay()
    assert_within(y, filtered(tokens, weight, bias)[..., -1], 1e-5, "y")


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"activation": "relu"}, "activation: expected None, 'silu' or 'swish'"),
        ({"weight": torch.ones(5, 4)}, "weight: expected sizes"),
        ({"bias": torch.ones(5)}, "bias: expected sizes"),
        ({"conv_state": torch.ones(2, 6, 2)}, "conv_state: expected .*at least 3 positions"),
        ({"conv_state": torch.ones(3, 6, 3)}, "conv_state: expected sizes"),
        ({"conv_state": torch.ones(2, 6, 3).double()}, "conv_state: expected dtype f32"),
        ({"conv_state": torch.ones(6, 3).expand(2, 6, 3)}, "conv_state: expected .*not overlap"),
        ({"cache_seqlens": torch.ones(2).long()}, "cache_seqlens: expected int32"),
        ({"conv_state_indices": torch.ones(3).int()}, "conv_state_indices: expected sizes"),
        (
            {"conv_state_indices": torch.tensor([0, 2]).int()},
            "conv_state_indices: expected indices",
        ),
    ],
)
def test_a_bad_step_is_named_and_leaves_the_state_alone(changed, message):
    given = {"x": torch.zeros(2, 6), "conv_state": torch.ones(2, 6, 3), "weight": torch.ones(6, 4)}
    given |= changed
    for _ in range(2):
        with pytest.raises(faltung.ArgumentError, match=message):
            causal_conv1d_update(**given)
    assert given["conv_state"].eq(1).all()


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("x", torch.ones(6)),
        ("conv_state", torch.ones(2, 6, 3).half()),
        ("cache_seqlens", torch.ones(2)),
        ("conv_state_indices", torch.zeros(3).int()),
    ],
)
def test_a_bad_step_is_named_under_autograd_too(name, bad):
    given = {"x": torch.zeros(2, 6), "conv_state": torch.ones(2, 6, 3), name: bad}
    with pytest.raises(faltung.ArgumentError, match=f"^{name}: expected"):
        causal_conv1d_update(weight=torch.ones(6, 4, requires_grad=True), **given)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"x": torch.ones(6, 5)}, "x: expected sizes"),
        ({"weight": torch.ones(6, 1, 4)}, "weight: expected sizes"),
        ({"initial_states": torch.ones(2, 6, 4)}, "initial_states: expected sizes"),
        ({"initial_states": torch.ones(2, 6, 3).half()}, "initial_states: expected torch.float32"),
        ({"seq_idx": torch.ones(2, 5)}, "seq_idx: expected int32"),
        ({"seq_idx": torch.ones(2, 4).int()}, "seq_idx: expected sizes"),
        ({"seq_idx": torch.ones(2, 5).int(), "return_final_states": True}, "return_final_states"),
    ],
)
def test_a_bad_call_is_named(changed, message):
    with pytest.raises(faltung.ArgumentError, match=message):
        causal_conv1d_fn(**{"x": torch.ones(2, 6, 5), "weight": torch.ones(6, 4)} | changed)
