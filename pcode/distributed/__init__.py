"""For training loops of your own: a distributed optimizer, and a key-value store."""

from pcode.distributed.collectives import broadcast, mean_over_ranks, rank, sum_over_ranks, world_size
from pcode.distributed.optimizer.wrapper import DistributedOptimizer
from pcode.distributed.sampler import ShardedSampler
from pcode.distributed.store.books import ExplicitBook, HashBook, RangeBook
from pcode.distributed.store.shard import HandlerError
from pcode.distributed.store.store import KeyValueStore
from pcode.transport.patience import SilentRankError

__all__ = [
    "DistributedOptimizer",
    "ExplicitBook",
    "HandlerError",
    "HashBook",
    "KeyValueStore",
    "RangeBook",
    "ShardedSampler",
    "SilentRankError",
    "broadcast",
    "mean_over_ranks",
    "rank",
    "sum_over_ranks",
    "world_size",
]
