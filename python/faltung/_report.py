"""What ran, problem by problem."""

from collections import Counter
from typing import NamedTuple

from faltung import _core, _report_text


class Row(NamedTuple):
    problem: str
    code: str
    recipe: str  # For a call that was left to the framework, the reason.
    calls: int


class Report(tuple[Row, ...]):
    """A sequence of rows with the fields `problem`, `code`, `recipe` and `calls`.

    `code` is "own", "vendor", or the framework's name: "pytorch", "jax" or "paddle". The rows are
    the convolutions', and `norms` has those of PyTorch's norms. It prints as a table, with a
    layer's sizes together.
    """

    norms: tuple[Row, ...] = ()

    def __repr__(self) -> str:
        if not self and not self.norms:
            return "No convolution has run through faltung."
        unfinished = f"\nPasses that are still being tuned: {_core.backlog()}."
        return _report_text.table([*self, *self.norms]) + unfinished * (_core.backlog() > 0)


def rows_of(tallies: _core.Report) -> list[Row]:
    counts: Counter[tuple[str, str, str]] = Counter()
    for tally in tallies.tallies():
        for entry in tally.rows if tally.calls else ():
            counts[entry] += tally.calls
    return [Row(*entry, calls) for entry, calls in counts.items()]
