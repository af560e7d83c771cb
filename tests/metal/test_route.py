"""The drop-in's route for `mps`. A Linux build of PyTorch has no such tensors, so these tests send
the CPU's to the kernels that are registered for that dispatch key."""

import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import bench.__main__
import faltung
import stand_in
from faltung import __main__ as command_line
from faltung.torch import _metal, _metal_host

aten = torch.ops.aten
MPS = torch.DispatchKeySet(torch.DispatchKey.MPS)
SWITCHES = (False, False, True, False)


class AsOnMps(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is aten.convolution.default:
            return aten._convolution.default.redispatch(MPS, *args, *SWITCHES)
        if operator is aten.convolution_backward.default:
            return operator.redispatch(MPS, *args)
        return operator(*args, **kwargs or {})


@pytest.fixture
def winner(monkeypatch):
    """Sets which side the stopwatch favours."""

    def choose(side):
        def seconds(work):
            work()
            return float((work.func is _metal._run) != (side == "faltung"))

        monkeypatch.setattr(_metal, "_seconds", seconds)

    choose("faltung")
    return choose


LAYERS = {
    "dense": (torch.nn.Conv2d, (16, 20, 3), {"padding": 1, "stride": 2}, (2, 16, 7, 6)),
    "depthwise": (torch.nn.Conv1d, (6, 6, 5), {"groups": 6, "dilation": 2}, (2, 6, 30)),
    "transposed": (
        torch.nn.ConvTranspose3d,
        (4, 6, 3),
        {"groups": 2, "stride": 2},
        (1, 4, 3, 3, 3),
    ),
}


def derivatives(layer, x):
    tensors = [x, *layer.parameters()]
    y = layer(x)
    first = torch.autograd.grad(y.square().sum(), tensors, create_graph=True)
    return y, *first, *torch.autograd.grad(sum(each.square().sum() for each in first), tensors)


def rows_on_mps():
    """PyTorch's own kernel for a layer may convolve again, on the CPU's key."""
    return [row for row in faltung.torch.report() if "cpu." not in row.recipe]


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("last", [False, True], ids=["first", "last"])
def test_layers_train_to_the_second_order(name, last, winner):
    kind, sizes, options, x_sizes = LAYERS[name]
    layer, x = kind(*sizes, **options), torch.randn(x_sizes)
    x = (x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x).requires_grad_()
    theirs = derivatives(layer, x)
    with faltung.torch.enabled(search="estimate"), AsOnMps():
        ours = derivatives(layer, x)
    for mine, exact in zip(ours, theirs, strict=True):
        assert (mine - exact).norm() < 1e-5 * exact.norm()
    assert ours[0].stride() == theirs[0].stride()
    assert {row.problem.split()[0] for row in rows_on_mps() if "metal." in row.recipe} == {
        "forward",
        "data",
        "weight",
    }
    assert all(row.code == "own" for row in rows_on_mps())
    assert list(_metal_host.host()._buffers) == [0]


def convolve(dtype=torch.float32, channels=4):
    x, w = torch.randn(3, 4, 9).to(dtype)[1:], torch.randn(2, channels, 3).to(dtype)
    with AsOnMps():
        y = torch.conv1d(x, w)
    with faltung.torch.disabled():
        torch.testing.assert_close(y, torch.conv1d(x.double(), w.double()).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bits_are_tuned_and_served(dtype, winner):
    with faltung.torch.enabled():
        convolve(dtype)
        convolve(dtype)
    assert [(row.recipe, row.calls) for row in rows_on_mps()] == [("metal.direct", 2)]


def test_it_is_opt_in(monkeypatch, winner):
    monkeypatch.delenv("FALTUNG_METAL")
    with faltung.torch.enabled():
        convolve()
    assert not rows_on_mps()


def test_a_layer_stays_with_pytorch_where_that_is_faster(winner):
    winner("pytorch")
    with faltung.torch.enabled(search="estimate"):
        convolve()
    assert [(row.code, "faster" in row.recipe) for row in rows_on_mps()] == [("pytorch", True)]


def test_a_layer_that_pytorch_lacks_is_served_however_slowly(monkeypatch, winner):
    def lacking(*_):
        raise NotImplementedError("not on MPS")

    winner("pytorch")
    with faltung.torch.enabled(search="estimate"), monkeypatch.context() as patch:
        patch.setattr(_metal, "original", lambda *_: lacking)
        x, w = torch.ones(1, 4, 9), torch.ones(2, 4, 3)
        with AsOnMps():
            assert torch.conv1d(x, w).eq(12).all()
            with pytest.raises(NotImplementedError):
                torch.conv1d(x.double(), w.double())


def test_a_mistake_gets_the_error_of_pytorch(winner):
    with faltung.torch.enabled(), pytest.raises(RuntimeError, match="to have 3 channels"):
        convolve(channels=3)


def with_edited_kernels(monkeypatch, old, new):
    monkeypatch.setattr(_metal_host.host(), "_libraries", {})
    monkeypatch.setattr(
        torch.mps, "compile_shader", lambda text: stand_in.compile_shader(text.replace(old, new))
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("inline float total", "inline flot total", "do not compile"),
        ("sum.done + sum.block", "sum.done", "no plan agrees with the reference"),
    ],
    ids=["does_not_compile", "is_wrong"],
)
def test_a_broken_kernel_leaves_the_call_to_pytorch_with_one_warning(
    old, new, message, monkeypatch, winner
):
    with_edited_kernels(monkeypatch, old, new)
    # No other test has this policy, so no plan that was checked earlier is found.
    with (
        faltung.torch.enabled(search="estimate", max_workspace=12345),
        pytest.warns(RuntimeWarning, match=message) as caught,
    ):
        list(map(convolve, (torch.float32, torch.float32, torch.bfloat16)))
    assert len(caught) == 1
    assert {row.code for row in rows_on_mps()} == {"pytorch"}


def test_the_command_line_checks_a_problem(monkeypatch, capfd):
    problem = "weight bf16 n=2 g=4 in=9x9 out=7x7 kernel=3 bias=y"
    monkeypatch.setattr(sys, "argv", ["faltung", "check", "--device", "metal", problem])
    monkeypatch.setattr(command_line.signal, "signal", lambda *_: None)
    assert command_line.main() == 0
    assert "bias(metal.depthwise)" in capfd.readouterr().out


def test_the_report_for_an_owner_of_a_mac(monkeypatch, tmp_path, capfd, winner):
    header = (bench.suite._SUITES["layers"]).read_text().splitlines()[0]
    (tmp_path / "layers.csv").write_text(
        f"{header}\ndepthwise,small,2,2,4,4,9x9,3x3,1x1,1x1,1x1,4,0\n"
    )
    checks = []
    monkeypatch.setattr(faltung._core, "command_line", lambda words: checks.append(words) or 0)
    with AsOnMps():
        assert bench.__main__.main(["metal", "--suite", str(tmp_path / "layers.csv")]) == 0
    assert checks == [["check", "--device", "metal"]]
    printed = capfd.readouterr().out
    assert "The runner" in printed
    assert printed.count("metal.depthwise") == 2 * 3
