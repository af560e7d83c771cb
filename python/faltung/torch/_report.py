"""What ran, problem by problem."""

from collections import Counter
from typing import NamedTuple

from faltung.torch import _calls
from faltung.torch._prepared import Code, Entry


class Row(NamedTuple):
    problem: str
    code: Code
    recipe: str  # For a call that was left to PyTorch, the reason.
    calls: int


class Report(tuple[Row, ...]):
    """A sequence of rows with the fields `problem`, `code`, `recipe` and `calls`.

    `code` is "own", "vendor" or "pytorch". It prints as a table.
    """

    __slots__ = ()

    def __repr__(self) -> str:
        if not self:
            return "No convolution has run through faltung."
        lines = [("calls", "code", "recipe", "problem")]
        for row in self:
            recipe, *details = row.recipe.splitlines()  # A reason may have a line for each solver.
            lines.append((str(row.calls), row.code, recipe, "\n".join([row.problem, *details])))
        widths = [max(len(line[column]) for line in lines) for column in range(3)]
        return "\n".join(
            f"{calls:>{widths[0]}}  {code:{widths[1]}}  {recipe:{widths[2]}}  {problem}"
            for calls, code, recipe, problem in lines
        )


def report() -> Report:
    """What has run since faltung was last switched on, in the order in which it was first seen."""
    counts: Counter[Entry] = Counter()
    for prepared in _calls.prepared_calls():
        for entry in prepared.entries if prepared.count else ():
            counts[entry] += prepared.count
    return Report(Row(*entry, calls) for entry, calls in counts.items())
