"""The manual's samples run, and its links lead somewhere. .ci/installed compiles its C and C++."""

import os
import re
import socket
import subprocess
import sys

import pytest

from cases import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
RUN_HERE = [page for page in PAGES if page.name != "paddle.md"]  # tests/paddle runs that one.

# The commands as this interpreter has them, whether or not they are installed.
SHELL = f"""set -euo pipefail
faltung() {{ {sys.executable} -m faltung "$@"; }}
torchrun() {{ {sys.executable} -m torch.distributed.run --master-port=$FREE_PORT "$@"; }}
"""


def samples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.mark.parametrize(
    "page", [p for p in RUN_HERE if samples(p, "(?:python|console)")], ids=lambda page: page.name
)
def test_samples_run(page, tmp_path):
    """A page's Python is one program, except for a sample that starts with a file's name."""
    program = ""
    for sample in samples(page, "python"):
        if name := re.match(r"# (\w+\.py)\n", sample):
            (tmp_path / name[1]).write_text(sample)
        else:
            program += sample
    commands = re.findall(r"^\$ (.*)", "".join(samples(page, "console")), re.MULTILINE)

    environment = os.environ | {"FREE_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    for command in ([sys.executable, "-c", program], ["bash", "-c", SHELL + "\n".join(commands)]):
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
