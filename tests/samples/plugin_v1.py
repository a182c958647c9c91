"""A plugin as the first release had users write them. `plugin_run_v1.zip` holds its run, so never change this file."""

import torch

import pcode


class Average:
    def __init__(self, x, weight):
        self.mean, self.weight = torch.zeros_like(x), weight

    def __call__(self, u):
        return self.mean.lerp_(u, self.weight)


@pcode.algorithms.register("released_choco")
class ReleasedChoco(pcode.Algorithm):
    rows_kept = 3
    previous = None

    def __init__(self, x, network, direction, progress, local_step, pull: float = 0.3, weight=0.5):
        super().__init__()
        self.public, self.direction, self.progress = network.public_copy(start=0), direction, progress
        self.pull, self.talk_rule, self.average = pull, (local_step, 0), Average(x, weight)
        self.start = x.clone()

    def step(self, x, gradient, lr):
        u = self.average(gradient(x))
        x -= lr * self.direction(u if self.previous is None else (u + self.previous) / 2) + 0.01 * (x - self.start)
        self.previous = u.clone()
        if self.progress.talks(*self.talk_rule):
            self.public.approach(x)
            x += self.pull * self.public.disagreement
