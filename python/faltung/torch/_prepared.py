"""A call as it arrives, and what is kept of it for the next that has the same signature."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from faltung import _core
from faltung._activation import NONE, Named
from faltung._geometry import Geometry
from faltung._operations import Operation
from faltung._policy import Policy

Block = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # Sizes, strides and dtype.
Code = Literal["own", "vendor", "pytorch"]
Entry = tuple[str, Code, str]  # A problem, whose code ran it, and the recipe or the reason.


class Request(NamedTuple):
    operation: Operation
    inputs: dict[str, Tensor]  # Those that were given, by name.
    geometry: Geometry  # Its padding comes in pairs.
    wanted: Sequence[bool]
    policy: Policy  # With PyTorch's switches applied.
    threads: int
    activation: Named = NONE
    # Whether faltung's own operator gives y channels-last. None follows x.
    last: bool | None = None
    prologue: Named = NONE
    moments_per_sample: bool = False

    @property
    def x(self) -> Tensor:
        return self.inputs["x"]

    @property
    def w(self) -> Tensor:
        return self.inputs["w"]

    @property
    def name(self) -> str:
        return self.operation.kind.name

    @property
    def numbers(self) -> tuple[float, float]:
        return 0, 0

    @property
    def fewest_channels(self) -> int:
        """The input or the output channels of one group, whichever are fewer."""
        return min(self.w.shape[0] // self.geometry.groups, self.w.shape[1])

    def __str__(self) -> str:
        shapes = (f"{name}={'x'.join(map(str, t.shape))}" for name, t in self.inputs.items())
        dtype = str(self.x.dtype).removeprefix("torch.")
        return " ".join([self.name, dtype, *shapes])


class NormRequest(NamedTuple):
    """Its tensors have the names of NormOperand. One that starts with "_" is passed over."""

    backward: bool
    statistics: _core.Statistics
    inputs: dict[str, Tensor]  # Those that were given. The first has x's sizes and layout.
    results: dict[str, Block | None]  # None if it is not wanted.
    numbers: tuple[float, float]  # eps and the momentum.
    policy: Policy
    threads: int
    group_size: int = 1
    activation: Named = NONE
    refusal: str = ""  # If there is one, the call is PyTorch's.

    @property
    def x(self) -> Tensor:
        return next(iter(self.inputs.values()))

    @property
    def name(self) -> str:
        return "norm_backward" if self.backward else "norm"

    def __str__(self) -> str:
        dtype, sizes = str(self.x.dtype).removeprefix("torch."), "x".join(map(str, self.x.shape))
        return f"{'backward' if self.backward else 'forward'} {dtype} norm x={sizes}"


AnyRequest = TypeVar("AnyRequest", Request, NormRequest)


@dataclass(slots=True)
class Prepared:
    call: _core.Call | _core.NormCall | None  # None leaves the call to PyTorch.
    entries: Sequence[Entry]  # For the report.
    blocks: Sequence[Block | None] = ()  # Each result, and then the workspace. None if not needed.
    gpu: int | None = None  # Its index.
    calls_left: float = math.inf  # After so many it is prepared again.
    is_last_resort: bool = False  # If this fails too, the call goes to PyTorch after all.

    # While the workspace does not fit, calls go by a plan that needs no more than `room`.
    room: int = 0
    shortages: int = 0

    # These two are set when it is kept.
    tally: _core.Tally = field(init=False)  # Its calls, in the report.
    runnable: _core.Runnable | None = None
