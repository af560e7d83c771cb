"""The C++ tests hold every kernel to faltung's reference solver. This holds that one to PyTorch."""

import pytest
import torch

import faltung
from cases import BOUNDS, assert_within, edge_cases, random_cases

CASES = [case for case in edge_cases() if case.x[0] > 0] + random_cases(100, seed=1)


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("last", [False, True], ids=["first", "last"])
def test_reference_agrees_with_pytorch(case, last):
    tensors = case.tensors(torch.float64, "cpu", last)
    exact = case.exact_results(tensors)

    with faltung.torch.enabled(solvers="cpu.reference", search="estimate"):
        results = case.results(tensors)

    for name, result in results.items():
        assert_within(result, exact[name], BOUNDS[torch.float64], name)
    assert {row.recipe for row in faltung.torch.report()} == {"cpu.reference"}
