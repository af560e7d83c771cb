"""The strides that PyTorch's own results would have. Views, DDP and torch.compile rely on them.

They depend on the backend that PyTorch would pick, which is asked of PyTorch. Each backend then
copies its operands and looks at their strides again, and this file follows those steps.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung._geometry import Geometry, output_sizes
from faltung._operations import BACKWARD, FORWARD, Operation
from faltung.torch import _private
from faltung.torch._layouts import Layout

# The CPU's backends that run one group at a time, and whose gradients may have the channels last.
_BY_GROUP = ("Slow2d", "SlowDilated2d", "SlowTranspose2d", "NnpackSpatial")


class Backend(NamedTuple):
    name: str
    last: bool  # Whether it works with the channels last.

    @property
    def is_onednn(self) -> bool:
        # PyTorch's enumeration leaves the second without a name.
        return self.name in ("Mkldnn", "MkldnnTranspose", "???")


def backend_of(like: Tensor, x: Layout, w: Layout, geometry: Geometry) -> Backend:
    """For operands with the dtype and the device of `like`."""
    if len(x.sizes) == 3:
        x, w, geometry = _as_images(x, w, geometry)
    # Nothing reads through these, so they may claim more memory than `like` has.
    stand_ins = [_private.reinterpret_tensor(like, *layout, 0) for layout in (x, w)]
    stride, padding, *rest, _ = geometry
    backend = _private.select_conv_backend(*stand_ins, None, stride, [p for p, _ in padding], *rest)
    memory_format = _private.backend_memory_format(*stand_ins, backend)
    return Backend(backend.name, memory_format != torch.contiguous_format)


def layouts_like_pytorch(
    operation: Operation, inputs: Mapping[str, Any], geometry: Geometry, wanted: Sequence[bool]
) -> dict[str, Layout]:
    """By the names of the operation's results. For any input but x, its layout will do."""
    like = inputs["x"]
    given = {name: t if isinstance(t, Layout) else Layout.of(t) for name, t in inputs.items()}
    if operation is FORWARD:
        return {"y": _forward(like, given["x"], given["w"], geometry)}
    if operation is BACKWARD:
        dx, dw = _backward(like, given["x"], given["w"], given["dy"], geometry, wanted[1])
        return {"dx": dx, "dw": dw, "db": Layout.dense(given["dy"].sizes[1:2])}
    rules = {"ddy": _second_ddy, "dx": _second_dx, "dw": _second_dw}
    names = itertools.compress(operation.outputs, wanted)
    return {name: rules[name](like, given, geometry) for name in names}


def _as_images(x: Layout, w: Layout, geometry: Geometry) -> tuple[Layout, Layout, Geometry]:
    """PyTorch runs a sequence as an image of one row."""
    stride, padding, dilation, transposed, extra, groups, _ = geometry
    geometry = Geometry(
        [1, *stride], [(0, 0), *padding], [1, *dilation], transposed, [0, *extra], groups
    )
    return x.contiguous().with_row(), w.with_row(), geometry


