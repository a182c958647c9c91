"""pcode sweep: many runs from a config file."""

from difflib import get_close_matches
from typing import Any

from pcode.cli.parser import Parser, boolean, count, importing_torch
from pcode.errors import InputError, require
from pcode.parameters import FLAGS
from pcode.parameters.command_line import parse_flags
from pcode.transport.environment import current_world

DESCRIPTION = """Do the runs of a sweep file that its folder lacks, and print their final values.

  pcode sweep configs/quickstart.yaml --out runs/quickstart
  pcode sweep configs/quickstart.yaml --jobs 2 --num_iterations 300 --seeds 1,2
  pcode sweep configs/quickstart.yaml --slurm partition=short time=60
  mpirun -n 3 pcode sweep configs/quickstart.yaml

Any flag of a run may follow the file, and overrides it."""


def main(arguments: list[str]) -> int:
    file, options = parse_with_file(Parser("pcode sweep", DESCRIPTION), arguments)

    with importing_torch():
        from pcode import plots
        from pcode.experiments.sweep.api import folder_for, run_sweep

    table = run_sweep(file, **options)
    if current_world().rank == 0 and options["dry_run"]:
        plots.print_table(table.where(table.notna(), "").drop(columns="run").astype(str))
    elif current_world().rank == 0:
        plots.print_table(plots.summary(table))
        print(f"The runs are in {folder_for(file, options['out'])}")
    statuses = set() if options["dry_run"] else set(table["status"])
    return 1 if statuses - {"finished", "diverged"} else 3 if statuses == {"diverged"} else 0


def parse_with_file(parser: Parser, arguments: list[str]) -> tuple[str, dict[str, Any]]:
    parser.add_argument("file", metavar="FILE", help="a sweep file")
    parser.add_argument("--out", metavar="DIR", help="default: runs/NAME for the file NAME.yaml")
    parser.add_argument("--jobs", type=count, metavar="N", help="runs at once (default: 1; on Slurm, no limit)")
    options = parse(parser, arguments, reserved=("sweep", "file"))
    return options.pop("file"), options


def parse(parser: Parser, arguments: list[str], reserved: tuple[str, ...]) -> dict[str, Any]:
    """The parser's own options, those that sweeping, tuning and comparing share, and the flags of a run."""
    parser.add_argument("--seeds", metavar="1,2,3", help="the seeds of the runs that are reported")
    parser.add_argument(
        "--keep_old_results", type=boolean, default=False, metavar="True", help="though the code has changed since"
    )
    parser.add_argument("--slurm", nargs="*", metavar="NAME=VALUE", help="run on Slurm, with these options of sbatch")
    parser.add_argument("--dry_run", type=boolean, default=False, metavar="True", help="check and list, but do nothing")
    known, rest = parser.parse_known_args(arguments)
    options, flags = vars(known), parse_flags(rest)
    if options["slurm"] is not None:
        options["slurm"] = {name: value or True for name, _, value in (word.partition("=") for word in known.slurm)}
    for name in flags:  # any other unknown name may be the flag of a plugin
        if name not in FLAGS or name in options:
            for close in get_close_matches(name, ["jobs", "slurm", "dry_run", "keep_old_results"], n=1, cutoff=0.8):
                raise InputError(f"{parser.prog} does not take that spelling. Did you mean --{close}?")
        require(name not in reserved, f"--{name} is not a flag. Write: {parser.prog} {reserved[-1].upper()}")
    return options | flags
