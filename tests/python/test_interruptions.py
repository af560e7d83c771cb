"""An exit, Ctrl-C or a fork may come at any moment. Each test is a program that must end well."""

import subprocess
import sys
import textwrap

import pytest

from cases import run_program

ARRAYS = """
    import numpy as np, faltung
    def convolve(channels, side, **policy):
        x, w = np.ones((2, channels, side, side), "f4"), np.ones((channels, channels, 3, 3), "f4")
        assert faltung.conv(x, w, **policy)[0, 0, 0, 0] == 9 * channels
"""
DROP_IN = """
    import torch, faltung.torch
    faltung.torch.enable()
    def convolve(channels, side, function=torch.conv2d):
        x, w = torch.ones(2, channels, side, side), torch.ones(channels, channels, 3, 3)
        y = function(x, w.requires_grad_())
        y.sum().backward()
        assert y[0, 0, 0, 0] == 9 * channels
"""
OPERATOR = f"""{DROP_IN}
    import functools
    faltung.torch.disable()
    convolve = functools.partial(convolve, function=faltung.torch.conv)
"""
INTERFACES = {"arrays": ARRAYS, "drop-in": DROP_IN, "operator": OPERATOR}


def program(interface, text):
    return textwrap.dedent(INTERFACES[interface]) + textwrap.dedent(text)


@pytest.mark.parametrize("interface", INTERFACES)
def test_python_exits_quietly_while_daemon_threads_run_and_tune(interface):
    text = """
        import itertools, threading
        rounds = threading.Barrier(5)
        def serve(layers):
            convolve(4, 4)
            rounds.wait()
            for layer in layers:
                convolve(*layer)
        tuning = [((channels, side) for channels in itertools.count(5)) for side in (4, 64)]
        for layers in (itertools.repeat((4, 4)), itertools.repeat((32, 64)), *tuning):
            threading.Thread(target=serve, args=(layers,), daemon=True).start()
        rounds.wait()
        threading.Event().wait(0.2)
    """
    for _ in range(4 if interface == "arrays" else 2):
        command = [sys.executable, "-c", program(interface, text)]
        ended = subprocess.run(command, capture_output=True, text=True, timeout=180)
        assert (ended.returncode, ended.stderr) == (0, "")


@pytest.mark.parametrize("layer", ["", "history=torch.ones(1, 4, 2)", "activation='relu'"])
def test_python_exits_quietly_while_a_daemon_thread_is_in_a_backward_rule(layer):
    """Autograd calls the rule from C++. A profiler holds the thread in its first Python frame."""
    text = f"""
        import sys, threading, time, torch, faltung.torch
        arrived = threading.Event()
        def hold(frame, event, _):
            while event == "call" and frame.f_code.co_name == "apply":
                arrived.set()
                time.sleep(0.001)
        def train():
            x, w = torch.ones(1, 4, 8), torch.ones(4, 1, 3, requires_grad=True)
            loss = faltung.torch.conv(x, w, groups=4, padding="causal", {layer}).sum()
            sys.setprofile(hold)
            loss.backward()
        threading.Thread(target=train, daemon=True).start()
        assert arrived.wait(60)
    """
    run_program(text)


def test_the_exit_does_not_wait_for_a_call_that_would_take_hours():
    text = """
        import threading
        x, w = np.ones((1, 512, 1 << 15), "f4"), np.broadcast_to(np.float32(1), (512, 512, 8192))
        y = np.zeros((1, 512, 24577), "f4")
        policy = {"solvers": "cpu.reference", "search": "estimate"}
        threading.Thread(target=lambda: faltung.conv(x, w, out=y, **policy), daemon=True).start()
        while not y[0, 0, 0]:
            threading.Event().wait(0.01)
    """
    run_program(program("arrays", text))


def test_an_exit_handler_may_still_wait_for_a_daemon_thread():
    text = """
        import atexit, threading
        go = threading.Event()
        worker = threading.Thread(target=lambda: go.wait() and print(convolve(4, 4)), daemon=True)
        atexit.register(lambda: go.set() or worker.join())
        worker.start()
    """
    assert run_program(textwrap.dedent(text) + textwrap.dedent(ARRAYS)) == "None\n"


@pytest.mark.parametrize("interface", INTERFACES)
def test_ctrl_c_ends_tuning(interface, tmp_path):
    """The signal comes from another thread once tuning has begun. A finished result is stored."""
    text = """
        import os, pathlib, signal, sys, threading
        from faltung import _core
        tuning, plan = threading.Event(), _core.Call
        def announce(operation, tensors, options, policy, borrow, *rest):
            def lend(size):
                lent.append(borrow(size))
                if len(lent) == 4:  # The three tensors, and then a candidate's workspace.
                    tuning.set()
                return lent[-1]
            lent = []
            return plan(operation, tensors, options, policy, lend, *rest)
        _core.Call = announce
        def interrupt():
            tuning.wait()
            threading.Event().wait(0.02)
            os.kill(os.getpid(), signal.SIGINT)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=interrupt, daemon=True).start()
        try:
            convolve(256, 128)
        except KeyboardInterrupt:
            print("interrupted", len(list(pathlib.Path(sys.argv[1]).rglob("*.txt"))))
        convolve(8, 8)
    """
    printed = run_program(program(interface, text), tmp_path, FALTUNG_CACHE_DIR=str(tmp_path))
    assert printed == "interrupted 0\n"


FORK = """
    import faulthandler, os
    def in_a_child(work):
        if (child := os.fork()) == 0:
            faulthandler.dump_traceback_later(60, exit=True)
            work()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.parametrize("interface", INTERFACES)
def test_a_child_that_is_forked_while_another_thread_tunes_runs(interface):
    text = """
        import itertools, threading
        done = threading.Event()
        def tune():
            for channels in itertools.takewhile(lambda _: not done.is_set(), itertools.count(16)):
                convolve(channels, 24)
        def child():
            if "torch" in globals():
                torch.set_num_threads(1)  # As a DataLoader's worker does.
                faltung.torch.conv(torch.ones(3, 9, 9), torch.ones(3, 3, 5, 5))
                torch.conv2d(torch.ones(3, 9, 9), torch.ones(3, 1, 5, 5), groups=3)
                assert faltung.torch.report()
            else:
                convolve(12, 32)
        threading.Thread(target=tune).start()
        try:
            for _ in range(20):
                done.wait(0.01)
                in_a_child(child)
        finally:
            done.set()
    """
    run_program(program(interface, textwrap.dedent(FORK) + textwrap.dedent(text)))


def test_a_child_may_first_import_faltung_after_its_parent_used_openmp():
    text = f"""
        import torch
        torch.set_num_threads(2)
        torch.ones(1 << 22).sin()
        in_a_child(lambda: exec({textwrap.dedent(ARRAYS) + "convolve(32, 64)"!r}, {{}}))
    """
    run_program(textwrap.dedent(FORK) + textwrap.dedent(text))
