import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from small_runs import CHOCO, SMALL, words

import pcode
from pcode.runs.lease import Lease
from pcode.runs.provenance import identity


def test_load_gives_one_tidy_table(tmp_path):
    plain = pcode.run(**SMALL, optimizer="sgd", theta=3, out=tmp_path / "a")
    pcode.run(**SMALL | CHOCO, method="=1+1", manual_seed=2, out=tmp_path / "deep" / "b")
    table = pcode.load(tmp_path)
    assert list(table.run) == ["a"] * 3 + ["deep/b"] * 3 and list(table.method.unique()) == ["sgd", "=1+1"]
    assert list(table.train_loss[:3]) == list(plain.metrics.train_loss) and table.iteration.dtype.kind == "i"
    assert list(table.manual_seed.unique()) == [6, 2] and list(table.compress_ratio.isna()) == [True] * 3 + [False] * 3
    record = json.loads((tmp_path / "a" / "run.json").read_text())
    assert record["format"] == 1 and "torch" in record["versions"] and "git_commit" in record
    assert "does not use: --theta" in (tmp_path / "a" / "log.txt").read_text()


def test_python_writes_a_folder_only_when_asked(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    assert pcode.run(**SMALL).folder is None and not list(tmp_path.iterdir())
    assert command(*words(SMALL), "--experiment", "../up", "--timestamp", "now")[0] == 0
    assert list(pcode.load(".").run.unique()) == ["data/checkpoint/digits/logistic_regression/__up/now"]


def test_damage_is_told_and_spares_the_other_runs(tmp_path, caplog):
    for name in "abc":
        pcode.run(**SMALL, out=tmp_path / name)
    (tmp_path / "a" / "run.json").write_text("{")
    (tmp_path / "b" / "metrics.csv").write_bytes((tmp_path / "b" / "metrics.csv").read_bytes()[:-4])
    assert list(pcode.load(tmp_path).run) == ["b", "b", "c", "c", "c"]
    assert "run.json is damaged" in caplog.text and "middle of a line" in caplog.text


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 99, "status": "finished", "settings": {}}')
    with pytest.raises(pcode.InputError, match="Upgrade pcode"):
        pcode.load(tmp_path)


def test_two_runs_cannot_share_a_folder(tmp_path):
    lease = Lease(tmp_path / ".lock")
    assert lease.acquire()
    with pytest.raises(pcode.InputError, match=f"in use by process {os.getpid()}"):
        pcode.run(**SMALL, out=tmp_path)
    lease.release()


def test_a_folder_that_cannot_be_written_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(pcode.InputError, match="Cannot write to"):
        pcode.run(**SMALL, out=tmp_path / "file" / "run")


def test_exactly_one_takes_over_the_lease_of_a_dead_process(tmp_path):
    take = "import sys, pathlib; from pcode.runs.lease import Lease; assert Lease(pathlib.Path(sys.argv[1])).acquire()"
    subprocess.run([sys.executable, "-c", take, tmp_path / "lock"], check=True)
    assert (tmp_path / "lock").exists()
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(lambda _: Lease(tmp_path / "lock").acquire(), range(8))) == 1


def test_another_hosts_lease_lapses_without_heartbeats(tmp_path):
    (tmp_path / "lock").write_text(f"not-{socket.gethostname()} 1 1 token")
    assert not Lease(tmp_path / "lock").acquire()
    os.utime(tmp_path / "lock", (time.time() - 135,) * 2)  # a live one, seen by a clock that is two minutes ahead
    assert not Lease(tmp_path / "lock").acquire()
    os.utime(tmp_path / "lock", (time.time() - 200,) * 2)
    assert Lease(tmp_path / "lock").acquire()


def test_an_installation_from_git_records_its_commit(tmp_path, monkeypatch):
    (installed := tmp_path / "pcode_gossip-1.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: pcode-gossip\nVersion: 1\n")
    monkeypatch.setattr(identity, "PACKAGE", tmp_path / "pcode")
    assert identity.provenance.__wrapped__()["git_commit"] is None
    (installed / "direct_url.json").write_text('{"url": "file:///a", "vcs_info": {"vcs": "git", "commit_id": "abc"}}')
    assert identity.provenance.__wrapped__()["git_commit"] == "abc"


@pytest.mark.parametrize("rows", ["0,1\n5\n", "0,1,2\n5\n", "0,1\n5,2,3\n", "0,1\n5,low\n", "0,True\n", '0,"1\n5,2\n'])
def test_load_joins_runs_with_other_columns_and_leaves_out_a_damaged_one(rows, tmp_path, caplog):
    texts = {
        "a": "iteration,loss\n0,0.30000000000000004\n\n5,nan\n",
        "b": f"iteration,loss\n{rows}",
        "c": "iteration,loss\n0,\n9007199254740993,-inf\n",
        "d": "iteration,loss\n",
        "e": "iteration,gap\r\n0,2\r\n",
    }
    for name, text in texts.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "run.json").write_text('{"format": 1, "status": "finished", "settings": {}}')
        (tmp_path / name / "metrics.csv").write_text(text)
    table = pcode.load(tmp_path).set_index("run")
    assert "".join(table.index) == "aaccde" and f"{tmp_path / 'b' / 'metrics.csv'} is damaged" in caplog.text
    assert table["loss"].fillna(7).tolist() == [0.1 + 0.2, 7, 7, -float("inf"), 7, 7]
    assert table["gap"].dropna().to_dict() == {"e": 2}
    assert pcode.load(tmp_path / "c")["iteration"].tolist() == [0, 2**53 + 1]
    with pytest.raises(pcode.InputError, match="a number for each column"):
        pcode.load(tmp_path / "b")
