"""What ran, problem by problem."""

from collections import Counter
from typing import Literal, NamedTuple

from faltung import _core
from faltung.torch import _calls, _pytorch_kernel

Code = Literal["own", "vendor", "pytorch"]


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
        lines += [(str(row.calls), row.code, row.recipe, row.problem) for row in self]
        widths = [max(len(line[column]) for line in lines) for column in range(3)]
        return "\n".join(
            f"{calls:>{widths[0]}}  {code:{widths[1]}}  {recipe:{widths[2]}}  {problem}"
            for calls, code, recipe, problem in lines
        )


def _code(plan: _core.Plan) -> Code:
    if _pytorch_kernel.RECIPE in plan.recipe:
        return "pytorch"
    return "vendor" if plan.vendor else "own"


def report() -> Report:
    """What has run since faltung was last switched on, in the order in which it was first seen."""
    counts: Counter[tuple[str, Code, str]] = Counter()
    for prepared in _calls.prepared_calls():
        if not prepared.count:
            continue
        if prepared.call is None:
            counts[prepared.description, "pytorch", prepared.reason] += prepared.count
            continue
        for plan in prepared.call.plans:
            counts[plan.problem, _code(plan), plan.recipe] += prepared.count
    return Report(Row(*what, calls) for what, calls in counts.items())
