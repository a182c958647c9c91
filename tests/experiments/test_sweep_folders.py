"""What a sweep does again, what it does not, and what its folder then shows."""

import errno
import json
import shutil
import signal
import threading

import pytest
from pandas.testing import assert_frame_equal
from sweep_cases import BASE, CHOCO, LAZY, LAZY_BITS, UNLUCKY, forget_plugins, results, stamps, write

import pcode
from pcode.cli import main
from pcode.experiments.run_cache import cache
from pcode.experiments.sweep import run_sweep
from pcode.runs import RunFolder


@pytest.fixture
def out(tmp_path):
    yield tmp_path / "out"
    forget_plugins()


def test_a_run_of_a_sweep_is_the_run_of_its_flags(out):
    table = run_sweep({"base": BASE, "methods": {"z": CHOCO, "a": {}}, "seeds": [3]}, out)
    alone = pcode.run(**BASE, **CHOCO, manual_seed=3).metrics.drop(columns=["wall_time", "scoring_time"])
    assert_frame_equal(table.loc[table["method"] == "z", alone.columns], alone, check_exact=True)
    assert list(table["method"].unique()) == ["z", "a"]
    assert_frame_equal(results(table), results(pcode.load(out)))
    assert not list(out.rglob("checkpoint"))


def test_a_second_call_does_what_is_missing_and_returns_only_its_own_runs(out):
    run_sweep({"base": BASE, "methods": {"a": {}, "b": CHOCO}, "grid": {"lr": [0.1]}}, out)
    before = stamps(out)
    table = run_sweep({"base": BASE, "methods": {"a": {}}, "grid": {"lr": [0.2, 0.1]}}, out)
    assert before.items() < stamps(out).items()
    assert len(stamps(out)) == 3
    assert list(table["lr"].unique()) == [0.2, 0.1]
    assert "consensus_stepsize" not in [*table, *table.attrs["settings"]]


def test_methods_load_in_the_order_of_the_file(out):
    methods = {"z": {}, "a": CHOCO, "m": {"lr": 0.05}}
    run_sweep({"base": BASE, "methods": methods}, out)
    before = stamps(out)
    assert list(pcode.load(out)["method"].unique()) == ["z", "a", "m"]
    run_sweep({"base": BASE, "methods": dict(reversed(methods.items()))}, out)
    assert list(pcode.load(out.parent)["method"].unique()) == ["m", "a", "z"]
    assert stamps(out) == before


def test_labels_change_and_repeat_without_a_run_and_steer_no_path(out):
    run_sweep({"base": BASE, "methods": {"old": {}}}, out)
    before = stamps(out)
    labels = ["../../<b>a_b & 5%</b>", "=1+1"]
    table = run_sweep({"base": BASE, "methods": {label: {} for label in labels}}, out)
    assert before.items() < stamps(out).items()
    for shown in (table, pcode.load(out)):
        assert sorted(shown["method"].unique()) == labels
        assert shown.groupby("method")["wall_time"].max().nunique() == 1
    assert list(out.parent.iterdir()) == [out]
    run_sweep({"base": BASE, "methods": {"=1+1": {}}}, out)
    assert pcode.load(out)[["method", "run"]].drop_duplicates()["method"].tolist() == ["=1+1"]


def test_an_edited_plugin_runs_again_and_its_old_run_is_kept_aside(out, tmp_path):
    plugin = write(tmp_path / "lazy.py", LAZY)
    sweep = {"base": BASE | {"plugin": plugin}, "methods": ["lazy", "sgd"]}
    first, before = run_sweep(sweep, out), stamps(out)
    assert first["bits_transmitted"].iloc[2] == LAZY_BITS
    write(plugin, LAZY.replace("x -= lr *", "x -= 2 * lr *"))
    second = run_sweep(sweep, out)
    assert second["train_loss"].iloc[2] < first["train_loss"].iloc[2]
    assert len(before.items() & stamps(out).items()) == 1  # sgd
    assert (pcode.load(out)["run"].nunique(), pcode.load(out / ".superseded")["run"].nunique()) == (2, 1)
    write(plugin, LAZY)
    assert_frame_equal(run_sweep(sweep, out), first)  # the times too, so it did not run


