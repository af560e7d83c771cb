"""Tensors past 2^31 elements or bytes, checked at their ends and where 32-bit indices wrap."""

import pytest
import torch
import torch.nn.functional as F

import faltung
from cases import BOUNDS, Case, assert_within, needs_gpu

pytestmark = pytest.mark.slow

MANY_IMAGES = Case(x=(64, 128, 513, 513), w=(128, 128, 3, 3), stride=(2,))
ONE_VOLUME = Case(x=(1, 64, 362, 370, 251), w=(32, 64, 3, 3, 3), padding=(1,))
ONE_STRIDED_IMAGE = Case(x=(1, 16, 12000, 12000), w=(16, 16, 3, 3), stride=(2,))
ONE_IMAGE = Case(x=(1, 2, 32800, 32800), w=(2, 1, 3, 3), padding=(1,), groups=2)
ONE_THIN_IMAGE = Case(x=(1, 2, 32800, 32800), w=(2, 2, 3, 3), padding=(1,))


def noise(sizes, dtype, device, last):
    """Repeats a block whose length is a prime, which is quicker than drawing billions of values."""
    order = (sizes[0], *sizes[2:], sizes[1]) if last else sizes
    tensor = torch.empty(order, dtype=dtype, device=device)
    block = torch.randn(16_777_259, device=device).to(dtype)
    for part in tensor.view(-1).split(len(block)):
        part.copy_(block[: len(part)])
    return tensor.movedim(-1, 1) if last else tensor


def telling_places(tensor):
    """The sample and position of the first and last elements, and of those around each boundary."""
    boundaries = {2**power // unit for power in (31, 32) for unit in (1, tensor.element_size())}
    offsets = {0, tensor.numel() - 1} | {b - side for b in boundaries for side in (0, 1)}
    indices = [
        [
            offset // stride % size
            for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        ]
        for offset in offsets
        if offset < tensor.numel()
    ]
    return {(sample, *position) for sample, _, *position in indices}


class Windows:
    """A convolution taken apart: each position of y depends on one small window of x."""

    def __init__(self, case):
        self.case, self.y_extents = case, case.y[2:]
        self.kernel, self.stride, self.pad = case.w[2], case.stride[0], case.padding[0]

    def of(self, x, place):
        """The window of a place in y, padded, in fp64 on the CPU."""
        sample, *position = place
        starts = [index * self.stride - self.pad for index in position]
        part = x[(sample, slice(None), *(slice(max(s, 0), s + self.kernel) for s in starts))]
        padding = []
        for start, length in zip(starts, part.shape[1:], strict=True):
            before = max(-start, 0)
            padding = [before, self.kernel - before - length, *padding]
        return F.pad(part.to("cpu", torch.float64), padding)[None]

    def covering(self, place):
        """For a place in x: each place in y whose window holds it, and the tap that it meets."""
        sample, *position = place
        for tap in torch.cartesian_prod(*[torch.arange(self.kernel)] * len(position)).tolist():
            steps = [
                divmod(i + self.pad - r, self.stride) for i, r in zip(position, tap, strict=True)
            ]
            if all(
                rest == 0 and 0 <= o < n for (o, rest), n in zip(steps, self.y_extents, strict=True)
            ):
                yield (sample, *(o for o, _ in steps)), tap

    def convolve(self, window, w):
        return (F.conv2d if window.dim() == 4 else F.conv3d)(window, w, groups=self.case.groups)


def channels_at(tensor, place):
    return tensor[(place[0], slice(None), *place[1:])]


def stacked(tensor, places):
    return torch.stack([channels_at(tensor, place) for place in places]).to("cpu", torch.float64)


@pytest.mark.parametrize(
    ("case", "dtype", "device", "last"),
    [
        pytest.param(MANY_IMAGES, torch.bfloat16, "cuda", False, marks=needs_gpu),
        pytest.param(MANY_IMAGES, torch.bfloat16, "cuda", True, marks=needs_gpu),
        pytest.param(ONE_VOLUME, torch.float16, "cuda", False, marks=needs_gpu),
        pytest.param(ONE_STRIDED_IMAGE, torch.bfloat16, "cuda", False, marks=needs_gpu),
        pytest.param(ONE_IMAGE, torch.float32, "cuda", False, marks=needs_gpu),
        pytest.param(ONE_THIN_IMAGE, torch.bfloat16, "cuda", False, marks=needs_gpu),
        (ONE_IMAGE, torch.bfloat16, "cpu", False),
    ],
    ids=str,
)
def test_every_pass_is_right_past_two_to_the_31(case, dtype, device, last):
    windows, bound = Windows(case), BOUNDS[dtype]
    x, w = noise(case.x, dtype, device, last), noise(case.w, dtype, device, last)
    exact_w = w.to("cpu", torch.float64).requires_grad_()
    options = case.keywords | {"search": "estimate"}
    del options["transposed"], options["output_padding"]

    y = faltung.conv(x, w, **options)
    x_places = sorted(telling_places(x))
    y_places = sorted(telling_places(y) | {o for p in x_places for o, _ in windows.covering(p)})
    exact_y = torch.stack([windows.convolve(windows.of(x, p), exact_w).flatten() for p in y_places])
    assert_within(stacked(y, y_places), exact_y, bound, "y")

    # From here on y serves as dy, first as it is and then with zeros at all other places.
    exact_dx = torch.zeros(len(x_places), case.x[1], dtype=torch.float64)
    for row, place in zip(exact_dx, x_places, strict=True):
        for source, tap in windows.covering(place):
            window = windows.of(x, source).requires_grad_()
            result = windows.convolve(window, exact_w).flatten()
            (gradient,) = torch.autograd.grad(result, window, stacked(y, [source])[0])
            row += channels_at(gradient, (0, *tap))
    kept = stacked(y, y_places)
    (exact_dw,) = torch.autograd.grad(exact_y, exact_w, kept)
    sparse = dict(zip(y_places, kept.to(device, dtype), strict=True))

    dx = faltung.conv_backward(x, w, y, wanted=["dx"], **options)[0]
    assert_within(stacked(dx, x_places), exact_dx, bound, "dx")
    del dx
    y.zero_()
    for place, values in sparse.items():
        channels_at(y, place).copy_(values)
    assert_within(
        faltung.conv_backward(x, w, y, wanted=["dw"], **options)[1], exact_dw, bound, "dw"
    )
