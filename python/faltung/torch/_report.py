"""What ran, problem by problem."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from faltung import _core
from faltung.torch import _fallback, _report_text
from faltung.torch._prepared import Code, Entry, Prepared

# Fewer calls than this say nothing about a model.
_FEWEST_TO_WARN_OF = 8

_tallies = _core.Report()
_left_calls = 0


class Row(NamedTuple):
    problem: str
    code: Code
    recipe: str  # For a call that was left to PyTorch, the reason.
    calls: int


class Report(tuple[Row, ...]):
    """A sequence of rows with the fields `problem`, `code`, `recipe` and `calls`.

    `code` is "own", "vendor" or "pytorch". It prints as a table, with a layer's sizes together.
    """

    __slots__ = ()

    def __repr__(self) -> str:
        if not self:
            return "No convolution has run through faltung."
        unfinished = f"\nPasses that are still being tuned: {_core.backlog()}."
        return _report_text.table(self) + unfinished * (_core.backlog() > 0)


def report() -> Report:
    """What has run since faltung was last switched on, in the order in which it was first seen."""
    counts: Counter[tuple[str, Any, str]] = Counter()
    for tally in _tallies.tallies():
        for entry in tally.rows if tally.calls else ():
            counts[entry] += tally.calls
    return Report(Row(*entry, calls) for entry, calls in counts.items())


def tally_for(entries: Sequence[Entry]) -> _core.Tally:
    return _tallies.tally_for(entries)


def count_as_left(prepared: Prepared) -> None:
    global _left_calls
    prepared.tally.count()
    _left_calls += 1
    is_due = _left_calls >= _FEWEST_TO_WARN_OF and _left_calls.bit_count() == 1
    if is_due and 2 * _left_calls > (total := sum(each.calls for each in _tallies.tallies())):
        ((problem, _, reason),) = prepared.entries
        _fallback.warn_once(
            "faltung leaves most convolutions to PyTorch",
            f": {_left_calls} of {total} calls so far. faltung.torch.report() has each reason. "
            f"That of {problem} is: {reason}",
        )


def start_afresh() -> None:
    """Empties the report, and lets each warning come once more."""
    _fallback.forget_warnings()
    _set_counts([], 0)


@contextlib.contextmanager
def set_aside() -> Iterator[None]:
    """The report is empty at the start of the block, and afterwards is as it was before."""
    counts, left_calls = [(tally, tally.calls) for tally in _tallies.tallies()], _left_calls
    _set_counts([], 0)
    try:
        yield
    finally:
        _set_counts(counts, left_calls)


def _set_counts(counts: Sequence[tuple[_core.Tally, int]], left_calls: int) -> None:
    global _left_calls
    _left_calls = left_calls
    for tally in _tallies.tallies():
        tally.calls = 0
    for tally, calls in counts:
        tally.calls = calls
