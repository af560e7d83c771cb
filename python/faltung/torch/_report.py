"""Counting PyTorch's calls for the report."""

import contextlib
from collections.abc import Iterator, Sequence

from faltung import _core
from faltung._report import Report, rows_of
from faltung.torch import _fallback
from faltung.torch._prepared import Entry, Prepared

# Fewer calls than this say nothing about a model.
_FEWEST_TO_WARN_OF = 8

_tallies = _core.Report()
_norm_tallies = _core.Report()
_left_calls = 0


def report() -> Report:
    """What has run since faltung was last switched on, in the order in which it was first seen."""
    result = Report(rows_of(_tallies))
    result.norms = tuple(rows_of(_norm_tallies))
    return result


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
