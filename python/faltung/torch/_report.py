"""What ran, problem by problem."""

from collections import Counter
from typing import Any, NamedTuple

from faltung.torch import _calls
from faltung.torch._prepared import Code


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
    counts: Counter[tuple[str, Any, str]] = Counter()
    for tally in _calls.tallies():
        for entry in tally.rows if tally.calls else ():
            counts[entry] += tally.calls
    return Report(Row(*entry, calls) for entry, calls in counts.items())