def _group(layout: Layout, axis: int, groups: int) -> Layout:
    if groups == 1:
        return layout
    return layout.resized(axis, layout.sizes[axis] // groups).contiguous(layout.suggests_last())


def _forward(like: Tensor, x: Layout, w: Layout, geometry: Geometry) -> Layout:
    if len(x.sizes) == 3:
        return _forward(like, *_as_images(x, w, geometry)).without_row()
    backend = backend_of(like, x, w, geometry)
    sizes = output_sizes(x.sizes, w.sizes, geometry)
    by_group = like.is_cpu and backend.name in _BY_GROUP
    if not (backend.last or by_group) or backend.name == "NnpackSpatial":
        return Layout.dense(sizes)
    x = x.contiguous(backend.last)
    if like.is_cpu:
        w = w.contiguous(backend.last)
    groups = geometry.groups if by_group else 1
    last = _group(x, 1, groups).suggests_last() or _group(w, 0, groups).suggests_last()
    y = Layout.dense((sizes[0], sizes[1] // groups, *sizes[2:]), last)
    return y if groups == 1 else y.joined(1, groups)


def _backward(
    like: Tensor, x: Layout, w: Layout, dy: Layout, geometry: Geometry, wants_dw: bool
) -> tuple[Layout, Layout]:
    """Those of dx and dw."""
    if len(x.sizes) == 3:
        x, w, geometry = _as_images(x, w, geometry)
        dx, dw = _backward(like, x, w, dy.with_row(), geometry, wants_dw)
        return dx.without_row(), dw.without_row()
    backend = backend_of(like, x, w, geometry)
    by_group = like.is_cpu and backend.name in _BY_GROUP
    # cuDNN's weight gradient follows dy too, unless it is in f64.
    follows_dy = backend.name.startswith("Cudnn") and like.dtype != torch.float64
    if not (backend.last or by_group or follows_dy):
        return Layout.dense(x.sizes), Layout.dense(w.sizes)

    if like.is_cuda:
        # Each gradient follows the two tensors that it is made of, once dy has followed x.
        x_last = (x.contiguous(backend.last) if wants_dw else x).suggests_last()
        dy_last = (dy.contiguous(x_last) if geometry.transposed else dy.to(x_last)).suggests_last()
        return (
            Layout.dense(x.sizes, dy_last or w.suggests_last()),
            Layout.dense(w.sizes, dy_last or x_last),
        )

    groups = geometry.groups if by_group else 1
    x = _group(x.contiguous(backend.last), 1, groups)
    w = _group(w.contiguous(backend.last), 0, groups)
    dx_last = x.suggests_last() or w.suggests_last()
    dw_last = w.suggests_last() if backend.name in ("Slow2d", "SlowTranspose2d") else dx_last
    dx, dw = Layout.dense(x.sizes, dx_last), Layout.dense(w.sizes, dw_last)
    return (dx, dw) if groups == 1 else (dx.joined(1, groups), dw.joined(0, groups))


# PyTorch makes each result of the double backward out of forward convolutions.


def _as_filter(like: Tensor, layout: Layout) -> Layout:
    return layout.contiguous() if like.is_cuda else layout


def _cropped(layout: Layout, sizes: Sequence[int]) -> Layout:
    return Layout(tuple(sizes), layout.strides)


def _second_ddy(like: Tensor, given: Mapping[str, Layout], geometry: Geometry) -> Layout:
    terms = [
        _forward(like, given[x], _as_filter(like, given[w]), geometry)
        for x, w in (("ddx", "w"), ("x", "ddw"))
        if x in given and w in given
    ]
    if "ddb" in given:
        sizes = given["dy"].sizes
        steps = Layout.dense((1, sizes[1], *[1] * len(sizes[2:])))
        kept = (step * (a == b) for a, b, step in zip(sizes, *steps, strict=True))
        terms.append(Layout(sizes, tuple(kept)))
    total, *others = terms
    for term in others:
        total = total.plus(term)
    return total


def _second_dx(like: Tensor, given: Mapping[str, Layout], geometry: Geometry) -> Layout:
    x, dy, ddw = given["x"], _as_filter(like, given["dy"]), _as_filter(like, given["ddw"])
    zeros = [0] * len(geometry.stride)
    # A forward pass ignores the output padding, but PyTorch's choice of a backend does not.
    back = geometry._replace(transposed=not geometry.transposed)
    if back.transposed:
        reached = output_sizes(dy.sizes, ddw.sizes, back._replace(output_padding=zeros))
        back = back._replace(
            output_padding=[a - b for a, b in zip(x.sizes, reached, strict=True)][2:]
        )
    return _cropped(_forward(like, dy, ddw, back), x.sizes)


def _second_dw(like: Tensor, given: Mapping[str, Layout], geometry: Geometry) -> Layout:
    """The batch plays the channels, and the stride the dilation. Groups run one at a time."""
    stride, padding, dilation, transposed, extra, groups, _ = geometry
    ddx, dy = given["ddx"].swapped(), given["dy"].swapped()
    ddx, dy = (each.resized(0, each.sizes[0] // groups) for each in (ddx, dy))
    dy = _as_filter(like, dy)
    pair = (dy, ddx) if transposed else (ddx, dy)
    dw = _forward(like, *pair, Geometry(dilation, padding, stride, False, extra, 1))
    return _cropped((dw if groups == 1 else dw.joined(1, groups)).swapped(), given["w"].sizes)
