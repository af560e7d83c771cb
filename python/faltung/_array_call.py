"""Running an operation on any framework's arrays."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from faltung import _borders, _core
from faltung._core import ArgumentError
from faltung._frameworks import Framework, framework_of
from faltung._geometry import Geometry, with_counts
from faltung._operations import SHAPED_LIKE, Operation
from faltung._policy import Policy
from faltung._workspace import Loan, room_below

Arrays = dict[str, Any]

_WORKSPACE_ALIGNMENT = 64


@dataclass(frozen=True)
class _Axes:
    """How the caller's arrays differ from the library's order: batch, channel, spatial."""

    last: bool
    batched: bool

    @property
    def first_spatial(self) -> int:
        return int(self.batched) + int(not self.last)

    def to_library(self, name: str, values: Sequence[int]) -> list[int]:
        """For sizes or strides."""
        values = [1, *values] if self._lacks_batch(name) else list(values)
        return [values[0], values[-1], *values[1:-1]] if self.last and len(values) > 2 else values

    def to_caller(self, name: str, sizes: Sequence[int]) -> list[int]:
        sizes = [sizes[0], *sizes[2:], sizes[1]] if self.last and len(sizes) > 2 else list(sizes)
        return sizes[1:] if self._lacks_batch(name) else sizes

    def _lacks_batch(self, name: str) -> bool:
        return not self.batched and SHAPED_LIKE[name] in ("x", "y")


class ArrayCall:
    def __init__(
        self,
        operation: Operation,
        inputs: Sequence[Any],
        out: Mapping[str, Any],
        channels: str,
        accumulate: bool,
        policy: Policy,
    ) -> None:
        if channels not in ("first", "last"):
            raise ArgumentError(f"channels: expected 'first' or 'last', got {channels!r}")
        named = zip(operation.inputs, inputs, strict=True)
        given = {n: a for n, a in named if a is not None or n in ("x", "w", "dy")}
        self._framework: Framework = framework_of({**given, **out})
        self._inputs = {
            name: self._framework.addressable(self._framework.plain(name, array))
            for name, array in given.items()
        }
        self._operation, self._out = operation, dict(out)
        self._accumulate, self._policy = accumulate, policy

        x, w = inputs[:2]
        if w.ndim - x.ndim not in (0, 1):
            raise ArgumentError(
                f"x: expected {w.ndim} axes, as w has, or one fewer without a batch, got {x.ndim}"
            )
        self._axes = _Axes(last=channels == "last", batched=x.ndim == w.ndim)

    def run(self, wanted: Collection[str], geometry: Geometry, padding_mode: str) -> Arrays:
        for name in [*wanted, *self._out]:
            if name not in self._operation.outputs:
                raise ArgumentError(
                    f"expected results among {self._operation.outputs}, got {name!r}"
                )
            if name in self._out:
                self._framework.check_writable(name, self._out[name])
            elif self._accumulate:
                raise ArgumentError(f"out: expected an array to accumulate {name} into, got none")
        wanted = [name for name in self._operation.outputs if name in wanted or name in self._out]
        targets = {name: self._framework.plain(name, array) for name, array in self._out.items()}
        out = {name: self._framework.addressable(array) for name, array in targets.items()}
        if padding_mode == "zeros":
            results = self._run(self._inputs, wanted, out, geometry)
        else:
            results = self._run_padded(wanted, out, geometry, padding_mode)
        for name, target in targets.items():
            if out[name] is not target:
                target[...] = out[name]
        return results | self._out

    def _run_padded(
        self, wanted: Sequence[str], out: Arrays, geometry: Geometry, mode: str
    ) -> Arrays:
        framework, inputs, out = self._framework, dict(self._inputs), dict(out)
        x_sizes, w_sizes = (self._view(name, inputs[name]).sizes for name in ("x", "w"))
        _core.output_sizes(x_sizes, w_sizes, geometry.to_core())  # Checks them before any copy.
        padding = with_counts(geometry, x_sizes[2:], w_sizes[2:]).padding
        border = (self._axes.first_spatial, padding, mode)

        # The library will see only padded copies of these, so it cannot check them.
        x, dx = inputs["x"], out.pop("dx", None)
        for name, array in (("ddx", inputs.get("ddx")), ("dx", dx)):
            if array is not None and (array.shape, array.dtype) != (x.shape, x.dtype):
                raise ArgumentError(
                    f"{name}: expected {x.dtype} of sizes {list(x.shape)}, as x has, "
                    f"got {array.dtype} of sizes {list(array.shape)}"
                )
        for name in inputs.keys() & {"x", "ddx"}:
            inputs[name] = _borders.pad(framework.xp, inputs[name], *border)
        if dx is not None and self._accumulate:
            out["dx"] = framework.xp.zeros_like(inputs["x"])

        results = self._run(inputs, wanted, out, geometry._replace(padding=[(0, 0)]))
        if "dx" in results:
            results["dx"] = _borders.fold(framework.xp, framework.add_at, results["dx"], *border)
        if dx is not None:
            dx[...] = dx + results["dx"] if self._accumulate else results["dx"]
            results["dx"] = dx
        return results

    def _run(
        self, inputs: Arrays, wanted: Sequence[str], out: Arrays, geometry: Geometry
    ) -> Arrays:
        options = geometry.to_core(self._accumulate)
        views = {name: self._view(name, array) for name, array in inputs.items()}
        x, w = views["x"], views["w"]
        y_sizes = _core.output_sizes(x.sizes, w.sizes, options)
        sizes = {"x": x.sizes, "w": w.sizes, "y": y_sizes, "bias": y_sizes[1:2]}
        results = {}
        for name in wanted:
            kind = SHAPED_LIKE[name]
            model = w if kind == "w" else x
            results[name] = out[name] if name in out else self._new(name, sizes[kind], model)
            views[name] = self._view(name, results[name])

        stream = self._framework.begin()
        call, workspace = self._plan(list(views.items()), options, stream)
        call.run([view.address for view in views.values()], workspace[1], stream, 0)
        self._framework.finish(list(results.values()))
        return results

    def _plan(
        self, tensors: list[tuple[str, _core.Tensor]], options: _core.Options, stream: int
    ) -> tuple[_core.Call, Loan]:
        """The best call whose workspace can be had, and that workspace."""
        kind, policy = self._operation.kind, self._policy
        call = _core.Call(kind, tensors, options, policy.to_core(), self._borrow, stream, 0)
        while size := call.workspace_size:
            if workspace := self._borrow(size):
                return call, workspace
            shortage = _core.OutOfMemoryError(f"no room for a workspace of {size} bytes")
            if policy.deterministic:
                raise shortage  # Another plan would give other bits.
            policy = policy.within(room_below(size, self._borrow))
            try:
                call = _core.Call(kind, tensors, options, policy.to_core(), self._borrow, stream, 0)
            except _core.UnsupportedError as refusal:
                raise shortage from refusal
        return call, (None, 0)

    def _view(self, name: str, array: Any) -> _core.Tensor:
        view = self._framework.view(name, array)
        if not view.sizes:
            raise ArgumentError(f"{name}: expected an array with axes, got a scalar")
        sizes, strides = (self._axes.to_library(name, v) for v in (view.sizes, view.strides))
        return _core.Tensor(view.address, view.dtype, view.device, sizes, strides)

    def _new(self, name: str, sizes: Sequence[int], model: _core.Tensor) -> Any:
        """An array whose channels lie innermost in memory if the model's do."""
        innermost = model.strides[1] == 1 and math.prod(model.sizes[2:]) > 1
        if self._axes.last or not innermost or len(sizes) == 1:
            return self._framework.empty(self._axes.to_caller(name, sizes))
        shape = _Axes(last=True, batched=self._axes.batched).to_caller(name, sizes)
        return self._framework.xp.moveaxis(self._framework.empty(shape), -1, 1 - len(sizes))

    def _borrow(self, size: int) -> Loan | None:
        element = self._framework.like.dtype.itemsize
        try:
            block = self._framework.empty([(size + _WORKSPACE_ALIGNMENT) // element + 1])
        except (MemoryError, RuntimeError):  # PyTorch and JAX raise the second.
            return None
        address = self._framework.view("workspace", block).address
        return block, address + -address % _WORKSPACE_ALIGNMENT