def test_a_run_that_started_after_an_edit_does_not_pass_for_the_earlier_code(out, tmp_path):
    plugin = tmp_path / "lazy.py"
    editing = LAZY + "        with open(__file__, 'a') as own:\n            own.write('edited = True\\n' * (lr == 1))\n"
    sweep = {"base": BASE | {"plugin": write(plugin, editing)}, "methods": ["lazy"], "grid": {"lr": [1, 0.1]}}
    assert run_sweep(sweep, out)["code_version"].nunique() == 2
    write(plugin, editing)
    assert run_sweep(sweep, out, dry_run=True)["status"].tolist() == ["finished", "missing"]
    assert run_sweep(sweep, out)["code_version"].nunique() == 1


def test_a_damaged_run_is_left_alone_and_counts_as_failed(out, tmp_path, caplog):
    file = write(tmp_path / "s.yaml", {"base": BASE, "seeds": [1, 2]})
    record = write(out / run_sweep(file, out)["run"][0] / "run.json", "{")
    assert main(["sweep", str(file), "--out", str(out)]) == 1
    assert "is damaged" in caplog.text and record.read_text() == "{"


def test_a_file_counts_by_its_contents_and_not_by_its_path(out, tmp_path):
    graph = write(tmp_path / "a.edges", "0 1\n1 2\n2 3\n")
    first = run_sweep({"base": BASE}, out, graph_topology=graph)
    moved = shutil.move(graph, tmp_path / "b.edges")
    second = run_sweep({"base": BASE}, out, graph_topology=moved)
    assert second["wall_time"].equals(first["wall_time"])
    assert set(second["graph_topology"]) == {str(moved)}
    run_sweep({"base": BASE}, out, graph_topology=write(tmp_path / "star.edges", "0 1\n0 2\n0 3\n"))
    third = run_sweep({"base": BASE}, out, graph_topology=write(moved, "0 1\n1 2\n2 3\n3 0\n"))
    assert third["bits_transmitted"].max() == first["bits_transmitted"].max() * 4 / 3
    assert pcode.load(out)["run"].nunique() == 2  # the star, and the edited file


def test_an_algorithm_of_a_notebook_runs_and_is_refused_where_it_cannot_be_seen(out):
    exec(LAZY, {"__name__": "__main__"})
    sweep = {"base": BASE, "methods": ["lazy"], "grid": {"pull": [0.5, 1]}}
    assert run_sweep(sweep, out).groupby("pull")["bits_transmitted"].max().to_dict() == {0.5: LAZY_BITS, 1: LAZY_BITS}
    with pytest.raises(pcode.InputError, match="Put it in a plugin"):
        run_sweep(sweep, out, slurm={}, lr=0.5)


def test_two_plugins_of_one_name_are_refused(out, tmp_path):
    methods = {name: {"optimizer": "lazy", "plugin": write(tmp_path / f"{name}.py", LAZY)} for name in "ab"}
    with pytest.raises(pcode.InputError, match="rename one"):
        run_sweep({"base": BASE, "methods": methods}, out)


