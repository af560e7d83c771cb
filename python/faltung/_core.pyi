import enum
from collections.abc import Callable, Sequence

__version__: str
DEFAULT_MAX_WORKSPACE: int

def command_line(arguments: Sequence[str]) -> int: ...

class Error(RuntimeError): ...
class ArgumentError(Error, ValueError): ...
class OutOfMemoryError(Error, MemoryError): ...

class DType(enum.Enum):
    f32 = ...
    f64 = ...
    bf16 = ...
    f16 = ...

class Device:
    @staticmethod
    def cpu() -> Device: ...
    @staticmethod
    def cuda(index: int) -> Device: ...
    @staticmethod
    def hip(index: int) -> Device: ...

class Tensor:
    def __init__(
        self,
        address: int,
        dtype: DType,
        device: Device,
        sizes: Sequence[int],
        strides: Sequence[int],
    ) -> None: ...
    @property
    def address(self) -> int: ...
    @property
    def dtype(self) -> DType: ...
    @property
    def device(self) -> Device: ...
    @property
    def sizes(self) -> list[int]: ...
    @property
    def strides(self) -> list[int]: ...

def from_dlpack(array: object) -> Tensor | None: ...
def wait(device: Device, stream: int) -> None: ...

class Options:
    def __init__(
        self,
        stride: Sequence[int],
        padding: Sequence[tuple[int, int] | str],
        dilation: Sequence[int],
        groups: int,
        transposed: bool,
        output_padding: Sequence[int],
        accumulate: bool = False,
    ) -> None: ...

def output_sizes(x_sizes: Sequence[int], w_sizes: Sequence[int], options: Options) -> list[int]: ...

class Search(enum.Enum):
    estimate = ...
    measure = ...
    exhaustive = ...

class Policy:
    def __init__(
        self,
        *,
        search: Search,
        deterministic: bool,
        tf32: bool,
        transforms: bool,
        max_workspace: int,
        vendor: bool,
        solvers: str,
    ) -> None: ...

class Operation(enum.Enum):
    forward = ...
    backward = ...
    double_backward = ...

class Plan:
    @property
    def problem(self) -> str: ...
    @property
    def recipe(self) -> str: ...
    @property
    def vendor(self) -> bool: ...

class PyTorchPass:
    written: str
    x: Tensor
    w: Tensor
    y: Tensor
    bias: Tensor | None
    transposed: bool
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    output_padding: list[int]
    groups: int

class Planner: ...

def planner_with_pytorch(dtypes: Sequence[DType], version: str) -> Planner: ...
def plan_together(
    calls: Sequence[tuple[Operation, Sequence[tuple[str, Tensor]]]],
    options: Options,
    policy: Policy,
    borrow: Callable[[int], tuple[object, int] | None],
    stream: int,
) -> None: ...

class Call:
    def __init__(
        self,
        operation: Operation,
        tensors: Sequence[tuple[str, Tensor]],
        options: Options,
        policy: Policy,
        borrow: Callable[[int], tuple[object, int] | None],
        stream: int,
        threads: int,
        planner: Planner | None = None,
    ) -> None: ...
    def run(
        self, addresses: Sequence[int], workspace: int, stream: int, threads: int, /
    ) -> None: ...
    @property
    def workspace_size(self) -> int: ...
    @property
    def plans(self) -> list[Plan]: ...

class Exchange:
    def __init__(self, api: object) -> None: ...
    def signature(self, tensors: tuple[object, ...], options: object, /) -> bytes: ...
    def run(
        self, call: Call, inputs: tuple[object, ...], fresh: Sequence[object], threads: int, /
    ) -> None: ...
