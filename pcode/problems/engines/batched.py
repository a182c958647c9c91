"""Any module and loss, with the rows of a whole block in one pass. What cannot be done so is left to the loop."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from pcode.errors import log
from pcode.per_run import Split
from pcode.problems.engines.base import Buffers, Engine, Hardware, Request, Scores
from pcode.problems.engines.dense import dense_layers
from pcode.problems.engines.kernel import KernelEngine
from pcode.problems.engines.pass_check import checked_indices, faults_beside
from pcode.problems.engines.passes import PassEngine
from pcode.problems.engines.preflight import changed_state, shared_state
from pcode.problems.engines.replica import Replica
from pcode.problems.engines.survey import Survey, UnbatchableError, require_plain_parts, survey
from pcode.problems.modules import frozen, undisturbed
from pcode.problems.partitions import Shards
from pcode.problems.problem import Problem
from pcode.problems.samples import SparseSamples
from pcode.randomness import Key
from pcode.rows import Rows, are_equal

FEWEST_ROWS = 3  # vmap itself costs as much as two nodes of the loop.
CPU_ROWS = 4, 6  # The rows from which a pass gains on a CPU: for a tiny, plain module, and for any other.
# Beyond these, a node's own arithmetic outweighs the calls that a common pass saves. The first is the weights, and
# the second the activations of its batch.
MOST_OF_A_NODE = {"cpu": (50_000, 100_000), "cuda": (2**25, 2**26)}
MOST_PRODUCTS = 1.5e6  # On a CPU, the same for the weights times the samples of a batch.


class BatchedEngine(PassEngine):
    """It sends each request to a common pass where that pays and has passed its check, and otherwise to the loop.

    Dropout draws what it draws in the loop, so on a CPU each request may go either way.
    """

    joins_groups = True

    def __init__(self, problem: Problem, shards: Shards, hardware: Hardware) -> None:
        super().__init__(problem, shards, hardware)
        self._weights = sum(each.numel() for each in problem.model.parameters())
        self._most = MOST_OF_A_NODE["cuda" if hardware.like.is_cuda else "cpu"]
        self._is_dense = bool(dense_layers(problem))
        self._failed: set[str] = set()  # It may come to hold "gradients", "scores" and "penalties".

    @classmethod
    def suits(cls, problem: Problem, hardware: Hardware) -> bool:
        is_sparse = any(isinstance(samples, SparseSamples) for samples in (problem.train, problem.test))
        if is_sparse or not hardware.is_plain or hardware.batch_nodes is False:
            return False
        if hardware.batch_nodes or hardware.like.is_cuda or not problem._is_built_in:
            return True
        # On a CPU, the built-in dense networks keep every bit, unless their kernel cannot run.
        if dense_layers(problem):
            return not KernelEngine.suits(problem, hardware)
        is_linear = problem.problem_class != "minimisation"
        return is_linear or problem.is_text or any(len(shape) > 2 for shape in problem.layout.shapes)

    def try_batches(self, batch_sizes: set[int]) -> None:
        if self._is_dense and (loss := self.problem.known_loss):
            for samples in filter(None, (self.problem.train, self.problem.test)):
                loss.require_fit(dense_layers(self.problem)[-1].shape[1], samples.labels)
        super().try_batches(batch_sizes)
        self.batch_sizes = self.batch_sizes or batch_sizes
        if len(self.hardware.nodes) >= min(CPU_ROWS) or self.hardware.like.is_cuda:
            self.takes_blocks()  # This makes the check now, so that it does not count as a step's time.

    def takes_blocks(self) -> bool:
        return self._survey is not None and "gradients" not in self._failed

    def most_runs(self) -> int:
        return self._rows_in_a_pass(max(self.batch_sizes)) // len(self.hardware.nodes) if self.takes_blocks() else 1

    def join(self, peers: Sequence[Engine], seeds: Sequence[int]) -> None:
        if len(seeds) > 1 and self.takes_blocks() and not all(map(self._can_stand_in_for, peers[1:])):
            raise Split(seeds, "has a model that differs from seed to seed in more than its trainable weights")
        super().join(peers, seeds)

    def gradients(self, request: Request) -> None:
        group = request.group
        is_whole = self._is_dense or not self._needs_pieces(request)
        pays = is_whole and self._pays("gradients", len(group.sources) * group.n_nodes, group.batch_size)
        if not (pays and self._attempt("gradients", self._all_gradients, request)):
            super().gradients(request)

    def clipped_sums(self, request: Request, limit: float) -> None:
        pays = self._pays("gradients", request.group.n_nodes * request.group.batch_size, 1)
        if not (pays and self._attempt("gradients", self._all_clipped_sums, request, limit)):
            super().clipped_sums(request, limit)

    def measure(
        self,
        x: Rows,
        buffers: Buffers,
        batch: Any,
        gradients: Rows | None,
        first: int | None,
        along: Rows | None = None,
    ) -> Scores:
        found: Scores = {}
        pays = len(x) >= FEWEST_ROWS and self._pays("scores", len(x), batch[1])
        arguments = x, buffers, batch, gradients, along
        if pays and self._attempt("scores", lambda: found.update(self._all_scores(*arguments))):
            return found
        return super().measure(x, buffers, batch, gradients, first, along)

    def inspect(self, x: Rows, buffers: Buffers, gradients: Rows | None, along: Rows | None = None) -> Scores:
        """A user's metrics may do anything, so only a penalty without them is batched."""
        found: Scores = {}
        pays = self.problem.penalty and not self.problem.metrics and self._pays("gradients", len(x), 1)
        arguments = x, buffers, gradients, along
        if (
            pays
            and "penalties" not in self._failed
            and self._attempt("penalties", self._all_penalties, found, *arguments)
        ):
            return found
        return super().inspect(*arguments)

    def _pays(self, task: str, rows: int, size: int) -> bool:
        is_cpu, is_asked = self.hardware.like.is_cpu, self.hardware.batch_nodes
        if (is_cpu and rows < min(CPU_ROWS) and not is_asked) or self._survey is None or task in self._failed:
            return False
        if not self._is_light(size, self._survey.activations):
            return False
        if is_cpu:
            is_plain = not (self._survey.is_random or self.buffers) and self._weights * size <= MOST_PRODUCTS / 10
            return bool(is_asked) or rows >= CPU_ROWS[not is_plain] * (2 if task == "scores" else 1)
        # A GPU's fused dropout draws other masks than a common pass, so there the rows must not decide.
        return bool(is_asked) or self._survey.is_random or rows >= FEWEST_ROWS

    def _is_light(self, size: int, activations: float) -> bool:
        is_light = self._weights <= self._most[0] and size * activations <= self._most[1]
        is_light &= self.hardware.like.is_cuda or size * self._weights <= MOST_PRODUCTS
        return is_light or bool(self.hardware.batch_nodes)

    def _attempt(self, task: str, work: Callable[..., None], *arguments: Any) -> bool:
        """A later batch may take a path that the check has not seen. If the fault is the user's, the loop shows it."""
        try:
            work(*arguments)
        except Exception as error:
            self._failed.add(task)
            log.debug("From now on, %s are taken node by node: %r", task, error)
        return task not in self._failed

    @cached_property
    def _survey(self) -> Survey | None:
        """This is None if the module is to run node by node."""
        size = max(self.batch_sizes, default=2)
        try:
            if not self._is_light(size, 0):
                raise UnbatchableError("is large")
            require_plain_parts(self.problem)
            indices = checked_indices(self)[0]
            with self._seeded_data(0):
                batch = self._draw(0, indices, Key.from_seed(0))
            found = self._survey = survey(self.problem, self.hardware.like, batch, len(indices))
            if not self._is_light(size, found.activations):
                raise UnbatchableError("is large")
            self._failed = faults_beside(self, self)
            if "gradients" in self._failed:
                raise UnbatchableError("fails under vmap, or gives another gradient there")
        except Exception as error:  # The module has worked in the loop, and that is enough.
            reason = error if isinstance(error, UnbatchableError) else f"fails when it is watched ({error!r})"
            say = log.warning if self.hardware.batch_nodes else log.debug
            say("The nodes are computed one after another, since the model %s.", reason)
            return None
        return found

    def _can_stand_in_for(self, peer: Engine) -> bool:
        """Tell whether this module, given another seed's trainable weights and buffers, is that seed's module."""
        assert isinstance(peer, BatchedEngine)
        ours, theirs, like = self.problem, peer.problem, self.hardware.like
        if (ours.model, ours.loss, ours.penalty) == (theirs.model, theirs.loss, theirs.penalty):
            return True
        with undisturbed:
            pairs = list(zip(frozen(ours.model), frozen(theirs.model), strict=False))
            if not (peer.takes_blocks() and all(are_equal(a.to_dense(), b.to_dense()) for a, b in pairs)):
                return False
            state = shared_state(Replica(ours, like.dtype, like.device))
            if changed_state(Replica(theirs, like.dtype, like.device), state):
                return False
        return faults_beside(self, peer) <= self._failed
