"""The benchmark's own arithmetic and its handling of results. Nothing here judges a time."""

import contextlib
import csv
import math
import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import faltung
from bench import checks, layers, policies, search, startup
from bench.__main__ import main
from bench.suite import BenchError, Layer
from bench.trainings import TRAININGS, Training
from cases import ShuffledFilter, aten

SUITE = """\
family,name,batch,cpu_batch,in_channels,out_channels,size,kernel,stride,padding,dilation,groups,transposed
small,plain,2,2,4,4,9x8,3,2,1,1,2,0
small,broken,2,2,4,4,9x8,3,2,1,1,3,0
other,up,2,2,4,2,7,4,2,1,1,1,1
"""


@pytest.fixture
def suite(tmp_path):
    (tmp_path / "suite.csv").write_text(SUITE)
    return ["--suite", str(tmp_path / "suite.csv"), "--rounds", "1", "--device", "cpu"]


def read(path):
    with path.open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("transposed", [False, True])
def test_multiply_adds_leave_out_the_padding(transposed):
    layer = Layer("", "", 2, 4, 6, (9, 5), (3, 2), (2, 1), (2, 1), (1, 2), 2, transposed)
    y = aten.convolution(torch.ones(layer.x), torch.ones(layer.w), None, *layer.geometry)
    assert (layer.y, layer.multiply_adds) == (y.shape, y.sum())


def test_a_failing_row_is_reported_and_the_others_are_kept(suite, tmp_path, capsys):
    results, again = tmp_path / "results.csv", tmp_path / "again.csv"
    assert main([*suite, "--mode", "f32-last", "--csv", str(results)]) == 1
    assert "broken f32-last FAILED" in capsys.readouterr().out
    rows = read(results)
    assert [row["name"] for row in rows] == ["plain", "up"]
    for row in rows:
        ratio = float(row["pytorch_us"]) / float(row["faltung_us"])
        assert math.isclose(float(row["speedup"]), ratio, rel_tol=1e-4)

    rest = ["--family", "other", "--mode", "f32-last", "--peer", str(results), "--plan-ahead"]
    assert main([*suite, *rest, "--csv", str(again)]) == 0
    assert [row["forward_us"] for row in read(again)] == [rows[1]["forward_us"]]

    pytest.importorskip("matplotlib")
    assert main(["chart", str(results), str(tmp_path / "chart.svg")]) == 0
    assert "small" in (tmp_path / "chart.svg").read_text()


def test_borders_are_timed_for_the_padded_layers_that_are_not_transposed(suite, tmp_path):
    results = tmp_path / "results.csv"
    chosen = ["--layer", "plain", "up", "--mode", "f32-last"]
    assert main(["borders", *suite, *chosen, "--csv", str(results)]) == 0
    (row,) = read(results)
    assert (row["name"], list(row)[3:]) == ("plain", ["reflect", "circular"])


def test_a_chart_of_steps_gives_each_file_its_mean(tmp_path):
    pytest.importorskip("matplotlib")
    eager, compiled, image = (tmp_path / name for name in ("eager.csv", "compiled.csv", "c.svg"))
    eager.write_text("model,speedup\na,1\nb,4\n")
    compiled.write_text("model,speedup\na,nan\nb,3\n")
    assert main(["chart", "--steps", str(eager), str(compiled), str(image)]) == 0
    assert "eager: 2.00x" in image.read_text()
    assert "compiled: 3.00x" in image.read_text()


def test_double_backward_is_measured_on_both_sides(suite, tmp_path):
    assert main(["double-backward", *suite, "--layer", "up", "--csv", str(tmp_path / "r.csv")]) == 0
    assert all({"pytorch_ratio", "faltung_ratio"} <= row.keys() for row in read(tmp_path / "r.csv"))


def test_training_calls_are_timed_only_with_the_right_bias_gradient(suite, tmp_path):
    command = ["training", *suite, "--layer", "up", "plain", "--csv", str(tmp_path / "r.csv")]
    assert main(command) == 0
    assert len(read(tmp_path / "r.csv")) == 4

    sides = {"pytorch": contextlib.nullcontext, "faltung": torch.no_grad}
    works = [lambda t: [t["dy"], t["dy"].sum(0) + torch.is_grad_enabled()]]
    with pytest.raises(BenchError, match="db differs"):
        checks.check_sides(("y", "db"), sides, works, {"dy": torch.ones(2, 3)})


