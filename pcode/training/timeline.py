"""How long a run is, when it is evaluated, and its step size at each step."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pcode.parameters import Settings
from pcode.registry import call_with
from pcode.topology.base import Topology
from pcode.training.schedules import peak_rate, schedules


@dataclass(frozen=True)
class Timeline:
    steps: int
    steps_per_epoch: int
    epochs: float
    points: int  # evaluations within `first_budget`
    first_budget: int  # the steps that were first asked for; a longer run keeps their spacing
    is_geometric: bool
    skips_last_milestone: bool = False  # This holds for a run that an earlier release began.

    @classmethod
    def of(cls, settings: Settings, steps_per_pass: int) -> "Timeline":
        points, length, spaced = settings.eval_n_points, settings.steps_per_epoch or steps_per_pass, None
        if settings.stop_criteria == "epoch":
            steps, epochs = settings.num_epochs * length, float(settings.num_epochs)
        else:
            steps, epochs = settings.num_iterations, settings.num_iterations / length
            if settings.eval_freq:
                points = max(1, steps // settings.eval_freq)
                spaced = min(steps, points * settings.eval_freq)
            if settings.published and length == evaluation_interval(settings):
                epochs = min(points, steps)  # the published programs count no epoch for the steps that are left over
        return cls(steps, length, epochs, points, spaced or steps, settings.log_eval)

    def lengthened(self, settings: Settings) -> "Timeline":
        by_epochs = settings.stop_criteria == "epoch"
        steps = settings.num_epochs * self.steps_per_epoch if by_epochs else settings.num_iterations
        return self if steps == self.steps else replace(self, steps=steps, epochs=steps / self.steps_per_epoch)

    def next_evaluation(self, step: int) -> int:
        """Return the first of floor(kT/P), or of floor(T^(k/P)), after `step`. The last step always counts."""
        budget, points = self.first_budget, self.points
        if not self.is_geometric:
            return min(self.steps, -(-(step + 1) * points // budget) * budget // points)
        if step == 0 or budget == 1:
            return min(self.steps, step + 1)
        k = max(0, int(points * math.log(step + 1) / math.log(budget)) - 1)
        while (point := math.floor(budget ** (k / points) * (1 + 1e-12))) <= step:
            k += 1
        return min(self.steps, point)

    def points_passed(self, step: int) -> int:
        """Count the evenly spaced evaluations up to this step, after that of step 0."""
        return -(-(step + 1) * self.points // self.first_budget) - 1


class Rates:
    """The step size of any step: a number, or an array with one for each node."""

    def __init__(self, settings: Settings, timeline: Timeline, topology: Topology, batch_size: int) -> None:
        offered = {**settings.offered(), "node_batch_size": batch_size, "topology": topology}
        peak = settings.lr if settings.const_lr else call_with(peak_rate, offered)
        self._schedule = schedules.build(
            schedule_name(settings), {**offered, "peak": peak, "n_epochs": timeline.epochs}
        )
        self._length, self._epochs, self._steps = timeline.steps_per_epoch, timeline.epochs, timeline.steps
        if timeline.skips_last_milestone and schedule_name(settings) == "custom_multistep":
            is_warming = settings.lr_warmup and self._epochs < settings.lr_warmup_epochs
            if not is_warming and max(settings.lr_change_epochs or (), default=0) <= self._epochs:
                self._epochs = self._last_inside
        self._warmup_steps = 0 if settings.const_lr else settings.lr_warmup_steps
        self.is_constant = schedule_name(settings) == "constant" and not self._warmup_steps
        self._peak = peak if "peak" in schedules.arguments(schedule_name(settings)) else None

    @property
    def peak(self) -> float:
        """Return the largest rate of any node. A schedule that is not given a peak is sampled."""
        steps = np.linspace(1, self._steps, 101).astype(int).tolist()
        return float(np.max([self.at(step) for step in steps] if self._peak is None else self._peak))

    def at(self, step: int) -> Any:
        rate = self._schedule(step, min(step / self._length, self._epochs))
        if rate is None:
            rate = self._schedule(step, self._last_inside)
        return rate if step >= self._warmup_steps else rate * (step / self._warmup_steps)

    @property
    def _last_inside(self) -> float:
        """Return the epoch position of the last step before the schedule's end."""
        return (math.ceil(self._epochs * self._length - 1e-9) - 1 or 0.5) / self._length


def evaluation_interval(settings: Settings) -> int:
    """Return the steps between evaluations under an iteration budget, which published commands take for an epoch."""
    steps = settings.num_iterations
    return min(steps, settings.eval_freq or max(1, steps // settings.eval_n_points))


def schedule_name(settings: Settings) -> str:
    return "constant" if settings.const_lr else settings.lr_schedule_scheme or "constant"
