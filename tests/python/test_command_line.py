"""The `faltung` command, run as a user runs it."""

import json
import os
import pty
import re
import subprocess
import sys

import pytest

from cases import ROOT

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
    path.write_text(f"{PROBLEM}\n\n{PROBLEM} stride=0\nsideways f32\n")
    assert faltung("tune", path, status=2).stderr.splitlines() == [
        f"faltung: {path}:3: stride: expected at least 1, got 0",
        f'faltung: {path}:4: pass: expected forward, data, weight or backward, got "sideways"',
    ]
    assert not cache.exists()


def record(batch):
    """A problem, and the line that FALTUNG_LOG writes for it."""
    problem = PROBLEM.replace("n=2", f"n={batch}")
    return problem, f"{problem}  # relayout(cpu.gemm[tile=4x8]), planned in 1.5 ms\n".encode()


def test_tune_takes_a_whole_log_as_it_is(tmp_path):
    prefixes = [
        b"",
        b"[rank0]: ",
        b"[default3]:2031-05-06 12:00:01,123 INFO ",
        b"\r 10%|#         | 1/10 [00:01<00:09,  1.00it/s]\r 20%|##        | 2/10 [loss=0.3, n=4]",
        b"\r####          25.0%",
        b"\r#######   \x1b[",
        b"#12 3.456 ",
        b"\x1b[36m(Worker pid=77)\x1b[0m \x1b[2K\x1b[1;31m",
        b"7/9 [=====>...] - loading data\x08\x08\x08",
        b"caf\xe9 \x00\xff\x80",
    ]
    others = [
        b"\xff\xfe\x00 starts with bytes that are no text",
        b"data loading took 3 s, workers=4",
        b"weight decay=0.1",
        b"dtype f32 device=cpu",
        b"# A heading",
        b"  (conv): Conv2d(3, 16, kernel_size=(3, 3), stride=(1, 1))",
        b"layer 1 in=3 out=16 kernel=3",
        b"[rank1]: #   12.5 us  cpu.gemm, host 3 us",
        f'[rank1]: no solver can run "{OTHER}" on cpu:'.encode(),
        f"# {OTHER}  # cpu.gemm, planned in 1 ms".encode(),
    ]
    records = [record(batch) for batch in range(1, len(prefixes) + 3)]
    log = b"".join(
        other + b"\r\n" + prefix + line
        for other, prefix, (_, line) in zip(others, prefixes, records, strict=False)
    )
    log += records[-2][1].replace(b"forward", b"\x1b[01;31m\x1b[Kforward\x1b[m\x1b[K")
    log += json.dumps({"log": records[-1][1].decode()}).encode() + b"\n"
    (tmp_path / "job.log").write_bytes(log + PROBLEM[:30].encode())  # The job was killed here.
    tuned = rows("tune", tmp_path / "job.log", "--solvers", "cpu.gemm")
    assert [row["problem"] for row in tuned] == [problem for problem, _ in records]


@pytest.mark.parametrize("ending", ["", "\n"])
@pytest.mark.parametrize(
    ("right", "wrong"),
    [("forward", "foward"), ("f32", "fp32"), ("forward f32", "fwd float"), ("kernel", "kernal")],
)
def test_a_mistyped_line_among_logged_ones_is_named(right, wrong, ending):
    text = record(1)[1].decode() + PROBLEM.replace(right, wrong) + ending
    assert faltung("tune", "-", input=text, status=2).stderr.startswith("faltung: -:2: ")


def test_a_log_may_start_in_the_middle_of_a_line():
    text = f"{record(1)[1][3:].decode()}Epoch 2\n{record(2)[1].decode()}"
    assert [row["problem"] for row in rows("tune", "-", input=text)] == [record(2)[0]]


def test_a_progress_bar_does_not_shift_the_numbers_of_lines():
    text = f"1%\r2%\r3%{record(1)[1].decode()}{PROBLEM} stride=0\nDone.\n"
    assert faltung("tune", "-", input=text, status=2).stderr.startswith("faltung: -:2: stride")


def stored(cache, field):
    results = [path.read_text() for path in cache.glob("tuning/*/*.txt")]
    return sorted(re.search(rf"^{field} *(.*)$", text, re.MULTILINE)[1] for text in results)


