"""The stand-in and the lint refuse what Metal or PyTorch would."""

import pytest
import torch

from stand_in import compile_shader

SOURCE = """
#include <metal_stdlib>
using namespace metal;
inline void twice(thread float& value) { value *= 2; }
kernel void turn(device float* x [[buffer(0)]], constant long* last [[buffer(1)]],
                 uint lane [[thread_position_in_threadgroup]]) {
  threadgroup float shared[64];
  float value = x[lane];
  twice(value);
  shared[lane] = value;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  x[lane] = shared[last[0] - lane];
}
"""
BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"


def turned(source):
    x = torch.arange(66.0)
    compile_shader(source).turn(x[2:], [63], threads=64, group_size=64)
    return x[2:].tolist()


def test_a_kernel_runs_and_needs_its_barrier():
    assert turned(SOURCE) == list(range(130, 2, -2))
    assert turned(SOURCE.replace(BARRIER, "")) != turned(SOURCE)
    with pytest.raises(RuntimeError, match="missed a barrier"):
        turned(SOURCE.replace(BARRIER, f"if (lane > 0) {BARRIER}"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("thread float&", "float&", "no address space"),
        ("constant long*", "constant long long*", "a type that Metal lacks"),
        ("thread_position_in_threadgroup", "thread_position_in_group", "an unknown attribute"),
        (" [[buffer(1)]]", "", "has no attribute"),
        ("buffer(1)", "buffer(31)", "more than 31 buffers"),
        ("twice(value);", "[&]() { value *= 2; }();", "a lambda"),
        ("twice(value);", "if constexpr (true) twice(value);", "Metal 3.1 lacks"),
        ("twice(value);", "twice(x[0]);", "no matching function"),
        ("shared[64]", "shared[8193]", "32772 bytes of threadgroup memory"),
    ],
)
def test_source_that_metal_refuses(old, new, message):
    with pytest.raises(SyntaxError, match=message):
        compile_shader(SOURCE.replace(old, new))


@pytest.mark.parametrize(
    ("last", "grid"),
    [
        ([None], (64, 64)),
        ([[]], (64, 64)),
        ([], (64, 64)),
        ([[0] * 513], (64, 64)),
        ([63], (2048, 2048)),
        ([63], (2**32, 64)),
        ([63], (0, 64)),
    ],
)
def test_launches_that_metal_refuses(last, grid):
    with pytest.raises((RuntimeError, ValueError)):
        compile_shader(SOURCE).turn(torch.zeros(64), *last, threads=grid[0], group_size=grid[1])
