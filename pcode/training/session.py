"""One rank's part in a block of runs, from taking their folders to storing their outcomes, however they end."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from pathlib import Path

from pcode.durable import is_storage_error
from pcode.errors import InputError, RunError, error_text, log
from pcode.per_run import Split
from pcode.problems.engines.base import Buffers
from pcode.problems.saved_models import Trained, Weights
from pcode.rows import even_ranges
from pcode.runs import RunFolder
from pcode.runs.provenance.identity import identifying
from pcode.training import checkpointer, notices, signals
from pcode.training.assemble import assemble
from pcode.training.block import AlgorithmBlock, Block, Run
from pcode.training.buffers import buffers_of_average, buffers_of_nodes
from pcode.training.devices import computing_on, device_record, hardware_for, off_gpu_if_tiny
from pcode.training.grouping import block_key
from pcode.training.loop import Loop
from pcode.training.outputs import Outputs, save_models_of
from pcode.training.plan import Plan, announce_unused
from pcode.training.predictions import write_predictions
from pcode.training.recorder import LogFile, Recorder, logging_on
from pcode.training.result import Result
from pcode.training.resume import Start, find_start, start_in
from pcode.training.saved_files import SavedFiles
from pcode.training.watchers import Watcher, dashboards
from pcode.transport.base import AgreedError, Transport


def execute(
    plan: Plan,
    transport: Transport,
    path: Path | None,
    watcher: Watcher,
    collect: bool,
    kind: Callable[..., Block],
    loop: type[Loop] = Loop,
) -> Result:
    """Carry out one run. Every rank calls this. With `collect`, the result has the parameters."""
    results: dict[int, Result] = {}
    execute_block([plan], [transport.share(path)[0]], results, transport, watcher, collect, kind, loop)
    return results[0]


def execute_block(
    plans: Sequence[Plan],
    paths: Sequence[Path | None],
    results: dict[int, Result],
    transport: Transport,
    watcher: Watcher,
    collect: bool = False,
    kind: Callable[..., Block] = AlgorithmBlock,
    loop: type[Loop] = Loop,
) -> None:
    """Put each run's result under its number as soon as it ends.

    If a block of several runs raises an error, its unfinished runs are left as if interrupted, to be tried apart.
    """
    with logging_on(transport.rank) as logs, ExitStack() as cleanup:
        sessions = [
            _Session(plan, transport, path, cleanup, logs.new_file(), collect, partial(results.__setitem__, number))
            for number, (plan, path) in enumerate(zip(plans, paths, strict=True))
        ]
        try:
            if unfinished := [session for session in sessions if session.open()]:
                _train(unfinished, transport, cleanup, watcher, kind, loop)
        except BaseException as error:
            failure = _in_plain_words(error)
            is_final = len(sessions) == 1 or isinstance(error, KeyboardInterrupt)
            for session in sessions:
                session.fail(failure if is_final else KeyboardInterrupt(), watcher)
            if failure is error:
                raise
            raise failure from None


def _train(
    sessions: list["_Session"],
    transport: Transport,
    cleanup: ExitStack,
    watcher: Watcher,
    kind: Callable[..., Block],
    loop_kind: type[Loop],
) -> None:
    first, starts = sessions[0], [session.start for session in sessions]
    if len(sessions) > 1:  # A stored run may go on under settings of its own.
        keys = [(block_key(each.plan), bool(each.start.checkpoint), each.start.is_over) for each in sessions]
        if len(set(keys)) > 1:
            raise Split(keys)
    with transport.together():
        plans = [off_gpu_if_tiny(session.plan) for session in sessions]
        hardware = hardware_for(plans[0].settings, even_ranges(plans[0].topology.n, transport.size)[transport.rank])
    cleanup.enter_context(computing_on(hardware, first.plan.settings.tf32))
    block = assemble(plans, transport, hardware, kind)
    if first.start.checkpoint:
        checkpointer.restore(block, [(start.checkpoint, start.manifest) for start in starts if start.checkpoint])
    of_runs = dict(zip(block.runs, sessions, strict=True))
    if not all([session.take(run) for run, session in of_runs.items()]):  # noqa: C419 (each must take its run)
        return
    loop = loop_kind(block)
    outputs = {run: session.begin(run, watcher) for run, session in of_runs.items()}
    with signals.deferred(loop.ask_to_stop) if first.folder or transport.size > 1 else nullcontext():
        loop.train(outputs)
        if run := next((run for run in of_runs if run.outcome is None), None):
            plugins = "".join(f" --plugin {path}" for path in run.plan.settings.plugin)
            how = f" Go on with --resume {first.path}{plugins}" if first.folder and len(sessions) == 1 else ""
            raise signals.Interrupted(f"Stopped at step {run.step}.{how}")


class _Session:
    """It holds one run's folder, log and result."""

    def __init__(
        self,
        plan: Plan,
        transport: Transport,
        path: Path | None,
        cleanup: ExitStack,
        log_file: LogFile,
        collect: bool,
        deliver: Callable[[Result], None],
    ) -> None:
        self.plan, self._transport, self.path, self._cleanup = plan, transport, path, cleanup
        self._log, self._collect, self._deliver = log_file, collect, deliver
        only_reads = plan.settings.evaluate and plan.settings.resume is not None
        self.folder = RunFolder(path) if path and not only_reads else None
        self._recorder = Recorder(path) if path and self.folder and transport.rank == 0 else None
        if self._recorder:
            self.folder = self._recorder.folder
            cleanup.callback(self._recorder.release)
            self._identity = cleanup.enter_context(identifying(plan))

    def open(self) -> bool:
        """Take the folder and find where to start. Return whether the run must be assembled."""
        with self._log:
            announce_unused(self.plan)
            start = self.start = self._find_start()
            self.plan = start.continuing(self.plan)
            if start.is_over:
                log.warning("The run in %s has ended already.", self.path)
        if start.is_over and not start.checkpoint:
            self._deliver(self._stored_result())
        return not start.is_over or bool(start.checkpoint)

    def take(self, run: Run) -> bool:
        """Check where the live run will write. Return whether it has still to train."""
        self.plan, self._files = run.plan, SavedFiles(run.plan.settings, self.path)
        if self.start.is_over:
            self._deliver(self._stored_result(run))
            return False
        with self._transport.together():
            if self._transport.rank == 0:
                self._files.require_free(run.engine.problem.model)
        if self.plan.settings.evaluate:
            run.rows = []
        return True

    def begin(self, run: Run, watcher: Watcher) -> Outputs:
        start, settings = self.start, self.plan.settings
        device = device_record(run.x, settings.tf32)
        with self._log:
            notices.before_training(run)
            notices.warn_of_another_device(start.record or {}, device)
        if self._recorder:
            self._recorder.begin(run.plan, self._identity, start.record, device)
            self._log.write_to(self._recorder.folder.log_path)
        latest = start.checkpoint if start.checkpoint and start.checkpoint.name.startswith("step") else None
        watchers = [] if self._transport.rank else [watcher, *dashboards(settings, self.path, run.step)]
        for board in watchers[1:]:
            self._cleanup.push(partial(_close, board, run))
        self._outputs = Outputs(run, self.folder, latest, watchers, self._log, on_end=self._end)
        self._cleanup.callback(self._outputs.close)
        return self._outputs

    def fail(self, error: BaseException, watcher: Watcher) -> None:
        """Store what went wrong. Unless every rank knows of it, end them all: they would wait for this one."""
        text = error_text(error)
        is_alone = self._transport.size > 1 and not isinstance(error, AgreedError | signals.Interrupted)
        text = f"On rank {self._transport.rank}: {text}" if is_alone else text
        with suppress(OSError, InputError):
            if self._recorder:
                self._recorder.end("interrupted" if isinstance(error, KeyboardInterrupt) else "failed", text)
            elif is_alone and self.folder and (record := self.folder.read_record())["status"] == "running":
                self.folder.write_record({**record, "status": "failed", "error": text})
        if is_alone:
            watcher.failed(error, text)
            self._transport.abort(2 if isinstance(error, InputError) else 1)

    def _find_start(self) -> Start:
        start = Start()
        with self._transport.together():
            if self._recorder:
                self._recorder.claim()
                start = find_start(self.plan, self._recorder.folder)
            elif self._transport.rank == 0 and self.plan.settings.resume:
                start = start_in(self.plan, RunFolder(self.plan.settings.resume))
        return self._transport.share(start)[0]

    def _end(self, run: Run) -> None:
        assert run.outcome
        self._outputs.finish()
        notices.after_training(run)
        if self._recorder:
            churn = {"online": run.network.churn.is_online.tolist()} if run.network.churn else {}
            self._recorder.end(run.outcome, None, len(run.rows), **churn)
        self._outputs.tidy()
        if self._files.predictions:
            write_predictions(run, self._files.predictions, self._files.of_predictions)
        self._deliver(self._result(run))

    def _result(self, run: Run) -> Result:
        result = Result(run.outcome or "", self.plan.settings.plain(self.plan.used), self.path, _rows=run.rows)
        result._warned = self._log.warned
        if self._collect:
            buffers = {name: values[0].cpu() for name, values in buffers_of_average(run).items()}
            result.parameters = run.exchange.collect(run.x).to("cpu", copy=len(run.block.runs) > 1)
            average, of_nodes = Weights(run.average_model()[0].cpu(), buffers), _collected_buffers(run)
            is_whole, models = self._transport.rank == 0, run.problem_class.models(result.parameters)
            result._trained = Trained(average, models, of_nodes) if is_whole else Trained(average)
            result._problem = run.engine.problem
        return result

    def _stored_result(self, run: Run | None = None) -> Result:
        """Return the result of a run that had ended. Its last checkpoint, if any, mends a damaged metrics.csv."""
        folder = RunFolder(self.path or "")
        record = folder.read_record()
        if run is None or len(run.rows) != record.get("evaluations"):
            return Result(
                record["status"], self.plan.settings.plain(self.plan.used), self.path, _rows=folder.read_metrics()
            )
        if self._recorder:
            folder.write_metrics(run.rows)
        if self.plan.settings.save_model and not record["settings"].get("save_model"):
            save_models_of(run, SavedFiles(self.plan.settings, folder.path))
        run.outcome = record["status"]
        return self._result(run)


def _close(board: Watcher, run: Run, error: type[BaseException] | None, *_: object) -> None:
    is_interrupted = error is not None and issubclass(error, KeyboardInterrupt)
    board.close("interrupted" if is_interrupted else "failed" if error else run.outcome or "failed")


def _collected_buffers(run: Run) -> Buffers:
    """Gather every node's buffers on rank 0."""
    n = run.exchange.n if run.transport.rank == 0 else len(run.x)
    return {
        name: run.exchange.collect(values.reshape(len(values), -1)).cpu().view(n, *values.shape[1:])
        if values.numel()
        else values.new_empty(n, *values.shape[1:])
        for name, values in buffers_of_nodes(run).items()
    }


def _in_plain_words(error: BaseException) -> BaseException:
    if isinstance(error, OSError) and is_storage_error(error):
        return RunError(
            f"Cannot write {error.filename or 'to the run folder'}: {error.strerror}. "
            "The last checkpoint is whole. Make room, and go on with --resume."
        )
    return error
