"""`faltung run`: a program with the drop-ins on, in it and in every Python that it starts."""

import os
import shutil
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

_USAGE = """\
usage: faltung run SCRIPT [ARGUMENTS]
       faltung run -m MODULE [ARGUMENTS]
       faltung run COMMAND [ARGUMENTS]

Runs a program with faltung on in PyTorch, JAX and Paddle, in its worker processes too.
"""
_BAD_INPUT = 2


def run(arguments: Sequence[str]) -> int:
    """The program takes this process's place, so its signals and its exit status are its own."""
    if not arguments or arguments[0] in ("-h", "--help"):
        print(_USAGE, end="", file=sys.stdout if arguments else sys.stderr)
        return 0 if arguments else _BAD_INPUT

    first = arguments[0]
    if first.startswith("-") or Path(first).exists():
        command = [sys.executable, *arguments]
    elif found := shutil.which(first):
        command = [found, *arguments[1:]]
    else:
        print(f"faltung: {first}: no such script or command", file=sys.stderr)
        return _BAD_INPUT

    folders = [str(Path(__file__).with_name("_startup")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that would be inherited.
    return os.execv(command[0], command)
