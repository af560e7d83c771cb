"""The `faltung` command, with NVIDIA's Python packages in its reach."""

import contextlib
import signal
import sys

from faltung import _core, _nvidia, _run


def main() -> int:
    if sys.argv[1:2] == ["run"]:
        return _run.run(sys.argv[2:])
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler would wait for the C++ to end.
    _nvidia.load_libraries()
    if any(argument.lower().removeprefix("--device=") == "metal" for argument in sys.argv):
        from faltung.torch import _metal_host

        with contextlib.suppress(_core.UnsupportedError):  # The command says what is missing.
            _metal_host.host()
    return _core.command_line(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
