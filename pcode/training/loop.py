"""The training loop: the same for every algorithm, for any number of ranks, and for any number of runs in a block."""

import logging
import math
import time
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from pcode.errors import did_you_mean, log, silenced
from pcode.kernels.compiler import compiler
from pcode.runs.folder import AXES, Row
from pcode.training import checkpointer, divergence, notices
from pcode.training.assemble import assemble
from pcode.training.block import Block, Run
from pcode.training.evaluation import Evaluator
from pcode.training.outputs import Outputs
from pcode.transport.base import AgreedError
from pcode.verdict import is_in_tail

CHECK_EVERY = 20  # The steps between looks at the loss. It is fixed, so that a run diverges at one step on any ranks.
SYNC_EVERY = 0.25  # The seconds between the ranks' agreeing whether to save or stop.
STEP_SECONDS, ENTRY_SECONDS = 5e-4, 5e-8  # About what the plain kernels add to a step, and for each entry of X.
WORTH_REGROUPING = 2000  # The steps that runs which have ended would still take in their block.
HEADLINE = (
    *("train_loss", "train_objective", "upper_objective", "hyper_grad_norm"),
    *("test_top1", "test_auc", "test_ppl", "consensus_error", "epsilon"),
)


class Loop:
    """It trains a block. Given a `metric`, it scores only that, at step 0 and in the last `tail` of the budget."""

    def __init__(self, block: Block, metric: str | None = None, tail: float = 1.0) -> None:
        self.asked_to_stop = False
        self._block, self._tail = block, tail
        self._settings, self._transport = block.plan.settings, block.transport
        compiler.expect((block.timeline.steps - block.step) * (STEP_SECONDS + ENTRY_SECONDS * block.x.numel()))
        self._evaluate = Evaluator(block, metric, tail)
        self._pace = 1  # The steps until the ranks next synchronise.
        self._has_warned = metric is not None
        is_even = not (self._settings.log_eval or self._settings.eval_freq)
        self._limits = self._settings.limits if is_even else {}  # Evaluations are spread over these too.
        self._points_passed = {run: self._point_of(run) for run in block.runs}
        # This comes before anything is written, since a first evaluation can show bad input.
        self._first = {} if block.runs[0].rows else self._evaluations(block.runs, is_last=self._settings.evaluate)
        self._at_target = [run for run in block.runs if self._has_met_target(run, self._first.get(run) or run.rows[-1])]

    def ask_to_stop(self) -> None:
        self.asked_to_stop = True

    def train(self, outputs: Mapping[Run, Outputs]) -> None:
        """Train until each run has an outcome, or has saved on being asked to stop."""
        self._outputs, self._active = outputs, list(self._block.runs)
        for run in self._active:
            with outputs[run].log:
                if self._first:
                    self._record(run, self._first[run])
                elif flag := "target_value" if run in self._at_target else run.spent_budget():
                    run.outcome = "finished"
                    notices.warn_of_no_steps_left(run, flag)
        self._let_ended_runs_leave()
        while self._active:
            evaluation = self._block.timeline.next_evaluation(self._block.step)
            checks_loss = self._train_until_sync(evaluation)
            self._block.require_as_alone()
            stops, saves = self._synchronise(checks_loss)
            ended = [run for run in self._active if run.outcome]
            due = [run for run in self._active if not run.outcome and self._is_due(run, evaluation)]
            rows = self._evaluations(due, is_last=False) | self._evaluations(ended, is_last=True)
            for run in self._active:
                with outputs[run].log:
                    if run in rows:
                        self._record(run, rows[run])
                    outputs[run].after_step(saves or stops)
            self._let_ended_runs_leave()
            if stops:
                break
        self._block.network.settle()

    def _train_until_sync(self, evaluation: int) -> bool:
        """Train until the next synchronisation or evaluation. Return True if a divergence check is due."""
        block, outputs, start = self._block, self._outputs[self._active[0]], _now()
        first, check, step_log = block.step, (block.step // CHECK_EVERY + 1) * CHECK_EVERY, outputs.step_log
        last = min(evaluation, check, first + self._pace, outputs.next_duty())
        may_end_early = bool(self._settings.limits or self._settings.epsilon_budget or block.network.churn)
        # Runs that share a clock send alike, so one speaks for all.
        marks = self._marks_of_bits() if may_end_early and len(block.runs) > 1 and not block.network.clock else None
        while block.step < last:
            block.advance(is_scored=bool(step_log) or may_end_early or block.step + 1 == last)
            if step_log:
                step_log.write(block.runs[0].wall_time + _now() - start)
            if marks is not None:
                if (block.network.meter.bits.reshape(len(marks), -1).sum(axis=1) >= marks).any():
                    break
            elif may_end_early and (self._active[0].spent_budget() or self._has_passed_point(self._active[0])):
                break
        if block.x.is_cuda:
            torch.cuda.synchronize()
        spent = _now() - start
        for run in self._active:
            run.wall_time += spent / len(block.runs)
        self._pace = max(1, int(SYNC_EVERY * (block.step - first) / max(spent, 1e-9)))
        return block.step in (1, check)

    def _synchronise(self, checks_loss: bool) -> tuple[bool, bool]:
        """Give runs their outcomes, and return whether to stop and whether to save. All ranks decide alike."""
        block, outputs = self._block, self._outputs[self._active[0]]
        ending = [run for run in self._active if run.spent_budget()]
        checked = self._active if checks_loss else ending
        own = divergence.largest_losses(block, ending) if checked else []
        shares = self._transport.share((self.asked_to_stop, outputs.is_overdue(), own, self._pace))
        stops, saves, losses, paces = zip(*shares, strict=True)
        self._pace, largest = min(paces), np.max(losses, axis=0).tolist()
        for watcher in outputs.watchers:
            watcher.reached(block.step, block.timeline.steps)
        for run in checked:
            has_diverged = divergence.has_diverged(run, largest[run.place], self._evaluate.scorer_of(run))
            run.outcome = "diverged" if has_diverged else "finished" if run in ending else None
        return any(stops), saves[0]

    def _let_ended_runs_leave(self) -> None:
        """An ended run's rows go on as dead weight, until it pays to move the others to a smaller block."""
        block = self._block
        if not (ended := [run for run in self._active if run.outcome]):
            return
        block.network.settle()
        for run in ended:
            self._active.remove(run)
            with self._outputs[run].log:
                self._outputs[run].on_end(run)
        idle = len(block.runs) - len(self._active)
        pays = 4 * idle >= len(block.runs) and idle * (block.timeline.steps - block.step) >= WORTH_REGROUPING
        # A witness tells nothing once its run has diverged.
        if self._active and (pays or any(block.runs[place].outcome for place in block.witnesses)):
            with silenced():
                self._block = assemble([run.plan for run in self._active], self._transport, block.engine.hardware)
            checkpointer.put(self._block, checkpointer.snapshots(self._active))
            self._block.seat(list(self._active))

    def _point_of(self, run: Run) -> int:
        """Count the evaluations that are due so far, by whichever budget the run has spent the most of."""
        spent = {"max_bits": run.total_bits, "max_simulated_time": lambda: run.simulated_time}
        of_limits = (int(spent[name]() * run.timeline.points / limit) for name, limit in self._limits.items())
        return max([run.timeline.points_passed(run.step), *of_limits])

    def _has_passed_point(self, run: Run) -> bool:
        return bool(self._limits) and self._point_of(run) > self._points_passed[run]

    def _marks_of_bits(self) -> np.ndarray:
        """Return for each run of a block the bits just before which it may be due for an evaluation, or end."""
        marks, limit = np.full(len(self._block.runs), math.inf), self._settings.max_bits or math.inf
        for run in self._active:
            point = max(self._points_passed[run] + 1, math.ceil((1 - self._tail) * run.timeline.points - 1e-9))
            share = point / run.timeline.points if self._limits else 1
            marks[run.place] = limit * min(1, share) - 1
        return marks

    def _is_due(self, run: Run, evaluation: int) -> bool:
        if not self._limits:
            steps = run.timeline.steps
            return run.step == evaluation and is_in_tail(run.step, steps, steps, self._tail)
        before, self._points_passed[run] = self._points_passed[run], self._point_of(run)
        return self._points_passed[run] > max(before, (1 - self._tail) * run.timeline.points - 1e-9)

    def _evaluations(self, runs: Sequence[Run], is_last: bool) -> dict[Run, Row]:
        """Evaluate these runs. Under quick scoring, only a full evaluation can end a run at its target."""
        rows, name = self._evaluate(runs, is_last), self._settings.target_metric
        if is_last or not self._evaluate.is_quick or self._settings.target_value is None:
            return rows
        again = [run for run, row in rows.items() if name not in row or self._has_met_target(run, row)]
        return rows | self._evaluate(again, is_last=True)

    def _record(self, run: Run, row: Row) -> None:
        outputs = self._outputs[run]
        for watcher in outputs.watchers:
            watcher.evaluated(row)
        if self._has_met_target(run, row) or self._settings.evaluate:
            run.outcome = run.outcome or "finished"
        run.rows.append(row)
        outputs.after_evaluation()
        if log.isEnabledFor(logging.INFO):
            log.info("Step %d of %d: %s", run.step, run.timeline.steps, summary(row))
        self._has_warned = self._has_warned or notices.warn_of_costly_scoring(run)

    def _has_met_target(self, run: Run, row: Row) -> bool:
        target, name = self._settings.target_value, self._settings.target_metric
        if target is None or self._settings.epsilon_budget is not None:  # A budget ends the run before it is passed.
            return False
        if name not in row:
            raise AgreedError(f"--target_metric {name} is not among this run's columns.{did_you_mean(name, row)}")
        bare = name.removeprefix("worst_").removeprefix("mean_")
        rises = self._evaluate.scorer_of(run).is_higher_better(bare) or name in (*AXES, "tokens")
        return row[name] >= target if rises else row[name] <= target


def _now() -> float:
    """Return the time without that spent loading kernels, which would count against a sweep's first run."""
    return time.perf_counter() - compiler.seconds


def summary(row: Row) -> str:
    shown = [name for name in HEADLINE if name in row]
    shown += [name for name in row if name.startswith("test_") and "@" in name]
    return ", ".join(f"{name} {row[name]:.5g}" for name in [*shown[:7], "bits_transmitted"])
