"""Histories and segments in PyTorch's own operators, for whatever faltung's cannot serve.

Sequences lie along a tensor's third axis. Nothing here reads an offset on the host, and no offset
can make an index leave its tensor.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from faltung._geometry import Geometry


class Packing(NamedTuple):
    """How sequences that lie end to end are joined with their histories, for a plain convolution.

    packed   |a a a a|b b|            `lead` = 2, `gap` = 3
    history  |A A|  |B B|             a row for each sequence
    joined   |A A a a a a 0|B B b b|
    """

    offsets: Tensor | None  # Without them, each row is one sequence.
    length: int
    lead: int
    gap: int

    def join(self, packed: Tensor, history: Tensor | None = None) -> Tensor:
        if self.offsets is None:
            return torch.cat([_zeros(packed, self.lead) if history is None else history, packed], 2)
        starts, places = self._starts(), self._places()
        size = self.lead + self.length + (places.shape[0] - 1) * self.gap
        positions, segment = _segments_along(places, size)
        within = positions - places[segment]
        source = starts[segment] + within - self.lead
        # After x come a zero, and then the history's rows.
        parts = [packed, _zeros(packed, 1)]
        source = torch.where(source < starts[segment + 1], source, self.length)
        if history is None:
            source = torch.where(within < self.lead, self.length, source)
        else:
            parts.append(_end_to_end(history))
            source = torch.where(
                within < self.lead, self.length + 1 + segment * self.lead + within, source
            )
        return _select(torch.cat(parts, 2), source)

    def pack(self, joined: Tensor) -> Tensor:
        if self.offsets is None:
            return joined.narrow(2, self.lead, self.length)
        positions, segment = _segments_along(self._starts()[:-1], self.length)
        return _select(joined, positions + self.lead + segment * self.gap)

    def history(self, joined: Tensor) -> Tensor:
        if self.offsets is None:
            return joined[:, :, : self.lead]
        return _rows(joined, self._places()[:, None] + self._steps())

    def ends(self, packed: Tensor, history: Tensor | None) -> Tensor:
        """Each sequence's last `lead` positions, its history included. It copies only those."""
        if self.offsets is None:
            latest = packed[:, :, -self.lead :] if self.lead else packed[:, :, :0]
            joined = self.join(latest, history)
            return joined[:, :, joined.shape[2] - self.lead :].clone()
        starts = self._starts()[:, None]
        source = starts[1:] - self.lead + self._steps()
        is_own = (source >= starts[:-1]).reshape(
            source.shape[0], 1, self.lead, *[1] * (packed.dim() - 3)
        )
        own = _rows(packed if self.length else _zeros(packed, 1), source)
        if history is None:
            return torch.where(is_own, own, 0)
        row_ends = torch.arange(1, source.shape[0] + 1, device=source.device)[:, None] * self.lead
        return torch.where(
            is_own, own, _rows(_end_to_end(history), row_ends + source - starts[:-1])
        )

    def _starts(self) -> Tensor:
        assert self.offsets is not None
        return self.offsets.long()

    def _places(self) -> Tensor:
        """Where each sequence's history starts in the joined tensor."""
        starts = self._starts()[:-1]
        return starts + torch.arange(starts.shape[0], device=starts.device) * self.gap

    def _steps(self) -> Tensor:
        return torch.arange(self.lead, device=self._starts().device)


def packings(
    x: Tensor, segments: Tensor | None, geometry: Geometry
) -> tuple[Packing, Packing, Geometry]:
    """x's, y's, and the geometry of the convolution from one joined tensor to the other."""
    (lead, _), stride, length = geometry.padding[0], geometry.stride[0], x.shape[2]
    gap = -(
        -lead // stride
    )  # A gap of whole strides leaves each segment's windows where they were.
    y_offsets = segments if segments is None or stride == 1 else (segments + (stride - 1)) // stride
    return (
        Packing(segments, length, lead, gap * stride),
        Packing(y_offsets, (length + stride - 1) // stride, 0, gap),
        Geometry(geometry.stride, [(0, 0), *geometry.padding[1:]], *geometry[2:]),
    )


def convolve_joined(
    convolve: Callable[[Tensor, Tensor, Tensor | None, Geometry], Tensor],
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    history: Tensor | None,
    segments: Tensor | None,
    geometry: Geometry,
) -> Tensor:
    of_x, of_y, joined = packings(x, segments, geometry)
    return of_y.pack(convolve(of_x.join(x, history), w, bias, joined))


def _segments_along(starts: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Each position, and the last segment that starts at or before it."""
    later = starts[1:].clamp(min=0, max=size)
    marks = starts.new_zeros(size + 1).scatter_add(0, later, torch.ones_like(later))
    return torch.arange(size, device=starts.device), marks[:-1].cumsum(0)


def _select(tensor: Tensor, positions: Tensor) -> Tensor:
    return tensor.index_select(2, positions.clamp(min=0, max=tensor.shape[2] - 1))


def _rows(tensor: Tensor, positions: Tensor) -> Tensor:
    """A row of the result for each row of positions."""
    rows = _select(tensor, positions.flatten())
    return rows.reshape(tensor.shape[1], *positions.shape, *tensor.shape[3:]).transpose(0, 1)


def _end_to_end(history: Tensor) -> Tensor:
    return history.transpose(0, 1).flatten(1, 2).unsqueeze(0)


def _zeros(like: Tensor, length: int) -> Tensor:
    return like.new_zeros(like.shape[0], like.shape[1], length, *like.shape[3:])
