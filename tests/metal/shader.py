"""Compiles Metal source for the runner, and lints it for what that compilation cannot see.

    python shader.py SOURCE LIBRARY [FLAGS...]

For each kernel NAME the library has `void launch_NAME(void** buffers)`, to be run by each thread.
"""

import platform
import re
import subprocess
import sys
import tempfile
from pathlib import Path

MOST_THREADGROUP_BYTES = 32 << 10
MOST_BUFFERS = 31

# Structs cannot be copied without the generic address space. The lint keeps the source from it.
_WITHOUT = "pipes device_enqueue fp64 program_scope_global_variables"
_CLANG = [
    *("clang", "-x", "clcpp", "-cl-std=clc++2021", "-cl-no-stdinc", "-Wno-unknown-attributes"),
    "-Xclang",
    "-cl-ext=-cl_khr_fp64," + ",".join(f"-__opencl_c_{each}" for each in _WITHOUT.split()),
    *(["-mf16c"] if platform.machine() == "x86_64" else []),
]
_ATTRIBUTES = {
    "threadgroup_position_in_grid": "runner_block()",
    "threadgroups_per_grid": "runner_blocks()",
    "thread_position_in_threadgroup": "runner_thread()",
    "thread_index_in_simdgroup": "runner_thread() % runner_wave_width()",
    "simdgroup_index_in_threadgroup": "runner_thread() / runner_wave_width()",
    "simdgroups_per_threadgroup": "(runner_threads() - 1) / runner_wave_width() + 1",
}
_FORBIDDEN = {
    "a type that Metal lacks": r"\blong\s+long\b|\bdouble\b",
    "a lambda": r"\]\s*\([^()]*\)\s*(?:->[^{;]*)?\{|\[[&=]?\]\s*\{",
    "something that Metal 3.1 lacks": (
        r"\bif\s+constexpr\b|\bauto\s*&?\s*\[|\bnamespace\s+\w+::[\w:]+\s*\{|\binline\s+(?:constant|constexpr)\s+\w+\s+\w+\s*=|"
        r"\b(?:goto|throw|try|new|delete|virtual|static|register)\b"
    ),
    "an atomic": r"\batomic",
}
_SPACES = ("device", "constant", "thread", "threadgroup")
_BUILT_IN_TYPES = "void|bool|char|short|ushort|int|uint|long|half|float|auto"


def lint(text):
    """Of source that has been preprocessed, and that still has Metal's own words."""
    for what, pattern in _FORBIDDEN.items():
        if found := re.search(pattern, text):
            raise SyntaxError(f"{what}: {found[0]}")
    for name in re.findall(r"\[\[\s*(\w+)", text):
        if name != "buffer" and name not in _ATTRIBUTES:
            raise SyntaxError(f"an unknown attribute: {name}")
    types = "|".join([_BUILT_IN_TYPES, *re.findall(r"\b(?:struct|typedef\s+\w+)\s+(\w+)", text)])
    for found in re.finditer(rf"((?:\w+\s+)*)\b(?:{types})(?:\s+const)?\s*[*&]", text):
        if not set(found[1].split()) & set(_SPACES):
            raise SyntaxError(f"a pointer or reference with no address space: {found[0]}")


def kernels_in(text):
    """Each kernel's parameters, as pairs of a type and an attribute."""
    kernels = {}
    for name, parameters in re.findall(r"\bkernel\s+void\s+(\w+)\s*\((.*?)\)\s*\{", text, re.S):
        matches = [
            re.fullmatch(r"\s*(.*?)\s*\w+\s*\[\[(.*)\]\]\s*", each, re.S)
            for each in parameters.split(",")
        ]
        if not all(matches):
            raise SyntaxError(f"a parameter of {name} has no attribute")
        kernels[name] = [match.groups() for match in matches]
    return kernels


def _entry(name, parameters):
    arguments = []
    for kind, attribute in parameters:
        if buffer := re.fullmatch(r"buffer\((\d+)\)", attribute):
            if int(buffer[1]) >= MOST_BUFFERS:
                raise SyntaxError(f"{name} has more than {MOST_BUFFERS} buffers")
            pointer = f"({kind[:-1]}*)buffers[{buffer[1]}]"
            arguments.append(f"*{pointer}" if kind.endswith("&") else pointer)
        else:
            arguments.append(_ATTRIBUTES[attribute])
    call = f"{name}({', '.join(arguments)})"
    return f'extern "C" void launch_{name}(thread long* buffers) {{ {call}; }}\n'


def _run(command, text=None):
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SyntaxError(done.stderr)
    return done.stdout


def compile_to(library, source, flags=()):
    """Returns `kernels_in` the source. Raises SyntaxError, as PyTorch does."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "metal_stdlib").touch()
        text = _run(["clang", "-E", "-P", "-x", "c++", f"-I{folder}", "-"], source)
        lint(text)
        kernels = kernels_in(text)
        entries = "".join(_entry(*each) for each in kernels.items())
        code = Path(folder, "code.o")
        include = f"-I{Path(__file__).parent / 'include'}"
        _run(
            [*_CLANG, include, "-Wall", "-Werror", "-O2", "-fPIC", *flags, "-c", "-", "-o", code],
            source + entries,
        )
        _run(["clang", "-shared", "-nostdlib", code, "-o", library])
        # A kernel's threadgroup variables have become static ones, and are all that is not code.
        used = dict.fromkeys(kernels, 0)
        for size, name in re.findall(
            r"(\w+) [bd] (\w+)\(?.*::\w+$", _run(["nm", "-SC", code]), re.M
        ):
            used[name] += int(size, 16)
    for name, size in used.items():
        if size > MOST_THREADGROUP_BYTES:
            raise SyntaxError(f"{name} has {size} bytes of threadgroup memory")
    return kernels


if __name__ == "__main__":
    compile_to(sys.argv[2], Path(sys.argv[1]).read_text(), sys.argv[3:])
