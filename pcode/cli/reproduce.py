"""pcode reproduce: a paper's figure, and whether its claims held."""

from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pcode.cli.parser import Parser, boolean, count
from pcode.errors import InputError, require
from pcode.parameters import FLAGS
from pcode.parameters.command_line import parse_flags
from pcode.transport.environment import current_world

DESCRIPTION = """Run a paper's experiment, draw its figures and check its claims. Runs that are done are not repeated.

  pcode reproduce --list
  pcode reproduce choco-gossip
  pcode reproduce docom --scale paper --dry_run True

Any flag of a run may follow the name, such as --data_dir. It overrides the recipe, and the figures say so."""


def main(arguments: list[str]) -> int:
    parser = Parser("pcode reproduce", DESCRIPTION)
    parser.add_argument("name", nargs="?", metavar="NAME", help="a recipe")
    parser.add_argument("--list", action="store_true", help="show the recipes")
    scales = "quick (the default) downloads nothing; medium puts MNIST in place of a problem that takes days"
    parser.add_argument("--scale", choices=["quick", "medium", "paper"], default="quick", help=scales)
    parser.add_argument("--out", metavar="DIR", help="default: runs/NAME-SCALE")
    parser.add_argument("--format", choices=["png", "pdf", "svg"], default="png", help="of the figures (default: png)")
    parser.add_argument("--jobs", type=count, metavar="N", help="runs at once (default: 1)")
    parser.add_argument("--dry_run", type=boolean, default=False, metavar="True", help="check and count the runs")
    options, rest = parser.parse_known_args(arguments)
    if options.list:
        require(len(arguments) == 1, "--list takes nothing else. To run a recipe, leave it out.")
        return _list()
    require(options.name, "Name a recipe. See pcode reproduce --list.")
    require(options.out is None or options.out.strip(), "--out must name a folder.")
    require(current_world().size == 1, "pcode reproduce starts its own processes. Leave out mpirun, and use --jobs.")
    flags = parse_flags(rest)
    for name in flags.keys() - FLAGS.keys():  # any other unknown name may be the flag of a plugin
        for close in get_close_matches(name, ["scale", "format", "jobs", "dry_run"], n=1, cutoff=0.8):
            raise InputError(f"{parser.prog} does not take --{name}. Did you mean --{close}?")
    return _reproduce(options, flags)


def _list() -> int:
    from pcode.experiments.reproduce.recipe import find_recipe, recipe_names

    for name in recipe_names():
        recipe = find_recipe(name)
        print(f"{name:<18} {', '.join(recipe.scales):<21} {recipe.title}")
    return 0


def _reproduce(options: Any, flags: dict[str, Any]) -> int:
    from pcode.experiments.reproduce.recipe import find_recipe

    recipe = find_recipe(options.name)

    from pcode import plots
    from pcode.experiments.reproduce.api import Reproduction
    from pcode.experiments.reproduce.published import side_by_side

    out = Path(options.out or f"runs/{recipe.name}-{options.scale}").expanduser()
    reproduction = Reproduction(recipe, options.scale, out, flags)
    print(*filter(None, [recipe.title, recipe.source, reproduction.note]), sep="\n")
    print(f"The settings and their origins are in {recipe.sweep(options.scale)}", flush=True)
    if options.dry_run:
        print(f"All {len(reproduction.tasks)} runs are valid. Nothing was run.")
        return 0
    findings = reproduction.carry_out(options.jobs, options.format)
    plots.print_table(findings.summary)
    print()
    if findings.readings:
        plots.print_table(side_by_side(findings.readings))
        print(*findings.on_published(), "", sep="\n")
    for verdict in findings.verdicts:
        print(f"{verdict.word.upper()}: {verdict.claim.says}\n    {verdict.evidence}")
    print(f"\nWrote {', '.join(map(str, findings.files))}")
    return 0
