"""All-reduce and the parameter server on real ranks."""

import pickle
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import server_on_ranks
import torch
from ranks import environment, is_abort, mpirun
from server_on_ranks import REPEATABLE, STOPPED
from server_problems import AXES, failing, iterations, regression, run

import pcode


def job(count, folder):
    command = mpirun(count, sys.executable, server_on_ranks.__file__, folder)
    ended = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=600, check=False)
    print(ended.stderr[-6000:])
    found = [pickle.loads((folder / f"rank-{rank}").read_bytes()) for rank in range(count)]
    return SimpleNamespace(found=found, status=ended.returncode, said=ended.stderr, folder=folder)


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    return job(3, tmp_path_factory.mktemp("three"))


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    """Two workers and two servers."""
    folder, (problem, flags) = tmp_path_factory.mktemp("four"), REPEATABLE["touched rows"]
    run(problem(), **{**flags, **iterations(4)}, out=folder / "begun")
    return job(4, folder)


def assert_is_one_process(ranks, key, case):
    problem, flags = REPEATABLE[case]
    alone = run(problem(), **flags)
    assert torch.equal(ranks.found[0][key]["parameters"], alone.parameters)
    for found in ranks.found:
        assert torch.equal(found[key]["model"], alone.parameters[0])
        for column in (*AXES, "train_loss"):
            assert found[key]["last"][column] == alone.metrics[column].iloc[-1], column


def test_all_reduce_is_one_process_on_the_joined_batches_and_agrees_with_ddp(three):
    joined = regression(3)
    joined = pcode.Problem(joined.model, joined.loss, joined.train.take(torch.arange(36).numpy()))
    alone = run(joined, "sgd", local_optimizer="adam", true_gradient=True, num_epochs=8).parameters
    rows = three.found[0]["all_reduce"]["parameters"]
    assert (rows == rows[0]).all()
    assert (rows - alone).abs().max() < 1e-10
    assert (rows - three.found[0]["by torch"]).abs().max() < 1e-10


@pytest.mark.parametrize("case", REPEATABLE)
def test_two_servers_give_the_bits_of_one_process(four, case):
    assert_is_one_process(four, case, case)


def test_one_server_gives_the_bits_of_one_process(three):
    assert_is_one_process(three, "one server", "touched rows")


def test_workers_take_the_type_that_a_registered_module_settles(three, register):
    name = register(pcode.models, lambda: torch.nn.Linear(4, 2).double())
    alone = pcode.run(**server_on_ranks.IN_DOUBLE, arch=name, dtype="float64")
    assert torch.equal(three.found[0]["in double"]["parameters"], alone.parameters)


def test_another_number_of_servers_resumes(four):
    assert_is_one_process(four, "resumed", "touched rows")
    problem, _ = REPEATABLE["touched rows"]
    resumed = pcode.run(problem=problem(), resume=four.folder / "handed over", num_iterations=9, on_cuda=False)
    assert torch.equal(resumed.parameters, four.found[0]["touched rows"]["parameters"])


def test_the_bits_counted_are_those_that_the_workers_moved(four):
    free = [found["free"] for found in four.found]
    assert free[0]["last"]["bits_transmitted"] == free[1]["payload"] + free[2]["payload"]
    assert free[0]["last"]["samples"] == 2 * 24


def test_bounded_staleness_holds_with_a_really_slow_worker(four):
    assert 1 <= four.found[0]["bounded"]["last"]["staleness_max"] <= 3
    assert abs(four.found[1]["bounded"]["calls"] - four.found[2]["bounded"]["calls"]) <= 2


def test_the_steps_of_a_worker_that_fails_go_to_another(four):
    assert [found["fails"]["calls"] for found in four.found] == [0, 16, 1, 0]
    assert "Worker 1 failed and is dropped" in four.said


def test_a_worker_leaves_on_sigterm(four):
    calls = [found["leaves"]["calls"] for found in four.found]
    assert sum(calls) == 32
    assert calls[1] <= 2
    assert "Worker 0 leaves" in four.said


def test_a_synchronous_run_saves_and_stops_when_a_worker_must_leave(three):
    assert all(found["stop"].startswith("Interrupted: Stopped at step") for found in three.found)
    problem, _ = failing(2, [], 0)
    resumed = run(problem, **STOPPED, out=three.folder / "stopped")
    assert torch.equal(resumed.parameters, run(problem, **STOPPED).parameters)


@pytest.mark.parametrize(
    ("case", "words"),
    [("all fail", "no worker is left"), ("bad input", "initial must be"), ("bad input on a worker", "left out")],
)
def test_the_coordinators_errors_are_raised_on_every_rank(four, case, words):
    assert all(words in found[case] for found in four.found)


def test_an_uncaught_exception_aborts_the_job_with_its_traceback(three):
    assert is_abort(three.status)
    assert "Traceback" in three.said
    assert "FloatingPointError: in the optimizer" in three.said


def test_a_timeout_aborts_the_job_and_names_the_silent_rank(four):
    assert is_abort(four.status)
    assert "Rank 2 did not answer within 3 s" in four.said


@pytest.mark.usefixtures("warm_python")
def test_a_killed_rank_ends_the_job_and_the_relaunch_redoes_one_epoch(tmp_path, caplog):
    flags = {"plugin": Path(__file__).with_name("killing_plugin.py"), "data": "line", "arch": "mortal", "n_nodes": 2}
    flags |= {"optimizer": "parameter_server", "ps_mode": "sync", "batch_size": 3, "num_epochs": 4, "on_cuda": False}
    flags |= {"partition_data": "random", "diary": str(tmp_path / "diary")}
    try:
        relaunched = pcode.run(**flags, processes=3, max_restarts=1, out=tmp_path / "run")
        assert torch.equal(relaunched.parameters, pcode.run(**flags).parameters)
    finally:
        pcode.datasets.unregister("line")
        pcode.models.unregister("mortal")
    assert "as a rank died" in caplog.text and "Starting it again" in caplog.text
    assert (tmp_path / "diary").stat().st_size == 11 + 8  # killed in step 11, it goes on after step 8 of 16
