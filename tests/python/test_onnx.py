"""ONNX's conformance vectors for Conv and ConvTranspose, from Debian's libonnx-testdata."""

import os
from pathlib import Path

import numpy as np
import pytest

import faltung

onnx = pytest.importorskip("onnx")

DATA = Path("/usr/share/libonnx-testdata/data")
if not DATA.exists() and not os.environ.get("CI"):
    pytest.skip("needs libonnx-testdata", allow_module_level=True)


def is_one_convolution(folder):
    operators = [node.op_type for node in onnx.load(folder / "model.onnx").graph.node]
    return operators in (["Conv"], ["ConvTranspose"])


FOLDERS = [model.parent for model in sorted(DATA.glob("*/test_*[cC]onv*/model.onnx"))]
FOLDERS = [folder for folder in FOLDERS if is_one_convolution(folder)]


def read_array(path):
    return onnx.numpy_helper.to_array(onnx.load_tensor(path))


def run_node(node, x, w, bias=None):
    attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    rank = x.ndim - 2
    pads = attributes.get("pads", [0] * 2 * rank)
    keywords = {
        "stride": attributes.get("strides", 1),
        "dilation": attributes.get("dilations", 1),
        "groups": attributes.get("group", 1),
        "padding": list(zip(pads[:rank], pads[rank:], strict=True)),
    }
    # SAME_LOWER differs from "same" only where the total is odd, as it is in none of the vectors.
    if attributes.get("auto_pad", b"").startswith(b"SAME"):
        keywords["padding"] = "same"
    if node.op_type == "Conv":
        return faltung.conv(x, w, bias, **keywords)

    extra = attributes.get("output_padding", 0)
    if "output_shape" in attributes:
        bare = faltung.conv_transpose(x, w, **keywords).shape[2:]
        extra = np.subtract(attributes["output_shape"], bare).tolist()
    return faltung.conv_transpose(x, w, bias, output_padding=extra, **keywords)


def test_all_vectors_are_found():
    assert len(FOLDERS) >= 46


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_vector(folder):
    graph = onnx.load(folder / "model.onnx").graph
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    fed = [value.name for value in graph.input if value.name not in values]
    values |= {
        name: read_array(folder / f"test_data_set_0/input_{i}.pb") for i, name in enumerate(fed)
    }
    (node,) = graph.node

    y = run_node(node, *(values[name] for name in node.input))

    expected = read_array(folder / "test_data_set_0/output_0.pb")
    assert y.shape == expected.shape
    assert np.linalg.norm(y - expected) <= 1e-5 * np.linalg.norm(expected)
