"""The package as pip installs it, away from any checkout. Its dependencies are those of the running environment."""

import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pandas as pd
import pytest
from ranks import ROOT
from runs import CHOCO, SMALL, untimed, words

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
    for name in call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for step in ("init", "add --all", "-c user.name=test -c user.email=test@example.com commit --no-gpg-sign -m all"):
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


def test_it_holds_every_module_and_config(prefix, repository, tmp_path):
    found = call(prefix / "bin/python", "-c", "import pcode; print(pcode.__path__[0])", cwd=tmp_path, env=bare())
    package = Path(found.strip())
    assert package.is_relative_to(prefix)
    for source, installed in ((repository / "pcode", package), (repository / "configs", package / "configs")):
        assert all((installed / path.relative_to(source)).exists() for path in source.rglob("*"))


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
