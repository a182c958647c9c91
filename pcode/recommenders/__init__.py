"""The recommenders' data, models and rankings, for your own torch loop. Their options are a run's flags."""

from pcode.recommenders.data import Sequences, Triples, load_ratings
from pcode.recommenders.evaluation import evaluate
from pcode.recommenders.models import NGCF, SequenceDNN
from pcode.workloads.recommenders.tfrecord import read_tfrecord

__all__ = ["NGCF", "SequenceDNN", "Sequences", "Triples", "evaluate", "load_ratings", "read_tfrecord"]
