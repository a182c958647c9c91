"""The oracle of a run, from its flags."""

from pcode.build.plan import Plan
from pcode.errors import require
from pcode.optim import directions
from pcode.problems.batches import Batches
from pcode.problems.engines import Engine
from pcode.problems.oracle import Oracle, Treatment
from pcode.problems.regulariser import Regulariser


def build_oracle(plan: Plan, engine: Engine, regulariser: Regulariser | None = None) -> Oracle:
    """It first tries the engine on each size of batch that will occur."""
    settings, ordered = plan.settings, engine.problem.train.ordered
    size = None if settings.true_gradient else settings.node_batch_size
    require(size or not ordered, "--true_gradient cannot take running text as one batch.")
    require(size or not engine.problem.sampler, "--true_gradient cannot act where a sampler draws the batches.")
    held = set(engine.shards.sizes.tolist())
    engine.rehearse({min(size or m, m) for m in held} | {m % size for m in held if size and m % size})
    reshard = settings.reshuffle_per_epoch and "reshuffle_per_epoch" in plan.used
    require(not (reshard and engine.problem.sampler), "--reshuffle_per_epoch cannot act where a sampler draws batches.")
    batches = Batches(engine.shards, engine.hardware.nodes, size, plan.key, not ordered, reshard, engine.pads)
    regulariser = regulariser or Regulariser(engine.problem, decay_of_gradient(plan), settings.nonconvex_penalty)
    limit = settings.clip_grad_val / plan.topology.n**0.5 if settings.clip_grad and settings.clip_grad_val else None
    treatment = Treatment(settings.sam, settings.gradient_noise, settings.clip_grad_norm, limit)
    return Oracle(engine, batches, regulariser, treatment, plan.key)


def decay_of_gradient(plan: Plan) -> float:
    """None of it, if the direction adds the decay itself."""
    direction = directions[plan.settings.local_optimizer]
    is_decoupled = "local_optimizer" in plan.used and getattr(direction, "decouples_decay", False)
    return 0.0 if is_decoupled else plan.settings.weight_decay