def test_a_failure_keeps_its_traceback_stops_nothing_and_is_tried_again(out, tmp_path, capsys):
    early = write(tmp_path / "lazy.py", LAZY + "\n    def start(self, x):\n        1 / 0\n")
    plugins = [str(early), str(write(tmp_path / "unlucky.py", UNLUCKY))]
    methods = {"late": "unlucky", "early": "lazy", "wild": {"lr": 1e9}, "sound": "sgd"}
    file, mishap = (
        write(tmp_path / "s.yaml", {"base": BASE | {"plugin": plugins}, "methods": methods}),
        tmp_path / "mishap",
    )
    write(mishap, "raise")
    assert main(["sweep", str(file), "--out", str(out)]) == 1
    assert "diverged" in capsys.readouterr().out
    runs = pcode.load(out).groupby("method").first()
    assert runs["status"].to_dict() == {"late": "failed", "early": "failed", "wild": "diverged", "sound": "finished"}
    for run in runs["run"][["late", "early"]]:
        error = json.loads((out / run / "run.json").read_text())["error"]
        assert "Traceback" in error and "ZeroDivisionError" in error
    mishap.unlink()
    write(early, LAZY)
    assert main(["sweep", str(file), "--out", str(out)]) == 0


def test_a_stopped_sweep_goes_on_from_the_checkpoint(out, tmp_path):
    sweep = {
        "base": BASE | {"plugin": write(tmp_path / "unlucky.py", UNLUCKY)},
        "methods": ["unlucky"],
        "seeds": [1, 2],
    }
    write(tmp_path / "mishap", signal.SIGINT.name)
    with pytest.raises(KeyboardInterrupt, match="the same command goes on"):
        run_sweep(sweep, out)
    assert list(pcode.load(out)["status"].unique()) == ["interrupted"]
    write(tmp_path / "mishap", "raise")  # at step 5, which the block of the first two runs is past
    sweep["seeds"].append(3)
    assert run_sweep(sweep, out).groupby("manual_seed")["status"].first().tolist() == ["finished", "finished", "failed"]
    (tmp_path / "mishap").unlink()
    assert_frame_equal(results(run_sweep(sweep, out)), results(run_sweep(sweep, tmp_path / "whole")), check_exact=True)


def test_a_run_that_another_sweep_holds_is_waited_for_and_taken_over(out):
    sweep = {"base": BASE, "seeds": [1, 2]}
    held, free = (out / run for run in run_sweep(sweep, out, dry_run=True)["run"])
    held.mkdir(parents=True)
    lease, seen = RunFolder(held).lease, []
    assert lease.acquire()

    def give_up():
        while free not in stamps(out):
            threading.Event().wait(0.02)
        seen.append(RunFolder(held).holds_run)
        lease.release()

    threading.Thread(target=give_up, daemon=True).start()
    assert set(run_sweep(sweep, out)["status"]) == {"finished"}
    assert seen == [False]


def test_a_full_disk_is_told_in_one_line_and_loses_nothing(out, tmp_path, monkeypatch, command):
    def fail(path, text):
        raise OSError(errno.ENOSPC, "No space left on device", str(path))

    file = write(tmp_path / "s.yaml", {"base": BASE, "methods": {"a": "sgd", "twin": "sgd"}})
    with monkeypatch.context() as patch:
        patch.setattr(cache, "write_text", fail)
        status, said = command("sweep", file, "--out", out)
    assert status == 1 and "No space left on device. Make room" in said and "Traceback" not in said
    before = stamps(out)
    assert set(run_sweep(file, out)["method"]) == {"a", "twin"}
    assert before and before.items() < stamps(out).items()


def test_data_that_cannot_be_read_is_refused_before_any_run(out, tmp_path):
    with pytest.raises(pcode.InputError, match="bad: "):
        run_sweep({"base": BASE, "methods": {"good": {}, "bad": {"data": write(tmp_path / "d.csv", "a,b\n")}}}, out)
    assert not out.exists()


def test_a_warning_names_the_run_of_the_block_that_gave_it(out, caplog):
    table = run_sweep({"base": BASE, "grid": {"lr": [0.1, 1e30, 0.2]}}, out)
    assert list(table.groupby("lr")["status"].first()) == ["finished", "finished", "diverged"]
    (said,) = [message for message in caplog.messages if "The run diverged" in message]
    assert "lr=1e+30" in said.partition(": The run diverged")[0]
