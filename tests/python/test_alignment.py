"""Memory that is not aligned to its elements, as in a mapped checkpoint, is served everywhere."""

import numpy as np
import pytest
import torch

import faltung
from cases import BOUNDS, Case, assert_served, assert_within
from test_arrays import Library, results

DEPTHWISE = Case(x=(2, 8, 10, 10), w=(8, 1, 7, 7), padding=(3,), groups=8)
TRANSPOSED = Case(x=(2, 4, 7), w=(4, 3, 3), stride=(2,), transposed=True)
OPERANDS = ["x", "w", "b", "dy", "ddx", "ddw", "ddb"]


def shifted(tensor):
    """The same values, one byte past an aligned address."""
    memory = torch.frombuffer(bytearray(tensor.nbytes + 1), dtype=tensor.dtype, offset=1)
    assert memory.data_ptr() % 2 == 1
    memory.view(torch.uint8).copy_(tensor.flatten().view(torch.uint8))
    return memory.view(tensor.shape)


def in_records(tensor):
    """A field of packed records, whose strides are not whole elements."""
    records = np.zeros(tensor.shape, [("tag", "u1"), ("value", tensor.numpy().dtype)])
    records["value"] = tensor.numpy()
    return records["value"]


def swapped(tensor):
    return tensor.numpy().astype(tensor.numpy().dtype.newbyteorder())


FORMS = {
    "torch": shifted,
    "numpy": lambda tensor: shifted(tensor).numpy(),
    "records": in_records,
    "swapped": swapped,
}


def as_tensor(array):
    return array.clone() if isinstance(array, torch.Tensor) else torch.tensor(array.astype("=f8"))


def assert_exact(ours, exact, dtype):
    for name, result in ours.items():
        assert_within(as_tensor(result), exact[name], BOUNDS[dtype], name)


@pytest.mark.parametrize("case", [DEPTHWISE, TRANSPOSED], ids=str)
@pytest.mark.parametrize("names", [*OPERANDS, " ".join(OPERANDS)])
def test_the_drop_in(names, case):
    dtype = torch.float32 if names in OPERANDS else torch.bfloat16
    t = case.tensors(dtype, "cpu")
    exact = case.exact_results(t)
    with faltung.torch.enabled():
        case.results(t)  # These plans must not serve the others.
        ours = case.results(t | {name: shifted(t[name]) for name in names.split()})
    assert_served()
    assert_exact(ours, exact, dtype)


def test_the_torch_function():
    t = DEPTHWISE.tensors(torch.float64, "cpu")
    exact = DEPTHWISE.exact_results(t)
    leaves = [shifted(t[name]).requires_grad_() for name in ("x", "w", "b")]
    with faltung.torch.enabled():
        y = faltung.torch.conv(*leaves, padding=3, groups=8)
        gradients = torch.autograd.grad(y, leaves, shifted(t["dy"]))
    assert_served()
    assert_exact(dict(zip(exact, (y, *gradients), strict=False)), exact, torch.float64)


@pytest.mark.parametrize("case", [DEPTHWISE, TRANSPOSED], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_the_inputs_of_the_array_functions(form, case):
    t = case.tensors(torch.float32, "cpu")
    arrays = {name: FORMS[form](tensor) for name, tensor in t.items()}
    assert_exact(results(case, arrays), case.exact_results(t), torch.float32)


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("mode", ["zeros", "circular"])
@pytest.mark.parametrize("form", FORMS)
def test_the_outputs_of_the_array_functions(form, mode, accumulate):
    t = DEPTHWISE.tensors(torch.float64, "cpu")
    keywords = {"padding": 3, "groups": 8, "padding_mode": mode}
    plain = [t[name] for name in ("x", "w", "dy")]
    before = {"y": t["dy"], "dx": t["ddx"], "dw": t["ddw"], "db": t["ddb"]}
    fresh = (faltung.conv(*plain[:2], **keywords), *faltung.conv_backward(*plain, **keywords))
    exact = {n: new + accumulate * before[n] for n, new in zip(before, fresh, strict=True)}

    x, w, dy = map(FORMS[form], plain)
    out = {name: FORMS[form](tensor) for name, tensor in before.items()}
    keywords["accumulate"] = accumulate
    assert faltung.conv(x, w, out=out["y"], **keywords) is out["y"]
    faltung.conv_backward(x, w, dy, out={n: out[n] for n in ("dx", "dw", "db")}, **keywords)
    assert_exact(out, exact, torch.float64)


def test_arrays_on_a_gpu(gpu):
    library = Library("cupy", gpu)
    cupy = library.module

    def shifted_on_gpu(tensor):
        memory = cupy.zeros(tensor.nbytes + 2, "u1")
        memory[2:] = cupy.array(tensor.flatten().view(torch.uint8).numpy())
        return cupy.ndarray(tuple(tensor.shape), "f4", memory.data + 2)

    t = DEPTHWISE.tensors(torch.float32, "cpu")
    ours = results(DEPTHWISE, {name: shifted_on_gpu(tensor) for name, tensor in t.items()})
    ours = {name: library.tensor(result) for name, result in ours.items()}
    assert_exact(ours, DEPTHWISE.exact_results(t), torch.float32)
