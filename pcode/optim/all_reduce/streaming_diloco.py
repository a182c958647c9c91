from typing import Annotated

import torch
from pydantic import Field, NonNegativeInt, PositiveInt

from pcode.errors import log, require
from pcode.network import Network
from pcode.optim.all_reduce.diloco import LOCAL_STEPS
from pcode.optim.auto import Scales, is_strong
from pcode.optim.base import Algorithm, algorithms
from pcode.optim.direction import Direction, Momentum
from pcode.optim.search import TOP_TENTH, Range
from pcode.optim.settings import setting
from pcode.parameters.declare import BelowOne, NonNegative
from pcode.problems.oracle import Oracle
from pcode.rows import Layout, Rate, Rows, descend


@algorithms.register("streaming_diloco")
class StreamingDiloco(Algorithm):
    """Streaming DiLoCo (Douillard et al., 2025): DiLoCo on one fragment of the model at a time, with compression.

        X ← X − a·mom(U);   then on the entries of fragment f = 1, …, P:
        if t + τ ≡ fH/P mod H:  Z = S − X + E;   Q = C(Z);   E ← Z − Q;   begin D = Q̄
        if t ≡ fH/P mod H:      await D;   R ← νR + D;   S ← S − b(D + νR);   X ← αX + (1 − α)S

    H is `local_steps`, b `outer_lr` and ν `outer_momentum`. With the defaults it is `diloco`, and with --comm_op alone
    it is compressed DiLoCo. Fragments are whole tensors, dealt out by size, where the paper takes strided layers.
    Under strong compression much of an update arrives rounds late, and ν = 0.9 oscillates, so an unset ν is then 0.5.
    """

    sends = "C(S − X + E) of a fragment, to all; by all-reduce if uncompressed"
    exact = False
    supports = {"privacy", "sharding", "true_step"}
    communicates = "all_reduce"
    search_space = {"outer_lr": Range(0.1, 1.0)}
    auto_values = {"outer_momentum": lambda s: 0.5 if is_strong(s.quality) else 0.9}
    examples = (
        {"local_steps": 4, "fragments": 2, "fragment_delay": 1, "fragment_mix": 0.5, "uplink": 1e6},
        {**TOP_TENTH, "local_steps": 6, "fragments": 2, "fragment_delay": 2},
    )

    direction: Direction
    h: int = setting(LOCAL_STEPS, flag="local_steps")
    b: NonNegative = setting(0.7, "b: the outer learning rate.", flag="outer_lr")
    nu: BelowOne = setting(0.9, "ν: the outer Nesterov momentum.", flag="outer_momentum")
    p: PositiveInt = setting(1, "P: the parts of the model that are synchronised in turn.", flag="fragments")
    tau: NonNegativeInt = setting(0, "τ: steps taken while a fragment travels.", flag="fragment_delay")
    alpha: Annotated[float, Field(ge=0, le=1)] = setting(
        0.0, "α: the share of its own fragment that a node keeps.", flag="fragment_mix"
    )
    error_feedback: bool = setting(True, "Keep what the compressor drops, and send it later.", needs=("comm_op",))

    def start(self, x: Rows) -> None:
        count = len(self.layout.whole.sizes)
        require(self.p <= count, f"--fragments {self.p} is more than the model's {count} parameter tensors.")
        self.parts = [
            Fragment(x, tensors, self.network, self.layout, self.nu) if tensors else None
            for tensors in dealt(self.layout, self.p)
        ]

    def step(self, x: Rows, gradient: Oracle, lr: Rate) -> None:
        descend(x, lr, self.direction(gradient(x)))
        if part := self.due(self.progress.iteration + self.tau):
            with self.network.in_background():
                part.d = self.mean_of(part, part.anchor - part.of(x)).expand_as(part.anchor)
        if part := self.due(self.progress.iteration):
            self.network.await_background()
            descend(part.anchor, self.b, part.outer(part.d))
            part.put(x, part.of(x).mul_(self.alpha).add_(part.anchor, alpha=1 - self.alpha))

    def mean_of(self, part: "Fragment", z: Rows) -> Rows:
        if part.code.is_lossless:
            return self.network.average(z)
        q = self.network.broadcast(z if part.error is None else z.add_(part.error), using=part.code)
        if self.error_feedback:
            part.error = z.sub_(q.own)
        return q.mixed

    def due(self, iteration: int) -> "Fragment | None":
        turn, rest = divmod(iteration, self.h // self.p)
        return None if rest else self.parts[(turn - 1) % self.p]

    @property
    def synchronises(self) -> bool:
        return bool(self.due(self.progress.iteration + self.tau) or self.due(self.progress.iteration))

    def check_settings(self) -> None:
        require(self.h % self.p == 0, f"--fragments {self.p} must divide --local_steps {self.h}.")
        gap = self.h // self.p
        require(self.tau < gap, f"--fragment_delay must be below --local_steps over --fragments, which is {gap}.")

    def unusable_defaults(self, scales: Scales) -> set[str]:
        return {"outer_momentum"} if self.error_feedback and is_strong(scales.quality) else set()

    def advise(self) -> None:
        if self.error_feedback and self.nu > 0.5 and is_strong(self.network.quality):
            log.warning("Under compression this strong, --outer_momentum %g can oscillate. Try 0.5.", self.nu)


class Fragment:
    """A fragment holds S, R, E and the latest D of some tensors."""

    def __init__(self, x: Rows, tensors: list[int], network: Network, layout: Layout, nu: float) -> None:
        self.spans = [(layout.columns[i].start, layout.sizes[i]) for i in tensors]
        self.code = network.compressor_of(tensors)
        self.anchor = self.of(x)
        self.outer, self.d = Momentum(self.anchor, nu, use_nesterov=nu > 0), torch.zeros_like(self.anchor)
        self.error = None if self.code.is_lossless else torch.zeros_like(self.anchor)

    def of(self, x: Rows) -> Rows:
        return torch.cat([x.narrow(1, *span) for span in self.spans], dim=1)

    def put(self, x: Rows, values: Rows) -> None:
        for span, part in zip(self.spans, values.split([size for _, size in self.spans], dim=1), strict=True):
            x.narrow(1, *span).copy_(part)


def dealt(layout: Layout, count: int) -> list[list[int]]:
    """Deal the tensors, largest first, each to the smallest fragment so far. Ties go to the earlier.

    They are dealt by their whole sizes, so that all shards of a tensor are synchronised in the same step.

    >>> dealt(Layout([(2,), (5,), (2,), (2,)]), 2)
    [[1], [0, 2, 3]]
    """
    fragments: list[list[int]] = [[] for _ in range(count)]
    sizes = layout.whole.sizes
    for tensor in sorted(range(len(sizes)), key=lambda i: -sizes[i]):
        min(fragments, key=lambda own: sum(sizes[i] for i in own)).append(tensor)
    return [[place for place, tensor in enumerate(layout.held) if tensor in own] for own in fragments]
