"""Running an operation on any framework's arrays.

All that depends only on a call's signature is worked out once, and kept. What is left for each call
is to look that up, allocate the results, and hand the addresses over.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from faltung import _core
from faltung._activation import Activation, make_activation
from faltung._core import ArgumentError
from faltung._frameworks import Framework, framework_of
from faltung._geometry import REPLICATE, checked_offsets, history_length, make_geometry
from faltung._operations import SHAPED_LIKE, Operation
from faltung._policy import PolicyArguments, make_policy

# As the caller gave them: make_geometry's arguments, channels, accumulate, activation and policy.
Options = tuple[tuple[Any, ...], str, bool, Activation, PolicyArguments]

_cache = _core.CallCache()


class _Result(NamedTuple):
    name: str
    shape: Sequence[int]  # In the order in which it lies in memory.
    axes: Sequence[int] | None  # From there to the caller's order, if that is another.


class _Prepared(NamedTuple):
    call: _core.Call  # Its tensors are the given arrays, and then the new ones.
    new: Sequence[_Result]


def run(
    operation: Operation,
    inputs: Sequence[Any],
    wanted: Collection[str] | None,
    out: Mapping[str, Any],
    options: Options,
) -> tuple[Any, ...]:
    """The operation's results, with None for those that are not wanted."""
    framework = framework_of(inputs[0])
    held = {}  # An array that is held may be a copy of the caller's.
    views: dict[str, _core.Tensor] = {}
    for name, array in zip(operation.inputs, inputs, strict=True):
        if array is not None or name in ("w", "dy"):
            given = _as_offsets(array, views, options, framework) if name == "segments" else array
            held[name], views[name] = framework.take(name, given)
    for name, array in out.items():
        _check_is_result(name, operation)
        held[name], views[name] = framework.take(name, array)
        framework.check_writable(name, array)
    wanted = tuple((out or operation.outputs) if wanted is None else wanted)

    stream = framework.begin()
    signature = _core.signature((operation.outputs, views, wanted, options))
    prepared: _Prepared | None = signature and _cache.find(signature)  # type: ignore[assignment]
    if prepared is None or prepared.call.is_stale(stream):
        prepared = _prepare(operation, views, wanted, options, framework, stream)
        if signature:
            _cache.keep(signature, prepared)

    results, addresses = dict(out), [view.address for view in views.values()]
    for name, shape, _ in prepared.new:
        results[name] = array = framework.empty(shape)
        addresses.append(framework.address(array))
    prepared.call.run(addresses, not out, framework.borrow, stream)
    framework.finish()
    for name, _, axes in prepared.new:
        array = results[name] if axes is None else framework.permuted(results[name], axes)
        results[name] = framework.returned(array)
    for name, array in out.items():
        framework.write_back(array, held[name])
    return tuple(map(results.get, operation.outputs))


def _as_offsets(
    segments: Any, views: Mapping[str, _core.Tensor], options: Options, framework: Framework
) -> Any:
    """An int32 array stays as it is. Other integers are checked, and then copied to x's device."""
    if str(getattr(segments, "dtype", "")).endswith("int32") and framework.is_own(segments):
        return segments
    axis = len(views["x"].sizes) - (len(views["w"].sizes) - 2) - (options[1] == "last")
    length = views["x"].sizes[axis] if 0 <= axis < len(views["x"].sizes) else 0
    return framework.integers(
        checked_offsets(segments.tolist() if hasattr(segments, "tolist") else segments, length)
    )


@dataclass(frozen=True)
class _Axes:
    """How the caller's arrays differ from the library's order: batch, channel, spatial."""

    last: bool
    batched: bool
    packed: bool = False  # With segments, a history always has its axis of rows.

    def to_library(self, name: str, values: Sequence[int]) -> list[int]:
        """For sizes or strides."""
        values = [1, *values] if self._lacks_batch(name) else list(values)
        return [values[0], values[-1], *values[1:-1]] if self.last and len(values) > 2 else values

    def to_caller(self, name: str, sizes: Sequence[int]) -> list[int]:
        sizes = [sizes[0], *sizes[2:], sizes[1]] if self.last and len(sizes) > 2 else list(sizes)
        return sizes[1:] if self._lacks_batch(name) else sizes

    def _lacks_batch(self, name: str) -> bool:
        like = SHAPED_LIKE[name]
        return not self.batched and (like in ("x", "y") or (like == "history" and not self.packed))


def _prepare(
    operation: Operation,
    given: Mapping[str, _core.Tensor],
    wanted: Collection[str],
    options: Options,
    framework: Framework,
    stream: int,
) -> _Prepared:
    geometry, channels, accumulate, activation, policy_arguments = options
    policy = make_policy(policy_arguments).to_core()
    if channels not in ("first", "last"):
        raise ArgumentError(f"channels: expected 'first' or 'last', got {channels!r}")
    x_rank, w_rank = len(given["x"].sizes), len(given["w"].sizes)
    if w_rank - x_rank not in (0, 1):
        raise ArgumentError(
            f"x: expected {w_rank} axes, as w has, or one fewer without a batch, got {x_rank}"
        )
    layer = make_geometry(given["w"].sizes, *geometry)
    settings = layer.to_core(bool(accumulate), make_activation(activation))
    for name in wanted:
        _check_is_result(name, operation)
        if accumulate and name not in given:
            raise ArgumentError(f"out: expected an array to accumulate {name} into, got none")

    axes = _Axes(last=channels == "last", batched=x_rank == w_rank, packed="segments" in given)
    views = {}
    for name, view in given.items():
        if not view.sizes:
            raise ArgumentError(f"{name}: expected an array with axes, got a scalar")
        layout = (axes.to_library(name, each) for each in (view.sizes, view.strides))
        views[name] = _core.Tensor(view.address, view.dtype, view.device, *layout)
    x, w = views["x"], views["w"]
    y_sizes = _core.output_sizes(x.sizes, w.sizes, settings)
    sizes_like = {"x": x.sizes, "w": w.sizes, "y": y_sizes, "bias": y_sizes[1:2]}
    rows = max(views["segments"].sizes[0] - 1, 0) if axes.packed else x.sizes[0]
    sizes_like["history"] = [rows, x.sizes[1], history_length(w.sizes, layer), *x.sizes[3:]]

    if layer.padding_mode[0] == REPLICATE and "history" not in given and x.sizes[2] == 0:
        # The first position, which stands in for the history, is still to come.
        wanted = [name for name in wanted if name != "next_history"]

    new = []
    for name in (name for name in operation.outputs if name in wanted and name not in given):
        # A new array's channels lie innermost in memory if its model's do.
        sizes, model = sizes_like[SHAPED_LIKE[name]], w if SHAPED_LIKE[name] == "w" else x
        innermost = model.strides[1] == 1 and math.prod(model.sizes[2:]) > 1
        last = len(sizes) > 1 and (axes.last or innermost)
        shape = _Axes(last, axes.batched, axes.packed).to_caller(name, sizes)
        order = list(range(len(shape) - 1))
        order.insert(len(shape) - len(sizes) + 1, len(order))
        new.append(_Result(name, shape, order if last and not axes.last else None))
        views[name] = _core.Tensor(0, x.dtype, x.device, sizes, _core.dense_strides(sizes, last))
    tensors = list(views.items())
    return _Prepared(
        _core.Call(operation.kind, tensors, settings, policy, framework.borrow, stream, 0), new
    )


def _check_is_result(name: str, operation: Operation) -> None:
    if name not in operation.outputs:
        raise ArgumentError(f"expected results among {operation.outputs}, got {name!r}")
