"""The `faltung` command, run as a user runs it."""

import json
import os
import pty
import re
import subprocess
import sys

import pytest

PROBLEM = "forward f32 n=2 g=1 c=4 k=8 in=12x12 out=10x10 kernel=3x3 x=first w=first y=first"
OTHER = "weight bf16 n=2 g=4 c=1 k=1 in=9 out=7 kernel=3 x=last w=first y=last bias=y"
LAYER = "import faltung, numpy; faltung.conv(numpy.ones((2, 4, 12, 12)), numpy.ones((8, 4, 3, 3)))"
DROP_IN = """import faltung, torch
faltung.torch.enable(vendor=False)
torch.conv2d(torch.ones(2, 4, 12, 12), torch.ones(8, 4, 3, 3))"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FALTUNG_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def faltung(*arguments, status=0, **keywords):
    keywords = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | keywords
    done = subprocess.run([sys.executable, "-m", "faltung", *arguments], **keywords)
    assert done.returncode == status, done.stderr
    return done


def rows(*arguments, **keywords):
    return json.loads(faltung(*arguments, "--json", **keywords).stdout)


def logged(script):
    environment = os.environ | {"FALTUNG_LOG": "1", "OMP_NUM_THREADS": "1"}
    return subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
    ).stderr


def test_info_lists_what_is_there_and_why_the_rest_is_not(cache):
    info = {row["name"]: row for row in rows("info")}
    assert info["cache"]["detail"] == str(cache)
    assert info["cpu"]["available"] == info["cpu.reference"]["available"] == "yes"
    assert all(info[name]["detail"] for name in ("cuda:0", "cuda.cudnn"))


def test_explain_gives_each_solver_a_recipe_or_a_refusal():
    answers = rows("explain", *PROBLEM.split(), "--solvers", "cpu.reference")
    assert all((row["recipe"] is None) != (row["refusal"] is None) for row in answers)
    assert all("cpu.reference" in row["recipe"] for row in answers if row["recipe"])
    assert "no solver" in faltung("explain", PROBLEM, "--solvers", "none", status=1).stderr


@pytest.mark.parametrize("problem", [PROBLEM, OTHER])
def test_check_holds_every_candidate_against_the_reference(problem, device):
    results = rows("check", problem, "--device", device)
    assert len(results) > 1
    assert all(row["result"] == "ok" and 0 < row["error"] <= row["bound"] for row in results)


def test_check_without_a_problem_runs_the_edge_cases():
    (row,) = rows("check", "--solvers", "cpu.depthwise*")
    assert row["result"] == "ok"
    assert int(row["recipe"].removesuffix(" plans")) > 100
    assert "no solver" in faltung("check", "--solvers", "none", status=1).stderr


def test_amd_is_opt_in(monkeypatch):
    monkeypatch.delenv("FALTUNG_AMD", raising=False)
    assert "FALTUNG_AMD=1" in faltung("check", "--device", "hip", status=1).stderr


def test_bench_lists_the_fastest_first():
    times = [row["time_us"] for row in rows("bench", PROBLEM)]
    assert len(times) > 1
    assert times == sorted(times)


@pytest.mark.parametrize(("script", "flags"), [(LAYER, []), (DROP_IN, ["--no-vendor"])])
def test_a_log_tunes_the_run_that_wrote_it(script, flags, tmp_path, monkeypatch):
    log = logged(script)
    assert " us " in log  # Candidates were timed.
    monkeypatch.setenv("FALTUNG_CACHE_DIR", str(tmp_path / "another"))
    (tuned,) = rows("tune", "-", "--threads", "1", *flags, input=log)
    (line,) = logged(script).splitlines()
    assert line.startswith(f"{tuned['problem']}  # {tuned['recipe']}")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_may_be_typed_and_saved_in_any_way(encoding, tmp_path):
    typed = PROBLEM.upper().replace("=", " = ").replace("12X12", "12 \N{MULTIPLICATION SIGN} 12")
    typed = typed if encoding != "utf-16" else typed.replace("\N{MULTIPLICATION SIGN}", "x")
    text = f"# Größen\r\n\r\n\t{typed}  # The stem.\r\n  \r\n{PROBLEM}\r\n{OTHER}"
    (tmp_path / "layers.txt").write_bytes(text.encode(encoding))
    assert [row["problem"] for row in rows("tune", tmp_path / "layers.txt")] == [PROBLEM, OTHER]


def test_bad_lines_are_named_and_nothing_is_tuned(cache, tmp_path):
    path = tmp_path / "layers.txt"
    path.write_text(f"{PROBLEM}\n\n{PROBLEM} stride=0\nbackward f32\n")
    assert faltung("tune", path, status=2).stderr.splitlines() == [
        f"faltung: {path}:3: stride: expected at least 1, got 0",
        f'faltung: {path}:4: pass: expected forward, data or weight, got "backward"',
    ]
    assert not cache.exists()


def test_tune_shows_its_progress_on_a_terminal():
    reader, terminal = pty.openpty()
    faltung("tune", "-", input=f"{PROBLEM}\n{OTHER}", stderr=terminal)
    assert b"] 1 of 2" in os.read(reader, 4096)


def test_tune_fails_if_its_results_cannot_be_kept(cache):
    cache.write_text("a file, where the folder should be")
    assert "FALTUNG_CACHE_DIR" in faltung("tune", "-", input=PROBLEM, status=1).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Examples:"),
        (["explain"], "PROBLEM is required"),
        (
            ["check", PROBLEM, "--device", "tpu"],
            "--device: expected cpu, cuda, cuda:INDEX, hip or hip:INDEX",
        ),
        (["tune", "no-such-file"], "no-such-file: No such file or directory"),
        (["tune", "."], ".: Is a directory"),
    ],
)
def test_a_mistake_is_named_and_exits_with_two(arguments, message):
    assert message in faltung(*arguments, status=2).stderr


def test_the_examples_in_the_help_are_problems():
    problems = re.findall(
        r"faltung (?:explain|check|bench) (.*?)(?: --|\n)", faltung("--help").stdout
    )
    assert len(problems) == 3
    for problem in problems:
        assert rows("explain", problem)
