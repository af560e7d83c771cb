"""what `deterministic` costs: each layer's plan by estimate against its plan by measurement"""

from argparse import Namespace

from bench.policies import compare


def run(args: Namespace) -> int:
    return compare(args, measured={"deterministic": False}, fixed={"deterministic": True})
