"""Running the studies: rounds of trials on one seed, and after each round the leader on further seeds."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pcode.errors import InputError, RunError, did_you_mean, require
from pcode.experiments.sweep.crews.base import Crew
from pcode.experiments.sweep.notices import Notices
from pcode.experiments.sweep.progress import Progress
from pcode.experiments.sweep.tasks import Cutoff, Task, make_task
from pcode.experiments.tune.options import Options
from pcode.experiments.tune.search import OPENING, ROUND
from pcode.experiments.tune.study import Study
from pcode.experiments.tune.trials import Criterion, Trial, cutoff_after
from pcode.parameters.reading import layered
from pcode.runs import RunFolder
from pcode.runs.folder import Row
from pcode.runs.table import as_frame

_NOT_FOR_TRIALS = (
    *("skip_eval", "train_fast", "eval_consensus_only", "eval_avg", "evaluate_consensus"),
    *("keep_checkpoint", "save_model", "save_all_models", "save_epoch_models", "log_steps", "tensorboard", "wandb"),
)

MARGIN = 0.1  # by which a winner's steps and weights may grow before it diverges

Order = tuple[Study, Trial, Cutoff | None]


@dataclass(frozen=True)
class Winner:
    study: Study
    trial: Trial | None  # None if there was nothing to search
    score: float = float("nan")  # the metric, as a mean over the tuning seeds


class Tuner:
    def __init__(self, studies: list[Study], options: Options, seeds: list[int], folder: Path, crew: Crew) -> None:
        self._studies, self._options, self._seeds, self._folder, self._crew = studies, options, seeds, folder, crew
        self._searched = [study for study in studies if study.search.space]
        self._quiet = Notices(is_silent=True)  # what is said of poor trials is of no use
        self.sign = 0  # −1 if a higher metric is better; known after the first trial
        self.history: list[tuple[Study, Trial]] = []

    def run(self) -> list[Winner]:
        """A study in which every trial diverged or failed has none."""
        trials = self._options.trials
        with Progress("trials", trials * len(self._searched)) as self._progress:
            for done in range(0, trials, ROUND):
                self._try([order for study in self._searched for order in self._next(study, trials - done)])
                if done + ROUND >= min(trials, OPENING * ROUND):
                    self._confirm_leaders()
        best = [(study, study.ranked()[0] if study.trials else None) for study in self._studies]
        winners = [
            Winner(study, trial, self.sign * trial.score) if trial else Winner(study, None)
            for study, trial in best
            if trial is None or trial.is_sound
        ]
        if not any(winner.trial for winner in winners):
            raise RunError(f"No method has a winner. {self.why_none(self._searched[0])}")
        return winners

    def _next(self, study: Study, most: int) -> list[Order]:
        ranked = study.ranked()
        points = study.search.propose([trial.point for trial in ranked], bool(ranked) and ranked[0].is_sound)
        cutoff = cutoff_after(study.trials, self._criterion(study)) if self._options.prune else None
        trials = [Trial(point, study.flags_at(point), self._seeds[0]) for point in points[:most]]
        study.trials += trials
        return [(study, trial, cutoff) for trial in trials]

    def _confirm_leaders(self) -> None:
        """A trial may lead by luck, at the brink of diverging. It keeps the lead only by its mean over more seeds,
        on which its values are raised a little: a few seeds alone would often miss the brink."""
        while True:
            orders: list[Order] = []
            for study in self._searched:
                if (leader := study.ranked()[0]).is_sound and not leader.repeats:
                    for k, seed in enumerate(self._seeds[1:], 1):
                        point = study.search.raised(leader.point, 1 + MARGIN * k / (len(self._seeds) - 1))
                        leader.repeats.append(Trial(point, study.flags_at(point), seed))
                    orders += [(study, trial, None) for trial in leader.repeats]
            if not orders:
                return
            self._try(orders, counts=False)

    def why_none(self, study: Study) -> str:
        errors = [trial.error for owner, trial in self.history if owner is study and trial.error]
        if errors:
            return f"{len(errors)} trials of {study} failed, the first with: {errors[0]}"
        return f"Every setting of {study} diverged on some seed. Give it lower ranges under `search`."

    def _try(self, orders: list[Order], counts: bool = True) -> None:
        waiting: dict[Path, list[tuple[Order, Task]]] = {}
        for study, trial, cutoff in orders:
            self.history.append((study, trial))
            flags = layered(study.entry.flags, trial.flags, {"manual_seed": trial.seed}, self._of_trials(study))
            try:
                task = make_task(replace(study.entry, flags=flags), self._folder, self._quiet, cutoff)
            except InputError as error:  # a range may reach values that the method refuses
                trial.error = str(error)
                self._progress.advance(counts)
                continue
            task.path.parent.mkdir(parents=True, exist_ok=True)
            waiting.setdefault(task.path, []).append(((study, trial, cutoff), task))
        outcomes = {}
        for task, outcome in self._crew.complete([twins[0][1] for twins in waiting.values()]):
            outcomes[task.path] = outcome
            self._progress.advance(counts * len(waiting[task.path]))
        for path, twins in waiting.items():
            outcome = outcomes[path]
            for (study, trial, cutoff), _ in twins:
                if outcome.error:
                    trial.error = f"{outcome.error} (see {path / 'log.txt'})"
                else:
                    rows = RunFolder(path).read_metrics()
                    self.sign = self.sign or self._direction(rows, study)
                    self._require_metric(rows)
                    trial.record(outcome.status, rows, self._criterion(study), cutoff)

    def _of_trials(self, study: Study) -> dict[str, Any]:
        """They measure only what chooses among them, and save nothing else."""
        options = self._options
        flags: dict[str, Any] = dict.fromkeys(_NOT_FOR_TRIALS, False)
        flags |= {"eval_worst": True, "eval_grad": "grad" in options.metric, "save_some_models": None}
        flags |= {} if "optim" in options.metric else {"compute_optimum": False}
        return flags | ({"validation_fraction": options.validation_fraction} if options.validation_fraction else {})

    def _criterion(self, study: Study) -> Criterion:
        return Criterion(
            "bits_transmitted" if study.settings.max_bits else "iteration", self._options.metric, self.sign
        )

    def _require_metric(self, rows: list[Row]) -> None:
        metric, known = self._options.metric, [name for name in rows[0] if name.startswith(("mean_", "worst_"))]
        hint = did_you_mean(metric, [name for name in known if "test" not in name])
        require(metric in known, f"The metric {metric} is not among the columns of these runs.{hint}")

    def _direction(self, rows: list[Row], study: Study) -> int:
        from pcode.plots.columns import higher_is_better

        self._require_metric(rows)
        rises = higher_is_better(as_frame(rows).assign(arch=study.settings.arch), self._options.metric)
        return -1 if rises else 1
