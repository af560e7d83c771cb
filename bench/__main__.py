"""Times faltung against PyTorch, on a GPU where there is one.

examples:
  python -m bench --family depthwise_large --mode f32-last
  python -m bench --layer 'convnext.*' --no-vendor --passes --csv results.csv
  python -m bench --suite drawn --device cpu --mode bf16-first f64-last
  ATEN_CPU_CAPABILITY=avx2 python -m bench --device cpu
  python -m bench training --family depthwise
  python -m bench double-backward --layer convnext.stage1
  python -m bench steps --model 'convnext*'
  python -m bench beside jax --family depthwise
  python -m bench flax --device cpu
  python -m bench chart results.csv speedup.svg
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import torch

import faltung
from bench import (
    beside,
    borders,
    chart,
    double_backward,
    fixed_bits,
    flax_step,
    layers,
    metal,
    norms,
    overflow,
    overhead,
    scaling,
    search,
    sequences,
    startup,
    steps,
    training_calls,
)
from bench.suite import MODES, BenchError


def _common_arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False)
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--threads", type=int, help="CPU threads, for both sides")
    add("--alone", action="store_true", help="time faltung only")
    add("--csv", type=Path, metavar="FILE", help="also write the rows here, each as it is done")
    add = parser.add_argument_group("faltung's policy").add_argument
    add(
        "--search",
        choices=["estimate", "measure", "exhaustive", "background"],
        help="by default the drop-in's for models, and measure for layers",
    )
    add("--no-vendor", dest="vendor", action="store_false", help="own kernels only")
    add("--solvers", default="", metavar="PATTERNS", help="such as 'cuda.depthwise*,cuda.cudnn'")
    add("--deterministic", action="store_true")
    add("--transforms", action=argparse.BooleanOptionalAction, default=False, help="allow Winograd")
    add("--no-norms", dest="norms", action="store_false", help="leave the norms to PyTorch")
    add("--no-fuse", dest="fuse", action="store_false", help="leave compiled graphs alone")
    return parser


def _layer_arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False)
    add = parser.add_argument_group("which rows").add_argument
    add("--suite", nargs="+", default=["layers"], help="layers, drawn, or a file like them")
    add("--family", nargs="+", default=["*"], metavar="PATTERN")
    add("--layer", nargs="+", default=["*"], metavar="PATTERN")
    add("--mode", nargs="+", choices=MODES, metavar="MODE", help=", ".join(MODES))
    add("--batch", type=int, help="instead of the suite's")
    parser.add_argument("--rounds", type=int, default=5, help="fewest timed runs (default 5)")
    return parser


def _parser() -> tuple[argparse.ArgumentParser, list[str]]:
    parser = argparse.ArgumentParser(
        "python -m bench", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(title="commands (each has its own --help)", required=True)
    common, rows = _common_arguments(), _layer_arguments()
    for name, module, parents in [
        ("layers", layers, [common, rows]),
        ("training", training_calls, [common, rows]),
        ("double-backward", double_backward, [common, rows]),
        ("fixed-bits", fixed_bits, [common, rows]),
        ("search", search, [common, rows]),
        ("borders", borders, [common, rows]),
        ("overflow", overflow, [common, rows]),
        ("beside", beside, [common, rows]),
        ("flax", flax_step, [common]),
        ("norms", norms, [common]),
        ("sequences", sequences, [common]),
        ("metal", metal, [common, rows]),
        ("scaling", scaling, [common]),
        ("steps", steps, [common]),
        ("startup", startup, [common]),
        ("overhead", overhead, [common]),
        ("chart", chart, []),
    ]:
        command = commands.add_parser(name, parents=parents, help=module.__doc__)
        command.set_defaults(run=module.run)
        if hasattr(module, "add_arguments"):
            module.add_arguments(command)
    return parser, list(commands.choices)


def main(argv: list[str]) -> int:
    """Zero if every row was measured, one if some failed, and two for a mistake in the command."""
    parser, commands = _parser()
    if not argv or argv[0] not in [*commands, "-h", "--help"]:
        argv = ["layers", *argv]
    args = parser.parse_args(argv)
    if "device" in args:
        if args.device == "cuda" and not torch.cuda.is_available():
            parser.error("--device cuda: PyTorch sees no GPU")
        if args.threads:
            torch.set_num_threads(args.threads)
        args.policy = {
            "norms": args.norms,
            "fuse": args.fuse,
            "vendor": args.vendor,
            "solvers": args.solvers,
            "deterministic": args.deterministic,
            "math": faltung.Math(transforms=args.transforms),
        }
        if args.search or args.run not in (steps.run, flax_step.run, startup.run, overhead.run):
            args.policy["search"] = args.search or "measure"
    try:
        return args.run(args)
    except (BenchError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    # Every run tunes afresh, as PyTorch does, unless it is given a folder to remember in.
    with tempfile.TemporaryDirectory() as cache:
        os.environ.setdefault("FALTUNG_CACHE_DIR", cache)
        sys.exit(main(sys.argv[1:]))
