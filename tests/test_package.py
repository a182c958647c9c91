"""The package as pip installs it, away from any checkout. Its dependencies are those of the running environment."""

import json
import os
import re
import shlex
import site
import subprocess
import sys
import tomllib
import venv
from collections.abc import Callable
from pathlib import Path

import pandas as pd
import pytest
from ranks import ROOT
from small_runs import CHOCO, SMALL, untimed, words

from pcode.transport.launch import find_mpirun

pytestmark = pytest.mark.slow


def call(*command, status=0, **options):
    ended = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=900, check=False, **options)
    said = ended.stdout + ended.stderr
    assert ended.returncode == status and "Traceback" not in said, said[-4000:]
    return said


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit, so that changes not yet committed are tested too."""
    folder = tmp_path_factory.mktemp("repository")
    call("git", "init", cwd=folder)
    call("git", "--git-dir", folder / ".git", "--work-tree", ROOT, "add", "--all", cwd=ROOT)
    for step in ("-c user.name=test -c user.email=test@example.com commit --no-gpg-sign -m all", "reset --hard"):
        call("git", *step.split(), cwd=folder)
    return folder


@pytest.fixture(scope="module", params=["wheel", "git"])
def prefix(request, repository, tmp_path_factory):
    folder, source = tmp_path_factory.mktemp(request.param), f"git+{repository.as_uri()}"
    if request.param == "wheel":
        call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, repository)
        (source,) = folder.glob("*.whl")
    venv.create(folder, symlinks=True)
    call(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--no-deps", source, env=bare())
    # Python does not follow the .pth files of a folder that is added this way, so an editable pcode stays unseen.
    next(folder.glob("lib/*/site-packages")).joinpath("dependencies.pth").write_text("\n".join(site.getsitepackages()))
    return folder


def bare():
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {"OMP_NUM_THREADS": "1"}


@pytest.fixture
def pcode(prefix, tmp_path):
    def pcode(*arguments, within=(), status=0, **variables):
        return call(*within, prefix / "bin/pcode", *arguments, status=status, cwd=tmp_path, env=bare() | variables)

    return pcode


def test_it_holds_every_module_config_and_graph(prefix, repository, tmp_path):
    found = call(prefix / "bin/python", "-c", "import pcode; print(pcode.__path__[0])", cwd=tmp_path, env=bare())
    package = Path(found.strip())
    assert package.is_relative_to(prefix)
    for name, installed in {
        "pcode": package,
        "configs": package / "configs",
        "topologies": package / "topologies",
    }.items():
        files = [path.relative_to(repository / name) for path in (repository / name).rglob("*")]
        assert files and [file for file in files if not (installed / file).exists()] == []


def test_a_tiny_comparison_ranks_the_methods(pcode: Callable[..., str], tmp_path: Path) -> None:
    flags = {name: value for name, value in SMALL.items() if name != "lr"}
    pcode("compare", "D-PSGD", "GNSD", *words(flags), "--trials", 4, "--seeds", "1,2", "--jobs", 1, "--out", "two")
    assert (tmp_path / "two/report.html").is_file()
    ranked = [line.split("&")[0].strip() for line in (tmp_path / "two/ranking.tex").read_text().splitlines()]
    assert {"D-PSGD", "GNSD"} <= set(ranked)


def test_a_method_is_placed_among_the_stored_results_of_the_suite(pcode, tmp_path):
    pcode("suite", "gnsd", "--tasks", "least-squares", "--jobs", 1, "--out", "placed")
    costs = pd.read_csv(tmp_path / "placed/costs.csv")
    assert set(costs["source"]) == {"run", "stored"} and costs["method"].nunique() > 50


def test_a_run_on_a_packaged_graph_records_where_its_code_came_from(
    pcode: Callable[..., str], prefix: Path, repository: Path, tmp_path: Path
) -> None:
    pcode(*words(SMALL | {"graph_topology": "topologies/petersen.gml", "n_nodes": 10}), "--out", "run")
    record = json.loads((tmp_path / "run/run.json").read_text())
    version = tomllib.loads((repository / "pyproject.toml").read_text())["project"]["version"]
    assert record["versions"]["pcode-gossip"] == version
    is_from_wheel = any(prefix.glob("*.whl"))
    assert record["git_commit"] == (None if is_from_wheel else call("git", "rev-parse", "HEAD", cwd=repository).strip())


def test_every_example_that_it_prints_works(pcode, tmp_path):
    examples = re.findall(r"^  pcode (.*)", pcode(), re.MULTILINE)
    assert any("quickstart.yaml" in example for example in examples)
    for example in examples:
        pcode(*shlex.split(example))
    assert len(list(tmp_path.glob("runs/quickstart/*/*/metrics.csv"))) == 18 and (tmp_path / "loss.png").is_file()


def test_two_processes_give_the_result_of_one(pcode, tmp_path):
    mpirun, variables = Path(find_mpirun()), {}
    if mpirun.is_relative_to(sys.prefix):  # the mpich wheel, which is looked for in the environment itself
        variables = {"PATH": f"{mpirun.parent}:{os.environ['PATH']}", "MPI4PY_LIBMPI": f"{sys.prefix}/lib/libmpi.so.12"}
    for count in "12":
        pcode(*words(SMALL | CHOCO), "--processes", count, "--out", count, **variables)
    one, two = (untimed(pd.read_csv(tmp_path / count / "metrics.csv")) for count in "12")
    pd.testing.assert_frame_equal(one, two, check_exact=True)


def test_a_paper_is_reproduced(pcode, tmp_path):
    pcode("reproduce", "base-k", "--out", "paper")
    assert (tmp_path / "paper/results.md").is_file() and list(tmp_path.glob("paper/*.png"))


def hiding(paths):
    """The start of a command that runs with these files blanked, in a mount namespace of its own."""
    mounts = [shlex.join(["mount", "--bind", os.devnull, path]) for path in sorted(set(map(os.path.realpath, paths)))]
    return "unshare", "--mount", "sh", "-ec", "; ".join([*mounts, 'exec "$@"']), "sh"


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting needs root")
@pytest.mark.parametrize("prefix", ["wheel"], indirect=True)
def test_without_mpi_one_process_works_and_two_say_what_to_install(pcode):
    libraries = re.findall(r"=> (\S+/libmpi(?:ch)?\.so\S*)", call("ldconfig", "-p"))
    candidates = [Path(folder, name) for folder in os.get_exec_path() for name in ("mpirun", "mpiexec")]
    no_mpi = hiding([*libraries, *filter(Path.exists, candidates)])
    assert "Finished" in pcode(*words(SMALL), within=no_mpi)
    assert "Finished" in pcode(*words(SMALL), "--processes", 2, "--backend", "gloo", within=no_mpi)
    pcode("sweep", "configs/quickstart.yaml", "--num_iterations", 2, "--jobs", 2, within=no_mpi)
    assert "pip install mpich" in pcode(*words(SMALL), "--processes", 2, within=no_mpi, status=2)


def test_the_citation_and_the_changelog_state_the_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert f"\nversion: {version}\n" in (ROOT / "CITATION.cff").read_text()
    assert f"\n## {version}\n" in (ROOT / "CHANGELOG.md").read_text()
