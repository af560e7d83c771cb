"""Where benchmarks run: random tensors, a stopwatch and the hardware's limits, for each device."""

import contextlib
import functools
import math
import os
import platform
import re
import statistics
import time
from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import faltung
from bench.suite import Layer, Mode, Sizes
from faltung import _core

Tensors = dict[str, Tensor]
Work = Callable[[Tensors], Any]
Side = Callable[[], contextlib.AbstractContextManager[Any]]  # Within it, that side's kernels run.


def sides_of(args: Namespace) -> dict[str, Side]:
    ours: dict[str, Side] = {"faltung": functools.partial(faltung.torch.enabled, **args.policy)}
    return ours if args.alone else {"pytorch": contextlib.nullcontext, **ours}


class Machine(ABC):
    device: str
    _copy_bytes: int
    _matrix_side: int

    def __init__(self, rounds: int) -> None:
        self.rounds = rounds
        self._noise: dict[torch.dtype, Tensor] = {}
        self._rates: dict[torch.dtype, float] = {}

    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def copies(self, size: int) -> int:
        """How many sets of tensors the timing takes turns on, if one has this many bytes."""

    @abstractmethod
    def measure(
        self, sides: Mapping[str, Side], works: Sequence[Work], sets: Sequence[Tensors]
    ) -> dict[str, list[float]]:
        """The seconds of each work on each side. All of them must have run once already."""

    def __str__(self) -> str:
        return f"{self.name()}; PyTorch {torch.__version__}, faltung {faltung.__version__}"

    def tensors(self, sizes: Mapping[str, Sizes], mode: Mode) -> list[Tensors]:
        """Sets of random tensors. They are views of one buffer, which is drawn only as it grows."""
        room = {name: -(-math.prod(size) // 256) * 256 for name, size in sizes.items()}
        set_room = sum(room.values())
        copies = self.copies(set_room * mode.dtype.itemsize)
        noise = self._noise.get(mode.dtype)
        if noise is None or len(noise) < copies * set_room:
            noise = torch.randn(copies * set_room, dtype=mode.dtype, device=self.device)
            self._noise[mode.dtype] = noise

        return [
            dict(
                zip(
                    sizes,
                    map(mode.view, one.split(list(room.values())), sizes.values()),
                    strict=True,
                )
            )
            for one in noise[: copies * set_room].split(set_room)
        ]

    def floor(self, layer: Layer, mode: Mode) -> float:
        """The seconds that any one pass needs for its bytes or for its arithmetic."""
        # Few CPUs multiply 16-bit numbers, and the others have no reason to be slower than in f32.
        dtype = torch.float32 if self.device == "cpu" and mode.dtype.itemsize == 2 else mode.dtype
        if dtype not in self._rates:
            side = self._matrix_side
            matrix = torch.randn(side, side, dtype=dtype, device=self.device)
            self._rates[dtype] = side**3 / self._seconds(lambda _: matrix @ matrix)
        size = layer.elements * mode.dtype.itemsize
        return max(size / self.bandwidth, layer.multiply_adds / self._rates[dtype])

    @functools.cached_property
    def bandwidth(self) -> float:
        """Bytes a second in a large copy."""
        source = torch.ones(self._copy_bytes // 4, device=self.device)
        target = torch.empty_like(source)
        return 2 * self._copy_bytes / self._seconds(lambda _: torch.neg(source, out=target))

    def _seconds(self, work: Work) -> float:
        work({})
        return self.measure({"": contextlib.nullcontext}, [work], [{}, {}])[""][0]


class Cpu(Machine):
    device = "cpu"
    _copy_bytes = 128 << 20
    _matrix_side = 1024
    _LEAST_SECONDS = 0.5
    _MOST_REPEATS = 10

    def __init__(self, rounds: int) -> None:
        super().__init__(rounds)
        # Where PyTorch's own kernels are held to AVX2, so are its oneDNN and faltung.
        if os.environ.get("ATEN_CPU_CAPABILITY") == "avx2":
            os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"
            _core.forgo_avx512()

    def name(self) -> str:
        info = Path("/proc/cpuinfo")  # Only Linux has it.
        model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
        vectors, threads = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
        return f"{model[1] if model else platform.machine()} ({vectors}), {threads} threads"

    def copies(self, size: int) -> int:
        return 1

    def measure(
        self, sides: Mapping[str, Side], works: Sequence[Work], sets: Sequence[Tensors]
    ) -> dict[str, list[float]]:
        """The sides alternate, so that noise falls on both, and each keeps its fastest run.

        Short works get more rounds, or else one stall of the host could cover them all.
        """
        fastest = {name: [math.inf] * len(works) for name in sides}
        until = time.perf_counter() + self._LEAST_SECONDS
        for done in range(self._MOST_REPEATS * self.rounds):
            if done >= self.rounds and time.perf_counter() > until:
                break
            for name, side in sides.items():
                with side():
                    for index, work in enumerate(works):
                        start = time.perf_counter()
                        work(sets[0])
                        elapsed = time.perf_counter() - start
                        fastest[name][index] = min(fastest[name][index], elapsed)
        return fastest


class Gpu(Machine):
    device = "cuda"
    _copy_bytes = 512 << 20
    _matrix_side = 8192
    ROTATION_BYTES = 200_000_000  # Four times an H100's cache.

    def __init__(self, rounds: int) -> None:
        super().__init__(rounds)
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = True
        torch.backends.cuda.matmul.allow_tf32 = True
        torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
        # All graphs share one pool of memory, which lasts only as long as some graph that uses it.
        self._pool = torch.cuda.graph_pool_handle()
        self._pool_keeper = self._capture(lambda _: torch.zeros(1, device="cuda"), [{}])

    def name(self) -> str:
        return f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}"

    def copies(self, size: int) -> int:
        return min(max(math.ceil(self.ROTATION_BYTES / size), 2), 256)

    def measure(
        self, sides: Mapping[str, Side], works: Sequence[Work], sets: Sequence[Tensors]
    ) -> dict[str, list[float]]:
        """The median replay of a graph that runs the work once on each set."""
        seconds = {}
        for name, side in sides.items():
            with side():
                graphs = [self._capture(work, sets) for work in works]
            marks = [self._replay(graph) for graph in graphs]
            torch.cuda.synchronize()
            seconds[name] = [
                statistics.median(map(torch.cuda.Event.elapsed_time, m, m[1:])) / 1e3 / len(sets)
                for m in marks
            ]
        return seconds

    def _capture(self, work: Work, sets: Sequence[Tensors]) -> torch.cuda.CUDAGraph:
        # Not torch.cuda.graph, which waits for the device and empties the allocator's cache.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool=self._pool)
        try:
            results = list(map(work, sets))  # Held together, so that they too lie apart.
        finally:
            graph.capture_end()
        del results
        return graph

    def _replay(self, graph: torch.cuda.CUDAGraph) -> list[torch.cuda.Event]:
        """Marks the end of each replay. The first, which uploads the graph, starts the clock."""
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(self.rounds + 1)]
        for mark in marks:
            graph.replay()
            mark.record()
        return marks


def machine_of(args: Namespace) -> Machine:
    machine = (Gpu if args.device == "cuda" else Cpu)(getattr(args, "rounds", 1))
    print(machine, flush=True)
    return machine
