"""`faltung run`, which turns the drop-in on in a program that knows nothing of it."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

RUN = [sys.executable, "-m", "faltung", "run"]
CONVOLVE = """
import os, sys
def convolve(*_):
    import torch
    torch.conv1d(torch.ones(1, 1, 3), torch.ones(1, 1, 3))
    sys.stdout.write(f"served {len(sys.modules['faltung.torch'].report())}\\n")
    sys.stdout.flush()
"""


@pytest.fixture
def script(tmp_path):
    def write(text):
        path = tmp_path / "the script.py"
        path.write_text(CONVOLVE + textwrap.dedent(text))
        return path

    return write


def run(*arguments, **options):
    return subprocess.run(
        [*RUN, *arguments], capture_output=True, text=True, timeout=180, **options
    )


def test_a_script_gets_its_arguments_and_keeps_its_exit_status(script):
    arguments = ["--help", "-m", "two words", "$HOME", ""]
    ended = run(script("convolve(); print(__name__, sys.argv[1:]); sys.exit(7)"), *arguments)
    assert (ended.returncode, ended.stdout) == (7, f"served 1\n__main__ {arguments}\n")
    assert not ended.stderr


def test_a_module_may_import_faltung_itself(script, tmp_path):
    script("import faltung.torch; convolve(); print(sys.argv[1:])").rename(tmp_path / "train.py")
    ended = run("-m", "train", "-v", cwd=tmp_path)
    assert (ended.stdout, ended.stderr) == ("served 1\n['-v']\n", "")


def test_spawned_workers_have_it_on(script):
    text = """
        if __name__ == "__main__":
            import multiprocessing
            worker = multiprocessing.get_context("spawn").Process(target=convolve)
            worker.start()
            worker.join()
    """
    assert run(script(text)).stdout == "served 1\n"


def test_so_have_the_ranks_of_torchrun(script):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    assert run(*launcher, script("convolve()")).stdout == "served 1\n" * 2


def test_a_command_on_the_path_may_start_python(script):
    assert run("env", sys.executable, script("convolve()")).stdout == "served 1\n"


def test_a_signal_reaches_the_program(script):
    path = script("print(flush=True); import signal; signal.pause()")
    with subprocess.Popen([*RUN, path], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
    assert process.returncode == -signal.SIGTERM


def test_pytorch_is_not_imported_early_and_another_sitecustomize_still_runs(script, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 5")
    text = """
        import importlib.util, sitecustomize
        assert importlib.util.find_spec("torch") and "torch" not in sys.modules
        print(sitecustomize.MARK)
        convolve()
    """
    paths = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    assert run(script(text), env=os.environ | {"PYTHONPATH": paths}).stdout == "5\nserved 1\n"


@pytest.mark.parametrize(
    ("arguments", "message"), [([], "usage: faltung run"), (["gone.py"], "gone.py: no such script")]
)
def test_a_mistake_is_named(arguments, message):
    ended = run(*arguments)
    assert ended.returncode == 2
    assert message in ended.stderr
