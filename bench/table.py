"""Rows of results, printed and saved one by one, so that a run cut short keeps what it had."""

import contextlib
import csv
from collections.abc import Iterator, Mapping
from pathlib import Path

Row = dict[str, str | float]


class Table:
    def __init__(self, shown: Mapping[str, int], path: Path | None) -> None:
        """`shown` gives the columns to print and their widths, negative to align left.

        The file gets every column of the first row.
        """
        self.rows: list[Row] = []
        self.failures = 0
        self._shown = shown
        self._path = path
        if path:
            path.write_text("")
        self._print({column: column for column in shown})

    def add(self, row: Row) -> None:
        self.rows.append(row)
        self._print(row)
        if self._path:
            with self._path.open("a", newline="") as file:
                writer = csv.DictWriter(file, list(self.rows[0]), lineterminator="\n")
                if len(self.rows) == 1:
                    writer.writeheader()
                writer.writerow(
                    {k: f"{v:.6g}" if isinstance(v, float) else v for k, v in row.items()}
                )

    @contextlib.contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """A row that fails is reported, and the run goes on."""
        try:
            yield
        except Exception as error:
            self.failures += 1
            print(f"{what} FAILED: {type(error).__name__}: {error}", flush=True)

    def exit_code(self) -> int:
        if self.failures:
            print(f"\n{self.failures} of {self.failures + len(self.rows)} rows FAILED")
        return 1 if self.failures else 0

    def _print(self, row: Mapping[str, str | float]) -> None:
        cells = []
        for column, width in self._shown.items():
            value = row.get(column, "-")
            text = value if isinstance(value, str) else f"{value:.{0 if value >= 100 else 2}f}"
            cells.append(text.ljust(-width) if width < 0 else text.rjust(width))
        print("  ".join(cells).rstrip(), flush=True)
