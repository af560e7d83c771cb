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
_norm_tallies = _core.Report()
_left_calls = 0


class Row(NamedTuple):
    problem: str
    code: Code
    recipe: str  # For a call that was left to PyTorch, the reason.
    calls: int


class Report(tuple[Row, ...]):
    """A sequence of rows with the fields `problem`, `code`, `recipe` and `calls`.

    `code` is "own", "vendor" or "pytorch". The rows are the convolutions', and `norms` has those of
    the norms. It prints as a table, with a layer's sizes together.
    """

    norms: tuple[Row, ...] = ()

    def __repr__(self) -> str:
        if not self and not self.norms:
            return "No convolution has run through faltung."
        unfinished = f"\nPasses that are still being tuned: {_core.backlog()}."
        return _report_text.table([*self, *self.norms]) + unfinished * (_core.backlog() > 0)


def report() -> Report:
    """What has run since faltung was last switched on, in the order in which it was first seen."""
    result = Report(_rows(_tallies))
    result.norms = tuple(_rows(_norm_tallies))
    return result


def _rows(tallies: _core.Report) -> list[Row]:
    counts: Counter[tuple[str, Any, str]] = Counter()
    for tally in tallies.tallies():
        for entry in tally.rows if tally.calls else ():
            counts[entry] += tally.calls
    return [Row(*entry, calls) for entry, calls in counts.items()]


def tally_for(entries: Sequence[Entry], of_norm: bool) -> _core.Tally:
    return (_norm_tallies if of_norm else _tallies).tally_for(entries)


def note_as_left(prepared: Prepared) -> None:
    """For a convolution that has just been counted."""
    global _left_calls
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
    counts, left_calls = [(tally, tally.calls) for tally in _all_tallies()], _left_calls
    _set_counts([], 0)
    try:
        yield
    finally:
        _set_counts(counts, left_calls)


def _all_tallies() -> list[_core.Tally]:
    return _tallies.tallies() + _norm_tallies.tallies()


def _set_counts(counts: Sequence[tuple[_core.Tally, int]], left_calls: int) -> None:
    global _left_calls
    _left_calls = left_calls
    for tally in _all_tallies():
        tally.calls = 0
    for tally, calls in counts:
        tally.calls = calls
