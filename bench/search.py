"""how far the default search's choice is from that of an exhaustive one"""

from argparse import Namespace

from bench.policies import compare


def run(args: Namespace) -> int:
    # The default goes first, or it would follow the other's stored results.
    return compare(args, measured={"search": "measure"}, exhaustive={"search": "exhaustive"})