def test_two_policies_are_compared_pass_by_pass(suite, monkeypatch, tmp_path):
    # They share the weight pass's recipe, which the second one's report therefore lists first.
    sides = {name: {"solvers": f"cpu.{name},cpu.gemm_weight"} for name in ("gemm", "reference")}
    monkeypatch.setattr(search, "run", lambda args: policies.compare(args, **sides))
    rows = ["--layer", "plain", "--mode", "f32-last", "--search", "estimate"]
    assert main(["search", *suite, *rows, "--csv", str(tmp_path / "r.csv")]) == 0
    (row,) = read(tmp_path / "r.csv")
    changes = re.sub(r"\[.*?\]", "", row["differences"]).split(" | ")
    assert changes == ["cpu.gemm -> cpu.reference"] * 2


def test_an_unknown_name_lists_the_known_ones(suite, capsys):
    with pytest.raises(SystemExit):
        main([*suite, "--family", "smal"])
    assert "'smal' matches none of small, other" in capsys.readouterr().err


@pytest.fixture
def jax_on_the_cpu(monkeypatch):
    jax = pytest.importorskip("jax")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")  # The commands set it.
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.parametrize(("cap", "note"), [("60", ""), ("1e-9", "lower bound")])
def test_xla_is_timed_up_to_its_cap(cap, note, suite, jax_on_the_cpu, tmp_path):
    rows = ["--layer", "up", "--mode", "f32-last", "--search", "estimate", "--cap", cap]
    assert main(["beside", "jax", *suite, *rows, "--csv", str(tmp_path / "r.csv")]) == 0
    (row,) = read(tmp_path / "r.csv")
    assert (row["note"], row["stock_us"] == "0.001") == (note, bool(note))


def test_wrong_results_are_caught():
    layer = Layer("", "", 2, 4, 4, (9,), (3,), (1,), (1,), (1,), 1, False)
    t = {"dy": torch.randn(layer.y), "x": torch.randn(layer.x), "w": torch.randn(layer.w)}
    y, dx, dw = (
        work(t) for work in layers.works_of(layer, ["forward", "grad_input", "grad_weight"])
    )
    checks.check_adjoint([(y, t["dy"]), (dx, t["x"]), (dw, t["w"])])
    with pytest.raises(BenchError, match="disagree"):
        checks.check_adjoint([(y, t["dy"]), (dx.flip(2), t["x"]), (dw, t["w"])])
    for wrong in (y * 1.001, y * math.nan):
        with pytest.raises(BenchError, match="differs"):
            checks.check_against("y", wrong, y)


class Residual(nn.Module):
    """Its branch starts switched off, as in timm's models."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 8, 4, stride=4), nn.Linear(8, 1000)
        self.branch = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=2), nn.BatchNorm2d(8))
        nn.init.zeros_(self.branch[1].weight)

    def forward(self, x):
        x = self.stem(x)
        return self.head((x + self.branch(x)).tanh().mean((2, 3)))


@pytest.fixture
def step_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", SimpleNamespace(create_model=lambda _: Residual()))
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # The command sets it.
    tiny = Training("tiny", "first", (2, 3, 16, 16))
    monkeypatch.setitem(TRAININGS, "cpu", [tiny, replace(tiny, channels="last", penalty=True)])
    return ["steps", "--device", "cpu", "--search", "estimate"]


@pytest.mark.parametrize(
    "options", [["--steps", "2"], ["--steps", "1", "--alone", "--sides", "8", "20"]], ids=str
)
def test_every_training_that_is_timed_gets_a_row(options, step_command, tmp_path):
    assert main([*step_command, *options, "--csv", str(tmp_path / "steps.csv")]) == 0
    rows = read(tmp_path / "steps.csv")
    assert [row["model"] for row in rows] == ["tiny-first", "tiny-last-penalty"]


def test_a_training_with_a_shuffled_filter_fails(step_command, monkeypatch, capsys):
    monkeypatch.setattr(faltung.torch, "enabled", lambda **_: ShuffledFilter())
    assert main([*step_command, "--steps", "1"]) == 1
    assert capsys.readouterr().out.count("FAILED: BenchError: the gradient of") == 2


def test_a_run_is_near_its_final_speed_only_after_its_last_slow_stretch():
    row = startup.summary([3.0] + [0.1] * 20 + [0.2] * 10 + [0.1] * 40)
    assert row == pytest.approx(
        {"first_s": 3, "near_final_s": 6.8, "tuned_s": 9, "final_ms": 100}, abs=0.11
    )
