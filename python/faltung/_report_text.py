"""The report as a table of 100 columns: a heading for each layer, and a line for each pass."""

import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

WIDTH = 100

_OURS = ("own", "vendor")
_PASSES = ("forward", "data", "weight", "backward", "double_backward", "decode")
# What differs between the sizes and the passes of one layer.
_VARYING: tuple[str, ...] = ("n", "in", "out", "x", "w", "y", "bias", "accumulate")
_VARYING += ("dy", "dx", "dw", "ddx", "ddw", "ddb", "ddy")
_VARYING += ("db", "segments", "history", "next_history", "dhistory", "moments")
_VARYING += ("prologue", "prologue_slope", "affine", "primal")


@dataclass
class _Layer:
    sizes: dict[str, None] = field(default_factory=dict)  # In the order in which they came.
    calls: Counter[tuple[str, str, str]] = field(default_factory=Counter)


def table(rows: Iterable[tuple[str, str, str, int]]) -> str:
    layers: dict[str, _Layer] = {}
    for problem, code, recipe, calls in rows:
        name, heading, size = _parts(problem)
        layer = layers.setdefault(heading, _Layer())
        layer.sizes[size] = None
        layer.calls[name, code, solvers_in(recipe) if code in _OURS else recipe] += calls
    lines = [f"{'layer, and each pass':24}{'calls':>8}  {'code':8} solver, or reason"]
    for heading, layer in layers.items():
        lines += _lines(heading, layer)
    return "\n".join(lines)


def solvers_in(recipe: str) -> str:
    """The recipe without its solver's options."""
    return re.sub(r"\[.*\]", "", recipe)


def wrapped(text: str, start: str) -> list[str]:
    """The text's lines behind `start`, with all but the first indented as far."""
    indent = " " * len(start)
    return [
        line
        for number, paragraph in enumerate(text.splitlines())
        for line in textwrap.wrap(
            paragraph, WIDTH, initial_indent=indent if number else start, subsequent_indent=indent
        )
    ]


def _parts(problem: str) -> tuple[str, str, str]:
    """A problem's pass, its layer and its size."""
    name, *words = problem.split()
    fields = dict(word.partition("=")[::2] for word in words)
    heading = [word for word in words if word.partition("=")[0] not in _VARYING]
    if "n" not in fields:  # It was left to the framework, and gives the shapes of its tensors.
        weights = [f"w={fields['w']}"] if "w" in fields else []
        return name, " ".join(heading + weights), f"x={fields.get('x') or fields['dx']}"
    return name, " ".join(heading), f"n={fields['n']} in={fields['in']}"


def _lines(heading: str, layer: _Layer) -> Iterator[str]:
    first, *others = layer.sizes
    more = f" and {len(others)} other size{'s' * (len(others) > 1)}" if others else ""
    yield from textwrap.wrap(f"{heading}, at {first}{more}", WIDTH, subsequent_indent="    ")
    for key in sorted(layer.calls, key=lambda key: _PASSES.index(key[0])):
        name, code, text = key
        yield from wrapped(text, f"  {name:22}{layer.calls[key]:8}  {code:8} ")