def test_tune_stores_even_what_could_borrow(cache):
    problems = [record(batch)[0] for batch in (2, 3)]
    empty = record(0)[0]
    faltung("tune", "-", input="\n".join([*problems, empty]))
    assert set(problems) <= set(stored(cache, "problem"))
    assert set(stored(cache, "search")) == {"measure"}


@pytest.mark.parametrize("channels", ["c=1 k=8", "c=8 k=1", "g=4 c=1 k=1"])
def test_tf32_also_tunes_a_thin_layer_as_the_drop_in_runs_it(channels, cache):
    problem = f"forward f32 {channels} in=20 out=18 kernel=3"
    faltung("tune", "-", "--tf32", input=problem)
    assert sorted("tf32" in math for math in stored(cache, "math")) == [False, True]


@pytest.mark.parametrize(
    ("flags", "offered"), [([], False), (["--no-transforms"], False), (["--transforms"], True)]
)
def test_transforms_are_opt_in(flags, offered):
    answers = rows("explain", "forward f32 n=8 c=64 k=64 in=28x28 out=26x26 kernel=3", *flags)
    assert any("transform" in (row["traits"] or "") for row in answers) == offered


def test_a_size_may_have_a_unit_and_is_always_decimal(cache):
    for size in ("010", "2 KiB", "3kB"):
        faltung("tune", "-", "--max-workspace", size, input=PROBLEM)
    assert stored(cache, "workspace") == ["10", "2048", "3000"]
    assert cache.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("flag", ["--max-workspace", "--threads"])
@pytest.mark.parametrize(
    "value", ["-1", " -1", "-1KiB", "", "nan", "1.5", "1e3", "0x10", str(2**64), "99999EiB"]
)
def test_a_number_that_is_no_count_is_refused(flag, value):
    assert flag in faltung("tune", "-", flag, value, input=PROBLEM, status=2).stderr


def test_tune_shows_its_progress_on_a_terminal():
    reader, terminal = pty.openpty()
    faltung("tune", "-", input=f"{PROBLEM}\n{OTHER}", stderr=terminal)
    assert b"] 1 of 2" in os.read(reader, 4096)


def test_tune_fails_if_its_results_cannot_be_kept(cache):
    cache.write_text("a file, where the folder should be")
    assert "FALTUNG_CACHE_DIR" in faltung("tune", "-", input=PROBLEM, status=1).stderr


def test_tune_fails_if_a_folder_within_the_cache_is_in_the_way(cache):
    cache.mkdir()
    (cache / "tuning").write_text("a file, where the folder should be")
    assert "no result was stored" in faltung("tune", "-", input=PROBLEM, status=1).stderr


def test_tune_fails_without_a_cache_folder(monkeypatch):
    monkeypatch.setenv("FALTUNG_CACHE_DIR", "")
    assert "FALTUNG_CACHE_DIR" in faltung("tune", "-", input=PROBLEM, status=1).stderr


def test_tune_fails_without_the_memory_to_time_a_problem():
    huge = "forward f32 n=65536 c=64 k=64 in=4096x4096 out=4096x4096 kernel=3 pad=1"
    assert "no result was stored" in faltung("tune", "-", input=huge, status=1).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Examples:"),
        (["explain"], "PROBLEM is required"),
        (
            ["check", PROBLEM, "--device", "tpu"],
            "--device: expected cpu, cuda, cuda:INDEX, hip, hip:INDEX or metal",
        ),
        (["tune", "no-such-file"], "no-such-file: No such file or directory"),
        (["tune", "."], ".: Is a directory"),
        (["tune", os.devnull], "expected at least one problem"),
        (["tune", os.devnull, "--search", "estimate"], "--search"),
        (["tune", os.devnull, "--deterministic"], "nothing to tune"),
        (["check", PROBLEM, "--device", "cuda:-1"], "--device: expected"),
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


def test_the_first_releases_problem_file_is_read_as_it_was():
    stores = ROOT / "tests/stores"
    texts = [path.read_text() for path in stores.glob("cpu/tuning/*/*")]
    stored = re.findall(r"^problem +(.*)", "".join(texts), re.MULTILINE)
    tuned = rows("tune", stores / "problems.txt", "--threads", "1")
    assert sorted(row["problem"] for row in tuned) == sorted(stored)
