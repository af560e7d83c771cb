"""What `compare` found, and how it prints."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from faltung._report import Row
from faltung._report_text import WIDTH, wrapped

_NUMBERS_WIDTH = 34


class ModuleTimes(NamedTuple):
    """One module's convolutions and norms in one step, forward and backward."""

    name: str
    pytorch_seconds: float
    faltung_seconds: float


@dataclass(frozen=True, repr=False)
class Comparison:
    """It prints as a table.

    Attributes:
        pytorch_seconds: The median step without faltung.
        faltung_seconds: The median step with it.
        modules: Each module's convolutions and norms, timed apart from the step.
        difference: The largest relative L2 distance between a result of faltung's and PyTorch's
            result for the same tensors.
        difference_in: Which result of which module that was.
        left: The report's rows for one step's calls that went to PyTorch.
    """

    pytorch_seconds: float
    faltung_seconds: float
    modules: Sequence[ModuleTimes]
    difference: float
    difference_in: str
    left: Sequence[Row]

    @property
    def speedup(self) -> float:
        return self.pytorch_seconds / self.faltung_seconds

    @property
    def share(self) -> float:
        """The part of PyTorch's step that faltung can touch: its convolutions and norms."""
        return min(sum(each.pytorch_seconds for each in self.modules) / self.pytorch_seconds, 1)

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        rows = [ModuleTimes("The whole step", self.pytorch_seconds, self.faltung_seconds)]
        if self.modules:
            _, before, after = zip(*self.modules, strict=True)
            name = f"Its convolutions and norms (about {self.share:.0%} of PyTorch's step)"
            rows.append(ModuleTimes(name, sum(before), sum(after)))
            rows += (each._replace(name=f"  {each.name}") for each in self.modules)
        width = min(max(len(row.name) for row in rows), WIDTH - _NUMBERS_WIDTH)
        yield f"{'':{width}}{'PyTorch, ms':>12}{'faltung, ms':>13}{'speed-up':>9}"
        for name, pytorch, faltung in rows:
            if len(name) > width:
                yield name
                name = ""
            times = f"{1e3 * pytorch:12.3f}{1e3 * faltung:13.3f}"
            yield f"{name:{width}}{times}{pytorch / faltung:8.2f}x"

        yield ""
        if not self.modules:
            yield "No convolution reached faltung. A CUDA graph only replays what it captured."
            return
        where = f", in {self.difference_in}" if self.difference_in else ""
        yield from wrapped(
            f"The largest difference in results is {self.difference:.1e}{where}.", ""
        )
        yield "These calls went to PyTorch:" if self.left else "No call went to PyTorch."
        for row in self.left:
            yield from wrapped(f"{row.calls} of {row.problem}", "  ")
            yield from wrapped(row.recipe, "      ")
